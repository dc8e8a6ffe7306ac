"""Defaults that depend on the data set, the norm and eps: the `defaults` keyword of `register`."""

import math
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any

from methods.core.threat import BALLS

# Settings by name, or a function of eps that returns them.
Values = Mapping[str, Any] | Callable[[float], Mapping[str, Any]]

DATA_NAMES = ("cifar10", "cifar100", "tiny-imagenet", "mnist", "svhn", "digits", "imagenet100")
# Relative. It lets 0.0627 stand for 16/255.
EPS_TOLERANCE = 1e-3
# A function of eps is called once at registration, to check the names that it returns.
EXAMPLE_EPS = 8 / 255


@dataclass(frozen=True)
class Rule:
    """Values for some of a method's settings, and the conditions under which they apply. None matches anything."""

    values: Values
    data: str | None = None
    norm: str | None = None
    eps_range: tuple[float, float] = (0, math.inf)

    def applies(self, data: str, norm: str, eps: float) -> bool:
        low, high = self.eps_range
        in_range = low * (1 - EPS_TOLERANCE) <= eps <= high * (1 + EPS_TOLERANCE)
        return in_range and self.data in (None, data) and self.norm in (None, norm)

    def settings(self, eps: float) -> Mapping[str, Any]:
        return self.values(eps) if callable(self.values) else self.values


def parse_rule(key: str, values: Values, setting_names: Collection[str]) -> Rule:
    """Return the rule for one item of `defaults`, or raise ValueError if it is malformed."""
    try:
        rule = Rule(values, **_parse_conditions(key))
    except ValueError as error:
        raise ValueError(f"defaults[{key!r}]: {error}") from None
    settings = rule.settings(rule.eps_range[0] or EXAMPLE_EPS)
    if not isinstance(settings, Mapping):
        raise ValueError(f"defaults[{key!r}] must be a dict of settings, or a function of eps that returns one")
    for name in settings:
        if name not in setting_names:
            raise ValueError(f"defaults[{key!r}]: {name!r} is not one of the method's settings, {list(setting_names)}")
    return rule


def _parse_conditions(key: str) -> dict[str, Any]:
    conditions: dict[str, Any] = {}
    for condition in str(key).split(","):
        name, _, value = (part.strip() for part in condition.partition("="))
        if name not in ("data", "norm", "eps") or name in conditions:
            raise ValueError("a key is one or more of data=NAME, norm=NAME and eps=RADIUS, joined by commas")
        conditions[name] = value
    for name, known in (("data", DATA_NAMES), ("norm", BALLS)):
        if name in conditions and conditions[name] not in known:
            raise ValueError(f"{name} must be one of {list(known)}")
    if "eps" in conditions:
        conditions["eps_range"] = _parse_eps_range(conditions.pop("eps"))
    return conditions


def _parse_eps_range(text: str) -> tuple[float, float]:
    first, separator, last = text.partition("..")
    problem = ValueError("eps must be a radius such as 0.3 or 16/255, or a rising range such as 9/255..16/255")
    try:
        low, high = _parse_radius(first), _parse_radius(last if separator else first)
    except (ValueError, ZeroDivisionError):
        raise problem from None
    if not 0 <= low <= high:
        raise problem
    return low, high


def _parse_radius(text: str) -> float:
    numerator, separator, denominator = text.partition("/")
    return float(numerator) / (float(denominator) if separator else 1)
