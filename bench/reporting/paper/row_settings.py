"""The sentences of a paper's settings paragraph that give the settings of single methods."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from bench.core.formatting import format_value
from bench.core.migrate import method_baseline
from bench.records.specs import Row
from bench.reporting.paper.queries import QueryResult
from bench.reporting.render.latex_text import latex_text

# Each result, with the LaTeX label of the table or figure that shows it.
Shown = Sequence[tuple[str, QueryResult]]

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
    "train.lr": "the learning rate",
    "train.batch_size": "the batch size",
}
FLOATS = {"tab": "Table", "fig": "Figure"}


def row_sentences(shown: Shown) -> Iterator[str]:
    """Yield LaTeX sentences on the rows of one experiment. They name a table where a title means several things."""
    yield from map(latex_text, _own_defaults(shown))
    labels: dict[str, dict[str, dict[str, None]]] = defaultdict(lambda: defaultdict(dict))  # by title and sentence
    for label, result in shown:
        for name in _trained(result):
            sentence = _sentence(result.titles[name], result.rows[name], _unstated(result, name))
            labels[result.titles[name]][sentence][label] = None
    for title, by_sentence in labels.items():
        for sentence, own in by_sentence.items():
            if len(by_sentence) > 1:
                text = sentence or f"{title} keeps its defaults."
                yield f"In {listed(map(_reference, own))}, {latex_text(text)}"
            elif sentence:
                yield latex_text(sentence)


def _own_defaults(shown: Shown) -> Iterator[str]:
    """Yield the defaults of the author's own methods, which a reader cannot look up anywhere."""
    titles: dict[str, dict[str, None]] = defaultdict(dict)
    defaults: dict[str, dict[str, Any]] = defaultdict(dict)
    for _, result in shown:
        for name in _trained(result):
            row = result.rows[name]
            if _is_authors_own(row):
                titles[row.key][result.titles[name]] = None
                defaults[row.key] |= {key: value for key, value in row.settings.items() if key not in row.changes}
    for key, settings in defaults.items():
        if settings:
            yield f"Unless stated otherwise, for {listed(titles[key])} we set {in_words(settings)}."


def _trained(result: QueryResult) -> list[str]:
    return [name for name in result.present if name in result.rows]


def _is_authors_own(row: Row) -> bool:
    """Return whether a row's method is a plug-in, and so the work of this paper's author."""
    return method_baseline(row.method, row.built_in) is None


def _unstated(result: QueryResult, name: str) -> dict[str, Any]:
    """Return a row's settings that are not its method's defaults, unless its title or an axis gives them."""
    row = result.rows[name]
    swept = result.query.swept[0] if result.query.swept else ""
    on_axis = swept.split(".", 2)[2] if swept.startswith(f"methods.{row.method}.") else swept
    return {key: value for key, value in row.changes.items() if key != on_axis and f"{key}=" not in result.titles[name]}


def _sentence(title: str, row: Row, changes: Mapping[str, Any]) -> str:
    """Return a sentence that says who chose which of the `changes`, or nothing if there are none."""
    theirs = {} if _is_authors_own(row) else {key: value for key, value in changes.items() if key in row.resolved}
    ours = {key: value for key, value in changes.items() if key not in theirs}
    parts = []
    if theirs:
        parts.append(f"follows its authors, who for this data and radius set {in_words(theirs)}")
    if ours:
        parts.append(f"has {in_words(ours, 'set to')}")
    return f"{title} {', and '.join(parts)}." if parts else ""


def _reference(label: str) -> str:
    return rf"{FLOATS[label.partition(':')[0]]}~\ref{{{label}}}"


def setting_name(key: str) -> str:
    """Return what a sentence calls a setting."""
    return SETTING_NAMES.get(key) or key.rpartition(".")[2].replace("_", " ")


def in_words(settings: Mapping[str, Any], link: str = "to") -> str:
    """Return the settings as in "noise to 2 and the learning rate to 0.1"."""
    return listed(f"{setting_name(key)} {link} {_value(value)}" for key, value in settings.items())


def _value(value: Any) -> str:
    if isinstance(value, list | tuple):
        return f"({', '.join(map(_value, value))})"
    return f"{value:g}" if isinstance(value, float) else format_value(value)


def listed(items: Iterable[str]) -> str:
    """Return the items as in "a, b and c"."""
    *others, last = list(items) or [""]
    return f"{', '.join(others)} and {last}" if others else last
