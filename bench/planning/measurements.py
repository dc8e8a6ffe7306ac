"""From the `eval.*` settings to what is measured of each run."""

from bench.core.config import Eval, Threat
from bench.core.errors import BadInput
from bench.core.parsing import validate
from bench.core.references import distinct_names, is_file_reference
from bench.plugins.importer import UserFunction, refuse_clashes
from bench.records.columns import (
    CLEAN,
    CORRUPTION_KINDS,
    CORRUPTIONS,
    DEFAULT_PGD_STEP,
    DIAGNOSTICS,
    SEVERITIES,
    canonical_attack,
    check_diagnostic,
    column_order,
    is_attack,
    pgd_budget,
)
from bench.records.scores import AUDITED, Measurement


def plan_measurements(
    settings: Eval, threat: Threat, images: int, classes: int
) -> tuple[list[Measurement], dict[str, UserFunction]]:
    """Return the measurements, cheapest first, and the user's own attacks by the names of their columns.

    Args:
        settings: The `eval` keys.
        threat: The norm, and the radius unless `settings` has its own.
        images: The number of images available for scoring.
        classes: The number of classes.
    """
    attacks = [canonical_attack(attack, classes) for attack in settings.attacks]
    columns = distinct_names(filter(is_file_reference, attacks))
    files = {name: UserFunction.read(reference) for reference, name in columns.items()}
    refuse_clashes(function.code for function in files.values())

    eps = validate(Threat, {"norm": threat.norm, "eps": settings.eps or threat.eps}, "eval.").eps
    for name in settings.diagnostics:
        check_diagnostic(name, threat.norm)
    if settings.split != "test" and (corrupted := set(CORRUPTIONS).intersection(attacks)):
        raise BadInput(f"{min(corrupted)} is made from the test images: leave it out, or set eval.split=test")
    step = round(settings.pgd_step / eps, 9) if settings.pgd_step else DEFAULT_PGD_STEP
    if step > 2:
        raise BadInput(f'a PGD step of {settings.pgd_step:g} is wider than the ball: give pixel units, as in "2/255"')

    limits = {"aa": settings.aa_size, AUDITED: settings.aa_size}
    limits |= dict.fromkeys(DIAGNOSTICS, settings.diagnostic_size)

    def measurement(name: str) -> Measurement:
        limit = limits.get(name)
        size = min(images, settings.size or images, limit or images)
        shard = settings.shard
        if name in CORRUPTIONS:
            size *= len(CORRUPTION_KINDS) * SEVERITIES
            shard *= SEVERITIES
        return Measurement(
            name=name,
            norm=threat.norm,
            eps=eps,
            size=size,
            shard=shard,
            checkpoint=settings.checkpoint,
            split=settings.split,
            pgd_step=step if pgd_budget(name) else None,
            search=settings.search if is_attack(name) else "fp32",
            code=files[name].code.hash if name in files else None,
            corrupted=name in CORRUPTIONS,
        )

    names = {CLEAN, *(columns.get(attack, attack) for attack in attacks), *settings.diagnostics}
    return [measurement(name) for name in sorted(names, key=column_order)], files
