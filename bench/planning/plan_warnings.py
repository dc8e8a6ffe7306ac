"""Reasons to think again about a plan. They stop nothing."""

import math
from collections.abc import Iterator, Sequence

from bench.core.cli import say
from bench.core.formatting import count
from bench.data.dataset import training_size
from bench.models.checkpoints.key_matching import some
from bench.models.zoo import LIBRARIES
from bench.planning.experiment_dir import any_spec
from bench.planning.planner import Plan
from bench.planning.protocol import is_packaged
from bench.records.run_folder import RunFolder, run_paths
from bench.records.score_warnings import short_reach
from bench.records.specs import Row

MAX_INITIAL_SHARE = 0.01
SMALL_L2_RADIUS = 0.1


def print_plan_warnings(*plans: Plan, said: Sequence[Plan] = ()) -> None:
    """Say each caveat once, and none that the plans in `said` have had."""
    known = _caveats(said)
    for caveat in _caveats(plans):
        if caveat not in known:
            say(f"warning: {caveat}")


def _caveats(plans: Sequence[Plan]) -> list[str]:
    kinds = _of_threat, _of_standardisation, _of_weights, _of_rows, _of_averaging, _of_attacks, _done_elsewhere
    return list(dict.fromkeys(caveat for plan in plans for of_kind in kinds for caveat in of_kind(plan)))


def _of_weights(plan: Plan) -> Iterator[str]:
    if not (plan.origin and plan.origin.fitted):
        return
    spec = plan.specs[0]
    name = plan.origin.pretrained.name if plan.origin.pretrained else plan.origin.file
    if fresh := plan.origin.fitted.fresh:
        yield f"{name} has no head for {spec.data.classes} classes, so {some(fresh)} start afresh."
    if not spec.model.mean and spec.model.name.partition(":")[0] in LIBRARIES:
        yield f"{name} stores no standardisation. If it was trained with one, set model.mean and model.std."


def _of_threat(plan: Plan) -> Iterator[str]:
    threat = plan.protocol.settings.threat
    if threat.norm == "l2" and threat.eps < SMALL_L2_RADIUS:
        yield f"{threat.shown} is tiny, and looks like a radius for L-infinity. Set threat.eps; 0.5 is usual on CIFAR."


def _of_standardisation(plan: Plan) -> Iterator[str]:
    if plan.origin and plan.origin.fitted and (stored := plan.origin.fitted.overridden):
        yield (
            f"The starting weights were trained with another standardisation ({stored.flags}) than the protocol's. "
            "To use theirs, set model.mean and model.std to none."
        )


def _of_rows(plan: Plan) -> Iterator[str]:
    # Under a packaged protocol as it comes, a packaged row is not the user's to mend. Its table still has the footnote.
    is_ours = is_packaged(plan.protocol.files[0]) and not plan.protocol.changed
    chosen = [spec.row for spec in plan.rows if not is_ours or spec.row.own or _is_plug_in(plan, spec.row)]
    caveats = {row.name: row.caveat for row in chosen if row.caveat}
    for caveat in dict.fromkeys(caveats.values()):
        first, *others = (name for name in caveats if caveats[name] == caveat)
        yield f"{first} and {count(len(others), 'more row')}: {caveat}" if others else f"{first}: {caveat}"


def _is_plug_in(plan: Plan, row: Row) -> bool:
    return not plan.registry[row.method].method.__module__.startswith("methods.")


def _of_averaging(plan: Plan) -> Iterator[str]:
    settings = plan.protocol.settings
    batches = math.ceil(training_size(plan.specs[0].data, settings) / settings.train.batch_size)
    updates = settings.train.epochs * batches
    left = settings.train.weight_averaging**updates
    if left > MAX_INITIAL_SHARE:
        yield (
            f"After {updates:,} updates the initial weights still make up {left:.0%} of the average. "
            "Lower train.weight_averaging for so short a schedule."
        )


def _of_attacks(plan: Plan) -> Iterator[str]:
    for measurement in plan.measurements:
        if alarm := short_reach(measurement):
            yield f"{alarm}. Raise eval.pgd_step, or take more steps."


def _done_elsewhere(plan: Plan) -> Iterator[str]:
    """Yield a caveat for each other table that already has runs of this plan.

    A protocol file under a new name gets a new folder, even if it only adds a row to an old one.
    """
    wanted = {spec.id for spec in plan.specs if not plan.folder(spec).training_file.exists()}
    for table in sorted(plan.table.parent.glob("*/")):
        found = [RunFolder(path) for key, path in run_paths(table).items() if key in wanted]
        same = [run for run in found if run.training_file.exists()]
        if same and (spec := any_spec(table)):
            yield (
                f"{table} already has {count(len(same), 'run')} that this would train again. To use that folder, "
                f"name your protocol file {spec.protocol}.toml."
            )
