"""Refusing a Python object where `bench.api` takes a name or a path."""

import inspect
from collections.abc import Callable, Iterable, Mapping
from functools import wraps
from numbers import Number
from os import PathLike
from typing import Any, ParamSpec, TypeVar

import numpy as np

from bench.core.errors import BadInput

P = ParamSpec("P")
T = TypeVar("T")

PATH = (str, PathLike)
SETTING = (*PATH, Number, np.generic, type(None))
SAVE_FIRST = "Save a Dataset as an .npz file or a folder of images, and put a class or a function in a .py file"

# The types that each argument may have, and those in words.
SINGLE: dict[str, tuple[Any, str]] = {
    "grid": (str, 'one string of names joined by commas, such as "fgsm,n-fgsm"'),
    "protocol": (PATH, "the name of a packaged protocol, or the path of a TOML file"),
    "dataset": (PATH, f"the name of a data set, or a path. {SAVE_FIRST}"),
    "data": (PATH, "the path of the folder that data sets are in"),
    "results": (PATH, "the path of a folder"),
    "run": (PATH, "the path of a run's folder"),
    "seeds": (Iterable | None, "a list of whole numbers"),
    "settings": (Mapping | None, 'a dict such as {"train.epochs": 30}'),
    "plugins": (Iterable, "a list of paths of .py files"),
}


def checks_arguments(function: Callable[P, T]) -> Callable[P, T]:
    """Make a function of the API raise BadInput for an argument of the wrong kind. It goes by their names."""
    signature = inspect.signature(function)

    @wraps(function)
    def checked(*args: P.args, **kwargs: P.kwargs) -> T:
        bound = signature.bind(*args, **kwargs)
        for name, value in bound.arguments.items():
            is_variadic = signature.parameters[name].kind is inspect.Parameter.VAR_POSITIONAL
            for each in value if is_variadic else [value]:
                _check(name, each)
        return function(*args, **kwargs)

    return checked


def _check(name: str, value: Any) -> None:
    if name in SINGLE:
        _require(name, value, *SINGLE[name])
    if name == "plugins":
        if isinstance(value, str):
            raise BadInput(f"plugins takes a list: give plugins=[{value!r}]")
        for plugin in _items(value, []):
            _require("plugins", plugin, PATH, "paths of .py files, since workers load a method from its file")
    elif name == "attacks":
        for attack in _items(value, [value]):
            _require("attacks", attack, str, 'names such as "pgd20", and "FILE.py:FUNCTION" for your own')
    elif name == "settings":
        for key, setting in (value or {}).items():
            for item in _items(setting, [setting]):
                _require(str(key), item, SETTING, f"numbers, names and paths. {SAVE_FIRST}")


def _items(value: Any, otherwise: list[Any]) -> Iterable[Any]:
    return value if isinstance(value, list | tuple | set) else otherwise


def _require(name: str, value: Any, kinds: Any, accepted: str) -> None:
    if not isinstance(value, kinds):
        given = f"the class {value.__name__}" if isinstance(value, type) else f"a Python {type(value).__name__}"
        raise BadInput(f"{name} was given {given}, but takes {accepted}")
