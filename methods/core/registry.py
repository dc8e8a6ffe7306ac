"""The methods that are known, by name."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

from methods.core.method import Method, setting_types

M = TypeVar("M", bound=type[Method])

GRID_NAMES = ("all", "table1")


@dataclass(frozen=True)
class Entry:
    name: str
    title: str
    source: str
    qub: bool
    method: type[Method]


REGISTRY: dict[str, Entry] = {}


def register(name: str, *, title: str | None = None, source: str = "", qub: bool = True) -> Callable[[M], M]:
    """Make a method a row of the grid, with two QUB rows unless `qub` is false."""
    if not isinstance(name, str) or not re.fullmatch(r"[a-z0-9][a-z0-9_-]*", name):
        raise ValueError(f"{name!r} cannot name a method: use lower-case letters, digits and hyphens")

    def add(method: M) -> M:
        if name in REGISTRY or name in GRID_NAMES:
            raise ValueError(f"the name {name!r} is already taken: register the method under another")
        if not issubclass(method, Method):
            raise TypeError(f"{method.__name__} must be a subclass of methods.Method")
        if all(getattr(method, hook) is getattr(Method, hook) for hook in ("perturb", "loss", "update")):
            raise TypeError(f"{method.__name__} must define perturb, loss or update")
        for setting in setting_types(method):
            if not hasattr(method, setting):
                raise TypeError(f"the setting {setting!r} needs a default; state is made in prepare(), unannotated")
        REGISTRY[name] = Entry(name, title or name, source, qub, method)
        return method

    return add
