"""The `[tuning]` table of a protocol, and applying its values to a row."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

from bench.core.config import EXECUTION_KEYS, Recipe, recorded_name
from bench.core.errors import BadInput
from bench.core.parsing import flatten_dict, validate
from bench.core.references import without_folder
from bench.records.tuning import RowSearch, Tuned, TuningBudget

TUNING = "tuning"
SEARCH_PREFIX = "search."


class TuningTable(TuningBudget):
    """What `bench.tune` writes under `[tuning]`."""

    recipe: dict[str, Any]  # as `recipe_values` gave it then
    rows: dict[str, RowSearch]


def recipe_values(recipe: Recipe) -> dict[str, Any]:
    """Return what tuned values may depend on, by dotted key and as TOML holds it. No value is a path."""
    values = flatten_dict(recipe.model_dump(mode="json", exclude=EXECUTION_KEYS, include=set(Recipe.model_fields)))
    # The table has the data's name, and the default of select.size is filled in only once the data is read.
    del values["data.name"], values["select.size"]
    values["model.name"] = without_folder(recipe.model.name)
    values |= {key: recorded_name(values[key]) for key in ("data.extra", "model.weights")}
    return {key: "none" if value is None else value for key, value in values.items()}


@dataclass(frozen=True)
class Tuning:
    """The tuned rows of one protocol file."""

    table: TuningTable
    is_packaged: bool
    set_later: frozenset[str]  # the keys that `--set`, or a file that extends it, sets

    @classmethod
    def of(cls, table: Any, is_packaged: bool, set_later: Collection[str]) -> "Tuning":
        if not isinstance(table, dict):
            raise BadInput(f"{TUNING} is the table that bench.tune writes. To leave its values out, set tuned = false")
        return cls(validate(TuningTable, table, f"{TUNING}."), is_packaged, frozenset(set_later))

    def of_row(self, name: str, variant: str | None, recipe: Recipe) -> Tuned | None:
        """Return the search behind a row under today's `recipe`, if this version of its method was tuned."""
        search = self.table.rows.get(name)
        if search is None or search.variant != variant:
            return None
        now = recipe_values(recipe)
        changed = {key for key, value in self.table.recipe.items() if now.get(key) != value}
        changed |= self.set_later.intersection(search.ranges)
        budget = TuningBudget(**{key: getattr(self.table, key) for key in TuningBudget.model_fields})
        return Tuned(**dict(search), budget=budget, changed_since=sorted(changed))


def tuned_values(tuned: Tuned | None, set_by_user: Collection[str]) -> dict[str, Any]:
    """Return the chosen values, less those that the user has set since, for the row or for all rows."""
    if tuned is None:
        return {}
    return {key: value for key, value in tuned.chosen.items() if key not in {*set_by_user, *tuned.changed_since}}


def with_later_changes(tuned: Tuned | None, values: Mapping[str, Any], typed: Collection[str]) -> Tuned | None:
    """Return the search, with the row's settings that are not its winner's. It is None if no chosen value is left."""
    if tuned is None:
        return None
    changed = {key for key, value in tuned.chosen.items() if values[key] != value}
    if changed == tuned.chosen.keys():
        return None
    return tuned.model_copy(update={"changed_since": sorted({*tuned.changed_since, *changed, *typed})})
