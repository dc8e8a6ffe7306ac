"""Which rows of a plan are trained as in a publication, and so can be shown beside its figures."""

from collections.abc import Iterable, Mapping

from bench.plan.grid import Choice
from bench.plan.protocol import load_protocol
from bench.plan.rows import resolve_row
from bench.schema.published import table1
from bench.schema.records import Row, Spec
from bench.schema.settings import Recipe

PAPER_PROTOCOL = "cifar10"
# How a run is computed, not what it computes.
EXECUTION_KEYS = {"train": {"precision", "compile", "threads"}}


def marked_as_published(specs: Iterable[Spec], recipe: Recipe, known: Mapping[str, Choice]) -> list[Spec]:
    """Return the specs, which share `recipe`, with a mark on each that has published figures."""
    published = _published_rows(recipe, known)

    def is_published(row: Row) -> bool:
        return row.name in published and row.changes == published[row.name].changes

    return [spec.model_copy(update={"as_published": is_published(spec.row)}) for spec in specs]


def _published_rows(recipe: Recipe, known: Mapping[str, Choice]) -> dict[str, Row]:
    """Return Table 1's rows if this is its recipe, and otherwise none."""
    paper = load_protocol(PAPER_PROTOCOL)
    if recipe.model_dump(exclude=EXECUTION_KEYS) != paper.settings.recipe.model_dump(exclude=EXECUTION_KEYS):
        return {}
    return {name: resolve_row(known[name], paper) for name in table1() if name in known}
