"""Reading the settings that users type, with errors that name the key and the fix."""

import re
import reprlib
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, TypeVar, get_args, get_origin

from pydantic import BaseModel, BeforeValidator, ConfigDict, ValidationError, ValidationInfo, field_validator

from bench.core.errors import BadInput, unknown_name_error
from bench.core.formatting import parse_eps, split_list
from bench.core.limits import MAX_INTEGER

MAX_FILE_BYTES = 1_000_000
# Of tables and lists within each other. No setting needs half as many, and far more would overflow the stack.
MAX_DEPTH = 20

T = TypeVar("T")
S = TypeVar("S", bound=BaseModel)


def _split(value: Any) -> Any:
    if value == "none":
        return []
    if isinstance(value, str):
        items = (item.strip("[] ").strip("\"'") for item in split_list(value))
        return [item for item in items if item]
    return value if isinstance(value, list | tuple) else [value]


Eps = Annotated[float, BeforeValidator(parse_eps)]
Listed = Annotated[tuple[T, ...], BeforeValidator(_split)]  # also from "a,b", as on the command line


class Settings(BaseModel):
    """The base class of user settings. It is frozen, refuses unknown keys, and reads values that are given as text."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, protected_namespaces=())

    @field_validator("*", mode="before")
    @classmethod
    def _parse_text(cls, value: Any, info: ValidationInfo) -> Any:
        annotation = cls.model_fields[info.field_name or ""].annotation
        if isinstance(value, bool) and annotation in (int, float):
            raise ValueError("give a number, not true or false")
        if isinstance(value, str) and _is_list_of_numbers(annotation):
            return _split(re.sub(r"(?<=[\d.])\+", ",", value))  # a row's name joins them with plus signs
        # TOML has no null.
        return None if value == "none" and type(None) in get_args(annotation) else value

    @field_validator("*")
    @classmethod
    def _fits_int64(cls, value: Any) -> Any:
        if isinstance(value, int) and abs(value) > MAX_INTEGER:
            raise ValueError(f"the most is {MAX_INTEGER:,}: lower it")
        return value


def _is_list_of_numbers(annotation: Any) -> bool:
    if get_origin(annotation) not in (tuple, list):
        return False
    item = get_args(annotation)[0]
    if get_origin(item) is Annotated:
        item = get_args(item)[0]
    return item in (int, float)


def read_toml(path: Path) -> dict[str, Any]:
    """Return the contents of a settings file. One that is missing, empty, too large or not TOML is refused."""
    if not path.is_file():
        raise BadInput(f"there is no file {path}: check the path")
    if path.stat().st_size > MAX_FILE_BYTES:
        raise BadInput(f"{path} is over 1 MB, the limit for a settings file: check the path")
    too_deep = BadInput(f"{path} nests its tables or lists over {MAX_DEPTH} deep, which no setting does: check it")
    try:
        values = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except UnicodeDecodeError:
        raise BadInput(f"{path} is not UTF-8 text: save it again as UTF-8") from None
    except tomllib.TOMLDecodeError as error:
        raise BadInput(f'{path} is not valid TOML: {error}. Text and fractions go in quotes, as in "8/255".') from None
    except ValueError:
        raise BadInput(f"{path} holds a number with thousands of digits: lower it") from None
    except RecursionError:
        raise too_deep from None
    if not values:
        raise BadInput(f"{path} sets nothing: check that it was saved")
    if _is_deeper(values, MAX_DEPTH):
        raise too_deep
    return values


def _is_deeper(value: Any, depth: int) -> bool:
    if not isinstance(value, dict | list):
        return False
    items = value.values() if isinstance(value, dict) else value
    return depth == 0 or any(_is_deeper(item, depth - 1) for item in items)


def validate(model: type[S], values: Mapping[str, Any], prefix: str = "") -> S:
    """Return `values` as a `model`, or raise BadInput for the first bad key, which is named after `prefix`."""
    try:
        return model.model_validate(values)
    except ValidationError as invalid:
        error = invalid.errors()[0]
    key = ".".join(part for part in error["loc"] if isinstance(part, str))
    if error["type"] == "extra_forbidden":
        given = next(iter(flatten_dict({key: error["input"]})), key)
        raise unknown_name_error("key", prefix + given, (prefix + known for known in dotted_keys(model)))
    if error["type"] == "value_error":
        raise BadInput(f"{prefix}{key}: {error['ctx']['error']}".removeprefix(": "))
    if error["type"] == "missing":
        raise BadInput(f"{prefix}{key} is missing: add it")
    if error["type"] == "model_type":
        inner = [known for known in dotted_keys(model) if known.startswith(f"{key}.")]
        raise BadInput(f"{prefix}{key} is a section, not a value: set one of {', '.join(inner)}")
    raise BadInput(f"{prefix}{key} = {reprlib.repr(error['input'])}: {error['msg'][0].lower()}{error['msg'][1:]}")


def dotted_keys(model: type[BaseModel]) -> list[str]:
    """Return every key of a model, with dots between a section and its keys."""
    keys = []
    for name, field in model.model_fields.items():
        if isinstance(field.annotation, type) and issubclass(field.annotation, BaseModel):
            keys += [f"{name}.{key}" for key in dotted_keys(field.annotation)]
        else:
            keys.append(name)
    return keys


def flatten_dict(tree: Mapping[str, Any]) -> dict[str, Any]:
    """Return nested dicts as one dict with dotted keys."""
    flat: dict[str, Any] = {}
    for key, value in tree.items():
        if isinstance(value, Mapping):
            flat |= {f"{key}.{inner}": leaf for inner, leaf in flatten_dict(value).items()}
        else:
            flat[key] = value
    return flat


def unflatten_dict(flat: Mapping[str, Any]) -> dict[str, Any]:
    """Return a dict with dotted keys as nested dicts. This is the inverse of `flatten_dict`."""
    tree: dict[str, Any] = {}
    for key, value in flat.items():
        *sections, leaf = key.split(".")
        if len(sections) > MAX_DEPTH:
            raise BadInput(f"the key {reprlib.repr(key)} has over {MAX_DEPTH} parts, which no setting has: check it")
        node = tree
        for section in sections:
            node = node.setdefault(section, {})
            if not isinstance(node, dict):
                raise BadInput(f"{key} treats {section} as a section, but it is given a value: remove one of the two")
        node[leaf] = value
    return tree
