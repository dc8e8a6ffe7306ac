"""Defaults that depend on other keys: a data set brings its own flip and eps, and selection needs held-out images.

A layer holds the dotted keys of one protocol file, or those of `--set`. Each goes over the layers before it.
"""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from bench.core.config import NORMS, Data, Protocol, Threat
from bench.core.errors import BadInput
from bench.core.formatting import format_eps, parse_eps
from bench.data.catalog import CATALOG, short_name

Layer = dict[str, Any]


def combine_layers(layers: Sequence[Layer]) -> Layer:
    """Return the layers as one, with the defaults that follow from it."""
    values: Layer = {}
    for layer in layers:
        # What was only the usual value for the earlier data gives way. Anything else was chosen, and stays.
        usual = _usual(values | layer) if "data.name" in layer else {}
        values = values | {key: usual[key] for key in usual.keys() & values.keys() if _is_usual(key, values)} | layer
    return _usual(values) | _validation_split(values) | values


def refuse_inherited_eps(layers: Sequence[Layer], settings: Protocol) -> None:
    """Refuse a radius that was meant for another norm than the one in force."""
    norm = Threat().norm
    eps_norm = None
    for layer in layers:
        norm = _norm({"threat.norm": norm} | layer)
        if "threat.eps" in layer:
            eps_norm = norm
    usual = _usual({"data.name": settings.data.name, "threat.norm": norm}).get("threat.eps")
    if eps_norm == norm or (eps_norm is None and (usual or norm == Threat().norm)):
        return
    example = f", as in --set threat.eps={format_eps(usual)}, the usual one for this data" if usual else ""
    raise BadInput(f"threat.norm is {norm}, but eps is no radius for {NORMS[norm]}: set threat.eps too{example}")


def _usual(values: Layer) -> Layer:
    """Return what the catalogue says of the data. A user's folder of the same name takes its flip, and no radius."""
    name = str(values.get("data.name", Data().name))
    entry = CATALOG.get(short_name(name))
    if entry is None:
        return {}
    eps = entry.eps.get(_norm(values)) if name in CATALOG else None
    return {"train.flip": entry.flip} | ({"threat.eps": eps} if eps else {})


def _is_usual(key: str, values: Layer) -> bool:
    usual = _usual(values)
    if key == "threat.eps":
        with suppress(ValueError):  # validation reports it
            return parse_eps(values[key]) == usual.get(key)
    return values[key] == usual.get(key, True)  # most images may be flipped


def _norm(values: Layer) -> Any:
    return str(values.get("threat.norm", Threat().norm)).lower()


def _validation_split(values: Layer) -> Layer:
    """Where validation only draws the learning curve, it uses test images, so that all others are trained on."""
    stops = any(values.get(key, "none") != "none" for key in ("select.stop_collapsed", "select.stop_hopeless"))
    decides_nothing = values.get("select.rule") == "last" and not stops
    return {"select.split": "test"} if decides_nothing and values.get("eval.split") != "val" else {}
