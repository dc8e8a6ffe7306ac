"""Reading the `[tuning]` and `[search]` tables of a protocol, and applying tuned values to a row."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

from bench.core.config import Recipe
from bench.core.errors import BadInput
from bench.core.parsing import dotted_keys, validate
from bench.records.tuning import RowSearch, Tuned, TuningBudget

TUNING = "tuning"
SEARCH_PREFIX = "search."


class TuningTable(TuningBudget):
    """What `bench.tune` writes under `[tuning]`."""

    rows: dict[str, RowSearch]


@dataclass(frozen=True)
class Tuning:
    """The tuned rows of one protocol file."""

    table: TuningTable
    is_packaged: bool
    changed_since: list[str]  # the keys of the recipe that `--set`, or a file that extends it, sets

    @classmethod
    def of(cls, table: Any, is_packaged: bool, later_keys: Collection[str]) -> "Tuning":
        if not isinstance(table, dict):
            raise BadInput(f"{TUNING} is the table that bench.tune writes. To leave its values out, set tuned = false")
        changed = sorted(set(dotted_keys(Recipe)).intersection(later_keys))
        return cls(validate(TuningTable, table, f"{TUNING}."), is_packaged, changed)

    def of_row(self, name: str, variant: str | None) -> Tuned | None:
        """Return the search behind a row, if this version of its method was tuned."""
        search = self.table.rows.get(name)
        if search is None or search.variant != variant:
            return None
        budget = TuningBudget(**{key: getattr(self.table, key) for key in TuningBudget.model_fields})
        return Tuned(**dict(search), budget=budget, changed_since=self.changed_since)


def tuned_values(tuned: Tuned | None, set_by_user: Collection[str]) -> dict[str, Any]:
    """Return the chosen values, less those that the user has set since, for the row or for all rows."""
    if tuned is None:
        return {}
    return {key: value for key, value in tuned.chosen.items() if key not in {*set_by_user, *tuned.changed_since}}


def with_later_changes(tuned: Tuned | None, values: Mapping[str, Any], typed: Collection[str]) -> Tuned | None:
    """Return the search, with a note of the row's settings that are not as they were in its winning trial."""
    if tuned is None:
        return None
    changed = {key for key, value in tuned.chosen.items() if values[key] != value}
    return tuned.model_copy(update={"changed_since": sorted({*tuned.changed_since, *changed, *typed})})
