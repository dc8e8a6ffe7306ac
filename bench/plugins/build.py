"""Checking a method's settings, and building the method of a row."""

from collections.abc import Mapping
from functools import cache
from typing import Any

from pydantic import PydanticUserError, create_model

from bench.common.errors import BadInput
from bench.common.validation import Settings, validate
from bench.schema.records import Row
from bench.schema.settings import TRAIN_PREFIX
from methods import Method
from methods.core.method import setting_types
from methods.core.registry import Entry


def build_method(entry: Entry, row: Row) -> Method:
    """Return the row's method, if its defaults are still those that the row was planned with."""
    method = entry.method
    changes = {key: value for key, value in row.changes.items() if not key.startswith(TRAIN_PREFIX)}
    settings = validated_settings(method, changes)
    today = settings.model_dump(mode="json")
    # A packaged method may have gained a setting since, whose default is its earlier behaviour.
    if any(key not in today or today[key] != value for key, value in row.settings.items()):
        raise BadInput(f"the defaults of {row.method} were edited after this run was launched: launch it again")
    return method(**dict(settings))


def validated_settings(method: type, settings: Mapping[str, Any], prefix: str = "") -> Settings:
    """Return all of a method's settings, with the given ones checked. An error names its key after `prefix`."""
    return validate(_settings_model(method), settings, prefix)


@cache
def _settings_model(method: type) -> type[Settings]:
    fields: dict[str, Any] = {name: (hint, getattr(method, name)) for name, hint in setting_types(method).items()}
    try:
        return create_model(method.__name__, __base__=Settings, **fields)
    except (PydanticUserError, NameError):
        raise BadInput(
            f"the annotated attributes of {method.__name__} are its settings, so each must be a number, text or "
            "true/false, under a name without a leading underscore. Make state in prepare(), unannotated."
        ) from None
