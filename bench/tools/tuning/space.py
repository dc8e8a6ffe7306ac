"""A row's search space, and the settings of its trials."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from scipy.stats import qmc

from bench.core.errors import BadInput, unknown_name_error
from bench.core.formatting import format_value, split_list
from bench.planning.grid import RowRequest, find_row
from bench.planning.protocol import ROW_PREFIX, LoadedProtocol
from bench.planning.rows import resolve_row
from bench.planning.tuned import SEARCH_PREFIX
from bench.records.specs import Spec
from bench.records.tuning import Range, is_interval
from methods.core.method import setting_types
from methods.core.objectives import PLAIN

LEARNING_RATE = "train.lr"
RATE_FACTOR = 4  # the learning rate is searched from the protocol's divided by this, to the protocol's times this
DIGITS = 3  # significant ones
EDGE = 0.15  # the share of a range, at either end, that counts as its edge


def search_space(request: RowRequest, spec: Spec, protocol: LoadedProtocol) -> dict[str, Range]:
    """Return the range of each searched setting of a method. Its rows with and without QUB have the same.

    The method declares them, and the protocol's `search` keys go over that.
    """
    rate = protocol.settings.train.lr
    entry = request.variants.get(spec.row.variant or "", request.entry)
    declared = {
        key: values for key, values in (entry.search or request.entry.search).items() if key in spec.row.settings
    }
    ranges: dict[str, Any] = {LEARNING_RATE: (_rounded(rate / RATE_FACTOR), _rounded(rate * RATE_FACTOR)), **declared}
    ranges |= {key: values for key, values in protocol.search.items() if not key.startswith(ROW_PREFIX)}
    own = f"{ROW_PREFIX}{request.entry.name}."
    ranges |= {key.removeprefix(own): values for key, values in protocol.search.items() if key.startswith(own)}
    listed = {key: _listed(values) for key, values in ranges.items()}
    return {key: _checked(key, values, request, spec, protocol) for key, values in listed.items() if values}


def check_search_keys(protocol: LoadedProtocol, rows: Mapping[str, RowRequest]) -> None:
    """Refuse a `search` key that names no setting, so that a misspelt one never passes for a searched range."""
    for key in protocol.search:
        if key.startswith(ROW_PREFIX):
            name, _, setting = key.removeprefix(ROW_PREFIX).partition(".")
            row = find_row(name, rows)
            if row.name != name or row.objective != PLAIN:
                raise BadInput(f"write {SEARCH_PREFIX}{key} as search.methods.METHOD.SETTING: QUB rows share its range")
            known = {each for entry in (row.entry, *row.variants.values()) for each in setting_types(entry.method)}
            if setting not in known and not setting.startswith("train."):
                raise unknown_name_error(f"setting of {name} to search", setting, sorted(known))
        elif not key.startswith("train."):
            raise unknown_name_error("key", SEARCH_PREFIX + key, ["search.train.lr", "search.methods.METHOD.SETTING"])


def setting_of(spec: Spec, key: str) -> Any:
    """Return the value that a run has for a setting of its method, or for a train.* key."""
    values = spec.row.settings | {f"train.{name}": value for name, value in spec.recipe.train}
    return values[key]


def quasi_random_settings(ranges: Mapping[str, Range], count: int) -> list[dict[str, Any]]:
    """Return `count` points of a Halton sequence over the ranges. A larger count keeps the earlier points."""
    # Not scrambled, so that the points depend on no random generator. The sequence's first point is a corner.
    points = qmc.Halton(len(ranges), scramble=False).random(1 + count)[1:].tolist()
    return [
        {key: value_at(values, share) for (key, values), share in zip(ranges.items(), point, strict=True)}
        for point in points
    ]


def is_logarithmic(values: Range) -> bool:
    return is_interval(values) and values[0] > 0


def value_at(values: Range, share: float) -> Any:
    """Return the value that is this share of the way through a range."""
    if not is_interval(values):
        return values[int(share * len(values))]
    low, high = values
    value = low * (high / low) ** share if is_logarithmic(values) else low + share * (high - low)
    return round(value) if isinstance(low, int) else _rounded(value)


def edge_of(values: Range, value: Any) -> str | None:
    """Return "lower" or "upper" if the value is near or past an end of its range that could be moved."""
    if not is_interval(values) or value is None:
        return None
    low, high = values
    scale = (lambda number: math.log(number) if number > 0 else -math.inf) if low > 0 else float
    share = (scale(value) - scale(low)) / (scale(high) - scale(low))
    if share <= EDGE and low != 0:
        return "lower"
    return "upper" if share >= 1 - EDGE else None


def _listed(values: Any) -> list[Any]:
    if isinstance(values, str):  # from --set
        return [] if values == "none" else split_list(values)
    return list(values) if isinstance(values, list | tuple) else [values]


def _checked(key: str, values: list[Any], request: RowRequest, spec: Spec, protocol: LoadedProtocol) -> Range:
    """Return the values in the setting's own type, or refuse a range that the setting cannot take."""
    where = f"the range of {request.entry.name}'s {key}"
    try:
        rows = [resolve_row(replace(request, settings={key: value}), protocol) for value in values]
    except BadInput as error:
        raise BadInput(f"{where}: {error}") from None
    typed = tuple(setting_of(spec.model_copy(update={"row": row}), key) for row in rows)
    if len(typed) < 2 or (is_interval(typed) and typed[0] >= typed[1]):
        shown = ",".join(map(format_value, typed))
        raise BadInput(f"{where} is {shown}: give its lower and then its upper end, several choices, or none")
    return typed


def _rounded(value: float) -> float:
    return float(f"{value:.{DIGITS}g}")
