"""Checking a method's settings, and building the method of a row."""

from collections.abc import Mapping
from functools import cache
from typing import Any

from pydantic import PydanticUserError, create_model

from bench.core.errors import BadInput
from bench.core.parsing import Settings, validate
from bench.records.specs import Row
from methods import Method
from methods.core.method import setting_types
from methods.core.registry import Entry


def build_method(entry: Entry, row: Row) -> Method:
    """Return the row's method, with the settings that the row records."""
    return entry.method(**dict(validated_settings(entry.method, row.settings)))


def validated_settings(method: type, settings: Mapping[str, Any], prefix: str = "") -> Settings:
    """Check `settings` and fill in the method's defaults. In an error, `prefix` goes before the key."""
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
