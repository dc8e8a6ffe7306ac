"""Which rows of a plan are trained as in a publication, and so can be shown beside its figures."""

from collections.abc import Iterable, Mapping

from bench.core.config import Recipe
from bench.planning.grid import RowRequest
from bench.planning.protocol import LoadedProtocol, load_protocol
from bench.planning.rows import resolve_row
from bench.plugins.registry import shadows_built_in
from bench.records.published import PUBLICATIONS
from bench.records.specs import Row, Spec

# How a run is computed, not what it computes.
EXECUTION_KEYS = {"train": {"precision", "compile", "threads"}}


def marked_as_published(specs: Iterable[Spec], recipe: Recipe, known: Mapping[str, RowRequest]) -> list[Spec]:
    """Return the specs, which share `recipe`, with a mark on each that has published figures."""
    protocol = _published_protocol(recipe)
    if protocol is None:
        return list(specs)
    names = PUBLICATIONS[protocol.name].figures()
    mark = {"published_in": protocol.name}

    def is_published(row: Row) -> bool:
        if row.name not in names or shadows_built_in(known[row.name].entry):
            return False
        return row.changes == resolve_row(known[row.name], protocol).changes

    return [spec.model_copy(update=mark) if is_published(spec.row) else spec for spec in specs]


def _published_protocol(recipe: Recipe) -> LoadedProtocol | None:
    """Return the protocol of the publication that has this recipe, if any has."""
    for protocol in map(load_protocol, PUBLICATIONS):
        if recipe.model_dump(exclude=EXECUTION_KEYS) == protocol.settings.recipe.model_dump(exclude=EXECUTION_KEYS):
            return protocol
    return None
