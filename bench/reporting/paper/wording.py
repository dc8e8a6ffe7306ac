"""Words for settings, lists and references, which the generated paragraphs and tables share."""

from collections.abc import Iterable, Mapping
from typing import Any

from bench.core.formatting import format_value

SETTING_NAMES = {
    "threat.eps": "the radius ε",
    "threat.norm": "the norm",
    "eval.eps": "the test radius",
    "eval.checkpoint": "the scored checkpoint",
    "eval.split": "the scored images",
    "data.name": "the data set",
    "data.train_size": "the number of training images",
    "data.resize": "the image size",
    "data.extra": "the extra images",
    "data.extra_share": "the share of extra images",
    "model.name": "the network",
    "model.weights": "the starting weights",
    "select.size": "the number of validation images",
    "select.every": "the epochs between validations",
    "select.rule": "the rule that selects a checkpoint",
    "select.split": "the validation images",
    "train.epochs": "the number of epochs",
    "train.budget": "the budget of passes per image",
    "train.lr": "the learning rate",
    "train.batch_size": "the batch size",
}
FLOATS = {"tab": "Table", "fig": "Figure"}


def reference(label: str) -> str:
    """Return the LaTeX that refers to a table or a figure."""
    return rf"{FLOATS[label.partition(':')[0]]}~\ref{{{label}}}"


def setting_name(key: str) -> str:
    """Return what a sentence calls a setting."""
    return SETTING_NAMES.get(key) or key.rpartition(".")[2].replace("_", " ")


def in_words(settings: Mapping[str, Any], link: str = "to") -> str:
    """Return the settings as in "noise to 2 and the learning rate to 0.1"."""
    return listed(f"{setting_name(key)} {link} {value_text(value)}" for key, value in settings.items())


def value_text(value: Any) -> str:
    if isinstance(value, list | tuple):
        return f"({', '.join(map(value_text, value))})"
    return f"{value:g}" if isinstance(value, float) else format_value(value)


def listed(items: Iterable[str]) -> str:
    """Return the items as in "a, b and c"."""
    *others, last = list(items) or [""]
    return f"{', '.join(others)} and {last}" if others else last
