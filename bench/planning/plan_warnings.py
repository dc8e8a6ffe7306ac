"""Warnings about a plan. None of them stops a launch."""

from collections.abc import Iterator, Sequence

from bench.core.cli import print_stderr
from bench.core.formatting import first_few, pluralize
from bench.models.zoo import LIBRARIES
from bench.planning.experiment_dir import any_spec, folders_with
from bench.planning.planner import Plan
from bench.records.run_folder import RunFolder, run_paths
from bench.records.score_warnings import short_pgd_warning


def print_plan_warnings(*plans: Plan, already_printed: Sequence[Plan] = ()) -> None:
    """Print the lengths that a budget gave, and each warning once. Those of `already_printed` are skipped."""
    for line in _lengths(plans):
        if line not in _lengths(already_printed):
            print_stderr(line)
    printed = _warnings(already_printed)
    for warning in _warnings(plans):
        if warning not in printed:
            print_stderr(f"warning: {warning}")


def _lengths(plans: Sequence[Plan]) -> list[str]:
    lines = []
    for rows in ([spec.row for spec in plan.rows if spec.row.budget_epochs] for plan in plans):
        if rows:
            lines.append(f"Epochs within train.budget: {', '.join(f'{row.name} {row.budget_epochs}' for row in rows)}.")
    return list(dict.fromkeys(lines))


def _warnings(plans: Sequence[Plan]) -> list[str]:
    checks = (_check_data, _check_weights, _check_rows, _check_attacks, _check_other_experiments)
    return list(dict.fromkeys(warning for plan in plans for check in checks for warning in check(plan)))


def _check_data(plan: Plan) -> Iterator[str]:
    if plan.data_warning:
        yield plan.data_warning


def _check_weights(plan: Plan) -> Iterator[str]:
    if not (plan.weights_source and plan.weights_source.fitted):
        return
    spec = plan.specs[0]
    name = plan.weights_source.pretrained.name if plan.weights_source.pretrained else plan.weights_source.file
    if stored := plan.weights_source.fitted.overridden:
        yield (
            f"The starting weights were trained with another standardisation ({stored.flags}) than the protocol's. "
            "To use theirs, set model.mean and model.std to none."
        )
    if fresh := plan.weights_source.fitted.fresh:
        yield f"{name} has no head for {spec.data.classes} classes, so {first_few(fresh)} start afresh."
    if not spec.model.mean and spec.model.name.partition(":")[0] in LIBRARIES:
        yield f"{name} stores no standardisation. If it was trained with one, set model.mean and model.std."


def _check_rows(plan: Plan) -> Iterator[str]:
    warnings = {spec.row.name: spec.row.caveat for spec in plan.rows if spec.row.caveat}
    for warning in dict.fromkeys(warnings.values()):
        first, *others = (name for name in warnings if warnings[name] == warning)
        yield f"{first} and {pluralize(len(others), 'more row')}: {warning}" if others else f"{first}: {warning}"


def _check_attacks(plan: Plan) -> Iterator[str]:
    for measurement in plan.measurements:
        if warning := short_pgd_warning(measurement):
            yield f"{warning}. Raise eval.pgd_step, or take more steps."


def _check_other_experiments(plan: Plan) -> Iterator[str]:
    """Yield a warning for each other experiment that already has runs of this plan.

    A second protocol file gets a folder of its own, even if it only adds a row to the first.
    """
    wanted = {spec.id for spec in plan.specs if not plan.folder(spec).training_file.exists()}
    for folder in folders_with(plan.experiment_dir.parent, plan.specs[0].table_id):
        found = [RunFolder(path) for key, path in run_paths(folder).items() if key in wanted]
        same = [run for run in found if run.training_file.exists()]
        if same and (spec := any_spec(folder)):
            yield (
                f"{folder} already has {pluralize(len(same), 'run')} that this would train again. To use that folder, "
                f"name your protocol file {spec.protocol}.toml."
            )
