"""From a list of external checkpoints to a plan, whose rows need only scoring."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import torch

from bench.core.cli import print_stderr
from bench.core.errors import BadInput
from bench.core.formatting import pluralize
from bench.data.dataset import Dataset
from bench.evaluation.external.rows import external_spec, row_name
from bench.evaluation.external.sanity_checks import refuse_if_undecided
from bench.evaluation.model_checks import inspect_model, needs_gradient
from bench.models.checkpoints.loader import load_checkpoint
from bench.models.checkpoints.reference import CheckpointRef
from bench.planning.checkpoint_list import CheckpointList, Item
from bench.planning.planner import Plan, make_plan
from bench.plugins.importer import refuse_clashes
from bench.records.columns import column_title
from bench.records.damage import damaged_files
from bench.records.scores import Measurement
from bench.records.specs import Spec

ANY_ROW = "no-at"  # its plan gives the experiment's folder and columns, under any protocol


@dataclass(frozen=True)
class ListPlan(Plan):
    """A plan that trains nothing."""

    # By the ID of the run: its checkpoint, and the measurements that can be taken of it.
    external: dict[str, tuple[CheckpointRef, list[Measurement]]]

    def code(self, spec: Spec) -> str:
        return ""

    def scoring_of(self, spec: Spec) -> tuple[CheckpointRef | None, list[Measurement]]:
        """Return a run's external checkpoint, and what to measure of it."""
        return self.external[spec.id]


def plan_list(listed: CheckpointList, assignments: Sequence[str], data: Path, results: Path, cache: bool) -> ListPlan:
    """Return the plan for a list, having loaded every checkpoint, or raise BadInput with all that are bad.

    The other arguments are those of `make_plan`.
    """
    assignments = [*listed.assignments, *assignments]
    base = make_plan(
        listed.protocol,
        ANY_ROW,
        assignments=assignments,
        plugins=listed.plugins,
        data=data,
        results=results,
        cache=cache,
        trains=False,
    )
    if base.protocol.settings.eval.split != "test":
        raise BadInput("an external checkpoint may have been trained on the held-out images: set eval.split to test")
    problems = [*listed.problems, *_name_clashes(listed.items)]
    dataset = base.source.load(cache=cache) if base.source.is_present else None
    specs = []
    external = {}
    labels: dict[str, str] = {}
    for item in listed.items:
        try:
            spec, ref, measurements = _plan_row(item, base, dataset)
        except (BadInput, OSError) as error:
            problems.append(f"{item.label}: {error}")
            continue
        if spec.id in labels:
            problems.append(f"{item.label}: it is {labels[spec.id]} again, read in the same way: give one skip = true")
        labels.setdefault(spec.id, item.label)
        external[spec.id] = ref, measurements
        specs.append(spec)
    if problems:
        lines = "".join(f"\n  {problem}" for problem in problems)
        raise BadInput(f"{listed.file} has {pluralize(len(problems), 'fault')}, so nothing was started:{lines}")
    return ListPlan(**vars(replace(base, specs=specs)), external=external)


def _plan_row(item: Item, base: Plan, dataset: Dataset | None) -> tuple[Spec, CheckpointRef, list[Measurement]]:
    """Load a checkpoint, print its warnings, and return its spec, its reference and what can be measured of it."""
    sibling = base.specs[0]
    names = dataset.class_names if dataset else None
    loaded = load_checkpoint(item.origin, sibling.data, base.source.name, sibling.shared.threat.norm, names)
    if loaded.ref.code:
        refuse_clashes([loaded.ref.code, *(attack.code for attack in base.attack_files.values())])
    for warning in loaded.warnings:
        print_stderr(f"warning: {item.title}: {warning}.")
    # Random images, since a dry run may not have the data.
    images = torch.rand(2, *sibling.data.shape, generator=torch.Generator().manual_seed(0))
    has_gradient = not inspect_model(loaded.model, images).without_gradient
    measurements = [each for each in base.measurements if has_gradient or not needs_gradient(each)]
    if refused := [column_title(each.name) for each in base.measurements if each not in measurements]:
        print_stderr(
            f"warning: {item.title} gives no gradient, so it gets no score for {', '.join(refused)}. "
            "Only Square needs none: add square to eval.attacks."
        )
    spec = external_spec(loaded, item.title, sibling, base.folder, dataset)
    run = base.folder(spec)
    if run.unscored(measurements) or damaged_files(run):
        refuse_if_undecided(loaded, dataset, base.source.name, spec.shared.threat)
    return spec, loaded.ref, measurements


def _name_clashes(items: Sequence[Item]) -> list[str]:
    """Return a problem for each item whose row would have the name of an earlier one's."""
    first_with: dict[str, Item] = {}
    problems = []
    for item in items:
        name = row_name(item.title)
        if (first := first_with.setdefault(name, item)) is not item:
            problems.append(
                f"{item.label}: its row would be {name}, like that of {first.label}: give one a title that differs "
                "in its digits or its letters a to z"
            )
    return problems
