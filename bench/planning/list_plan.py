"""From a list of foreign checkpoints to a plan, whose runs are external rows that need only scoring."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from bench.core.cli import say
from bench.core.errors import BadInput
from bench.core.formatting import count
from bench.evaluation.external.listed import enter
from bench.evaluation.model_checks import needs_gradient
from bench.models.checkpoints.reference import CheckpointRef
from bench.planning.checkpoint_list import CheckpointList, Item
from bench.planning.planner import Plan, make_plan
from bench.plugins.importer import refuse_clashes
from bench.records.columns import column_title
from bench.records.scores import Measurement
from bench.records.specs import Row, Spec, slug
from methods.core.objectives import PLAIN

AFTER_ALL_METHODS = 2000  # an external row's place in the order of rows
ANY_ROW = "no-at"  # whose plan gives the table and its columns, under any protocol


@dataclass(frozen=True)
class ListPlan(Plan):
    """A plan that trains nothing."""

    entrants: dict[str, CheckpointRef]  # by the ID of the run

    def code(self, spec: Spec) -> str:
        return ""

    def measurements_of(self, spec: Spec) -> list[Measurement]:
        """Return those of the plan's measurements that can be taken of a run."""
        has_gradient = self.entrants[spec.id].has_gradient
        return [each for each in self.measurements if has_gradient or not needs_gradient(each)]


def external_spec(sibling: Spec, title: str, architecture: str, identity: str) -> Spec:
    """Return the spec of an external row in the table of `sibling`."""
    name = row_name(title)
    row = Row(name=name, title=title, method=name, objective=PLAIN, order=(AFTER_ALL_METHODS, 0), source=architecture)
    return sibling.model_copy(update={"row": row, "seed": 0, "published_in": None, "external": identity})


def row_name(title: str) -> str:
    """Return the name of the external row that has this title."""
    return f"external:{slug(title).lower()}"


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
    )
    if base.protocol.settings.eval.split != "test":
        raise BadInput("a foreign checkpoint may have been trained on the held-out images: set eval.split to test")
    problems = [*listed.problems, *_namesakes(listed.items)]
    specs = []
    entrants = {}
    labels: dict[str, str] = {}
    for item in listed.items:
        try:
            entrant = _checked(item, base)
        except (BadInput, OSError) as error:
            problems.append(f"{item.label}: {error}")
            continue
        spec = external_spec(base.specs[0], item.title, entrant.architecture, entrant.identity)
        if spec.id in labels:
            problems.append(f"{item.label}: it is {labels[spec.id]} again, read in the same way: give one skip = true")
        labels.setdefault(spec.id, item.label)
        entrants[spec.id] = entrant
        specs.append(spec)
    if problems:
        lines = "".join(f"\n  {problem}" for problem in problems)
        raise BadInput(f"{listed.file} has {count(len(problems), 'fault')}, so nothing was started:{lines}")
    return ListPlan(**vars(replace(base, specs=specs)), entrants=entrants)


def _checked(item: Item, base: Plan) -> CheckpointRef:
    """Return the item as an entrant, and say at once what its row will have to say."""
    entrant, alarms = enter(item.origin, base.specs[0])
    if entrant.code:
        refuse_clashes([entrant.code, *(attack.code for attack in base.attack_files.values())])
    for alarm in alarms:
        say(f"warning: {item.title}: {alarm}.")
    refused = [column_title(each.name) for each in base.measurements if needs_gradient(each)]
    if refused and not entrant.has_gradient:
        say(
            f"warning: {item.title} gives no gradient, so it gets no score for {', '.join(refused)}. "
            "Only Square needs none: add square to eval.attacks."
        )
    return entrant


def _namesakes(items: Sequence[Item]) -> list[str]:
    """Return a problem for each item whose row would have the name of an earlier one's."""
    holders: dict[str, Item] = {}
    problems = []
    for item in items:
        name = row_name(item.title)
        if (holder := holders.setdefault(name, item)) is not item:
            problems.append(
                f"{item.label}: its row would be {name}, like that of {holder.label}: give one a title that differs "
                "in its digits or its letters a to z"
            )
    return problems
