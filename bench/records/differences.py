"""Describing experiments by the settings in which they differ, since the hash in a folder's name is not readable."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from bench.core.formatting import format_setting
from bench.core.parsing import flatten_dict
from bench.records.specs import Spec

HASH = re.compile(r"-[0-9a-f]{8}(?=-|$)")
# Content that can differ although a setting names the same thing, with that setting's key.
CONTENTS = {
    "the data's content": "data.name",
    "the model's code or starting weights": "model.name",
    "the starting weights": "model.weights",
    "the extra images": "data.extra",
}


def shared_settings(spec: Spec) -> dict[str, Any]:
    """Return the settings of a run's experiment by dotted key, with the hashes of its data and its model."""
    return flatten_dict(spec.shared.model_dump(mode="json")) | content_hashes(spec)


def content_hashes(spec: Spec) -> dict[str, str | None]:
    """Return the hashes that stand for a run's data, a user's model, its starting weights and its extra images."""
    weights = spec.starting_weights.hash if spec.starting_weights else None
    extra = spec.extra.fingerprint if spec.extra else None
    return dict(zip(CONTENTS, (spec.data.fingerprint, spec.model_code, weights, extra), strict=True))


def differing_keys(experiments: Sequence[Mapping[str, Any]]) -> list[str]:
    """Return the keys whose values are not the same in all of `experiments`."""
    keys = dict.fromkeys(key for settings in experiments for key in settings)
    return [key for key in keys if any(settings.get(key) != experiments[0].get(key) for settings in experiments)]


def differences(experiments: Sequence[Mapping[str, Any]]) -> list[str]:
    """Describe each experiment by the settings that are not the same in all of them."""
    keys = differing_keys(experiments)
    versions = defaultdict(set)
    for settings in experiments:
        for content, name in CONTENTS.items():
            versions[content, settings.get(name)].add(settings.get(content))
    described = []
    for settings in experiments:
        words = [format_setting(key, settings.get(key)) for key in keys if key not in CONTENTS]
        for content, name in CONTENTS.items():
            if len(versions[content, settings.get(name)]) > 1:
                words.append(f"version {str(settings.get(content))[:6]} of {content}")
        described.append(", ".join(words))
    return described


def differences_by_name(experiments: Mapping[str, Mapping[str, Any]]) -> dict[str, str]:
    """Describe each experiment, by name, against the others whose names differ only in the hash."""
    groups: dict[str, list[str]] = {}
    for name in experiments:
        groups.setdefault(without_hash(name), []).append(name)
    described: dict[str, str] = {}
    for names in groups.values():
        described.update(zip(names, differences([experiments[name] for name in names]), strict=True))
    return described


def without_hash(name: str) -> str:
    """Return the name of an experiment's folder or of a leaderboard, without the hash of its settings."""
    return HASH.sub("", name)
