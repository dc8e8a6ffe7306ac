"""Telling tables apart by the settings in which they differ, since the hash in a folder's name says nothing."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from bench.core.formatting import show_setting
from bench.core.parsing import flattened
from bench.records.specs import Spec

HASH = re.compile(r"-[0-9a-f]{8}(?=-|$)")
# What can differ under one name, each with the key of that name.
CONTENTS = {
    "the data's content": "data.name",
    "the model's code or starting weights": "model.name",
    "the starting weights": "model.weights",
    "the extra images": "data.extra",
}


def shared_settings(spec: Spec) -> dict[str, Any]:
    """Return all that a run shares with its table, by dotted key, with the hashes of its data and its model."""
    return flattened(spec.shared.model_dump(mode="json")) | content_hashes(spec)


def content_hashes(spec: Spec) -> dict[str, str | None]:
    """Return the hashes that stand for a run's data, a user's model, its starting weights and its extra images."""
    weights = spec.starting_weights.hash if spec.starting_weights else None
    extra = spec.extra.fingerprint if spec.extra else None
    return dict(zip(CONTENTS, (spec.data.fingerprint, spec.model_code, weights, extra), strict=True))


def differing_keys(tables: Sequence[Mapping[str, Any]]) -> list[str]:
    """Return the keys whose values are not the same in all of `tables`."""
    keys = dict.fromkeys(key for table in tables for key in table)
    return [key for key in keys if any(table.get(key) != tables[0].get(key) for table in tables)]


def differences(tables: Sequence[Mapping[str, Any]]) -> list[str]:
    """Return, for each table's settings, those that are not the same in all, in words."""
    keys = differing_keys(tables)
    described = []
    for table in tables:
        words = [show_setting(key, table.get(key)) for key in keys if key not in CONTENTS]
        for content, name in CONTENTS.items():
            namesakes = [other for other in tables if other.get(name) == table.get(name)]
            if content in differing_keys(namesakes):
                words.append(f"version {str(table.get(content))[:6]} of {content}")
        described.append(", ".join(words))
    return described


def differences_by_name(tables: Mapping[str, Mapping[str, Any]]) -> dict[str, str]:
    """Return what sets each table apart from those whose name is the same but for its hash. Both are by name."""
    families: dict[str, list[str]] = {}
    for name in tables:
        families.setdefault(without_hash(name), []).append(name)
    described: dict[str, str] = {}
    for names in families.values():
        described.update(zip(names, differences([tables[name] for name in names]), strict=True))
    return described


def without_hash(name: str) -> str:
    """Return the name of a table's folder or of a leaderboard, less the hash of its settings."""
    return HASH.sub("", name)
