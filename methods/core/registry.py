"""How a class becomes a method with a name."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeVar

from methods.core.method import Method, setting_types
from methods.core.threat import BALLS, Norm

M = TypeVar("M", bound=type[Method])

GRID_NAMES = ("all", "table1")


@dataclass(frozen=True)
class Entry:
    """A registered method: its class, and the arguments that `register` was given."""

    name: str
    title: str
    source: str
    qub: bool
    graphs: bool
    method: type[Method]
    norms: tuple[Norm, ...] = ("linf",)
    qub_is_extension: bool = False
    splits: bool = True


# Every registration in this process, in order. A plan picks its own from them, by the files that it names.
REGISTERED: list[Entry] = []


def register(
    name: str,
    *,
    title: str | None = None,
    source: str = "",
    qub: bool = True,
    qub_is_extension: bool = False,
    graphs: bool = False,
    norms: Sequence[Norm] = ("linf",),
    splits: bool = True,
) -> Callable[[M], M]:
    """Return a class decorator that makes a method a row of the grid.

    Args:
        name: What `--grid` calls it, in lower-case letters, digits and hyphens.
        title: What tables call it. The default is `name`.
        source: The paper that it comes from.
        qub: Whether it also gets the two QUB rows.
        qub_is_extension: Whether those rows are this benchmark's own extension, which no paper has published.
        graphs: Whether its updates may be replayed as CUDA graphs. That needs all its state in tensors, and no
            branch on anything but its settings, the epoch and the parity of the batch.
        norms: The threats that it is defined for, of "linf" and "l2". A subclass does not inherit them.
        splits: Whether a run may have several processes. Each runs the whole method, so all must compute the same.

    Returns:
        The decorator. It takes a subclass of `Method` whose settings all have defaults, and returns it unchanged.
    """
    if not isinstance(name, str) or not re.fullmatch(r"[a-z0-9][a-z0-9_-]*", name):
        raise ValueError(f"{name!r} cannot name a method: use lower-case letters, digits and hyphens")
    if not norms or not set(norms) <= BALLS.keys():
        raise ValueError(f"norms={norms!r} is not understood: give a list of one or more of {list(BALLS)}")

    def add(method: M) -> M:
        if name in GRID_NAMES:
            raise ValueError(f"the name {name!r} is already taken: register the method under another")
        if not issubclass(method, Method):
            raise TypeError(f"{method.__name__} must be a subclass of methods.Method")
        if all(getattr(method, hook) is getattr(Method, hook) for hook in ("perturb", "loss", "update")):
            raise TypeError(f"{method.__name__} must define perturb, loss or update")
        for setting in setting_types(method):
            if not hasattr(method, setting):
                raise TypeError(f"the setting {setting!r} needs a default; state is made in prepare(), unannotated")
        entry = Entry(name, title or name, source, qub, graphs, method, tuple(norms), qub_is_extension, splits)
        REGISTERED.append(entry)
        return method

    return add
