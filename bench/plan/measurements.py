"""From the `eval.*` settings to what is measured of each run."""

from bench.common.errors import BadInput
from bench.common.hashing import code_digest
from bench.common.usercode import import_function, names_file, split_reference, without_folder
from bench.schema.columns import (
    CLEAN,
    DIAGNOSTICS,
    USUAL_PGD_STEP,
    canonical_attack,
    column_order,
    is_attack,
    pgd_budget,
)
from bench.schema.records import AUDITED, Measurement
from bench.schema.settings import Eval


def plan_measurements(
    settings: Eval, eps: float, images: int, classes: int
) -> tuple[list[Measurement], dict[str, str]]:
    """The measurements, cheapest first, and the FILE.py:FUNCTION behind each of the user's own attacks."""
    attacks = [canonical_attack(attack, classes) for attack in settings.attacks]
    files = {}
    for reference in filter(names_file, attacks):
        import_function(reference)
        file, function = split_reference(reference)
        files[without_folder(reference)] = f"{file.absolute()}:{function}"

    eps = settings.eps or eps
    step = round(settings.pgd_step / eps, 9) if settings.pgd_step else USUAL_PGD_STEP
    if step > 2:
        raise BadInput(f'a PGD step of {settings.pgd_step:g} is wider than the ball: give pixel units, as in "2/255"')

    limits = {"aa": settings.aa_size, AUDITED: settings.aa_size} | dict.fromkeys(DIAGNOSTICS, settings.diagnostic_size)

    def measurement(name: str) -> Measurement:
        limit = limits.get(name)
        return Measurement(
            name=name,
            eps=eps,
            size=min(images, settings.size or images, limit or images),
            shard=settings.shard,
            checkpoint=settings.checkpoint,
            split=settings.split,
            pgd_step=step if pgd_budget(name) else None,
            search=settings.search if is_attack(name) else "fp32",
            code=code_digest(split_reference(files[name])[0]) if name in files else None,
        )

    names = {CLEAN, *map(without_folder, attacks), *settings.diagnostics}
    return [measurement(name) for name in sorted(names, key=column_order)], files
