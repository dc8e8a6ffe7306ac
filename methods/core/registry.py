"""Registering a class as a named method."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

from methods.core.defaults import Rule, Values, parse_rule
from methods.core.method import Method, setting_types
from methods.core.threat import BALLS, Norm

M = TypeVar("M", bound=type[Method])

GRID_NAMES = ("all", "table1")
NAME_PATTERN = r"[a-z0-9][a-z0-9_-]*"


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
    variant: str | None = None
    defaults: tuple[Rule, ...] = field(default=(), compare=False)
    search: Mapping[str, Sequence[Any]] = field(default_factory=dict, compare=False)

    @property
    def key(self) -> str:
        """What tells it from every other entry: `nuat`, or `nuat@variant=table1`."""
        return self.name if self.variant is None else f"{self.name}@variant={self.variant}"

    def defaults_for(self, data: str, norm: str, eps: float) -> dict[str, Any]:
        """Return the settings that replace the class's defaults on this data set and under this threat."""
        settings: dict[str, Any] = {}
        for rule in self.defaults:
            if rule.applies(data, norm, eps):
                settings.update(rule.settings(eps))
        return settings


# Every registration in this process, in order. A plan uses only those from the files that it names.
REGISTERED: list[Entry] = []


def register(
    name: str,
    *,
    variant: str | None = None,
    title: str | None = None,
    source: str = "",
    qub: bool = True,
    qub_is_extension: bool = False,
    graphs: bool = False,
    norms: Sequence[Norm] = ("linf",),
    splits: bool = True,
    defaults: Mapping[str, Values] | None = None,
    search: Mapping[str, Sequence[Any]] | None = None,
) -> Callable[[M], M]:
    """Return a class decorator that makes a method a row of the grid.

    Args:
        name: What `--grid` calls it, in lower-case letters, digits and hyphens.
        variant: The name of this version, if it is not the method's main one. It is run as `NAME@variant=VARIANT`.
        title: What tables call it. The default is `name`.
        source: The paper that it comes from.
        qub: Whether it also gets the two QUB rows.
        qub_is_extension: Whether those rows are this benchmark's own extension, which no paper has published.
        graphs: Whether its updates may be replayed as CUDA graphs. That needs all its state in tensors, and no
            branch on anything but its settings, the epoch and the parity of the batch.
        norms: The threats that it is defined for, of "linf" and "l2". A subclass does not inherit them.
        splits: Whether a run may have several processes. Each runs the whole method, so all must compute the same.
        defaults: Settings that depend on the data set and the threat, as in `{"data=cifar100": {"weight": 2.0}}`.
            A key joins conditions with commas, and all must hold: `data=NAME`, `norm=l2`, `eps=16/255` or
            `eps=9/255..16/255`. A value is a dict of settings, or a function of eps that returns one. Later items
            win. A subclass does not inherit them.
        search: The settings that `bench.tune` searches beside the learning rate, as in `{"weight": (0.1, 10)}`. Two
            numbers are the ends of a range, which is searched on a log scale if it starts above 0. Other values are
            choices. A subclass does not inherit them.

    Returns:
        The decorator. It takes a subclass of `Method` whose settings all have defaults, and returns it unchanged.
    """
    if not isinstance(name, str) or not re.fullmatch(NAME_PATTERN, name):
        raise ValueError(f"{name!r} cannot name a method: use lower-case letters, digits and hyphens")
    if variant is not None and not (isinstance(variant, str) and re.fullmatch(NAME_PATTERN, variant)):
        raise ValueError(f"{variant!r} cannot name a variant: use lower-case letters, digits and hyphens")
    if not isinstance(defaults, Mapping | None):
        raise ValueError('defaults must be a dict, such as {"data=cifar100": {"weight": 2.0}}')
    if not isinstance(search, Mapping | None):
        raise ValueError('search must be a dict of ranges, such as {"weight": (0.1, 10)}')
    if not norms or not set(norms) <= BALLS.keys():
        raise ValueError(f"norms={norms!r} is not understood: give a list of one or more of {list(BALLS)}")

    def add(method: M) -> M:
        if name in GRID_NAMES:
            raise ValueError(f"the name {name!r} is already taken: register the method under another")
        if not issubclass(method, Method):
            raise TypeError(f"{method.__name__} must be a subclass of methods.Method")
        if all(getattr(method, hook) is getattr(Method, hook) for hook in ("perturb", "loss", "update")):
            raise TypeError(f"{method.__name__} must define perturb, loss or update")
        settings = setting_types(method)
        for setting in settings:
            if not hasattr(method, setting):
                raise TypeError(f"the setting {setting!r} needs a default; state is made in prepare(), unannotated")
        if unknown := sorted((search or {}).keys() - settings.keys()):
            raise ValueError(f"search has a range for {unknown[0]!r}, which is no setting of {method.__name__}")
        rules = tuple(parse_rule(key, values, settings) for key, values in (defaults or {}).items())
        entry = Entry(
            name=name,
            title=title or name,
            source=source,
            qub=qub,
            graphs=graphs,
            method=method,
            norms=tuple(norms),
            qub_is_extension=qub_is_extension,
            splits=splits,
            variant=variant,
            defaults=rules,
            search=dict(search or {}),
        )
        REGISTERED.append(entry)
        return method

    return add
