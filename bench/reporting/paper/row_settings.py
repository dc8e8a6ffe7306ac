"""The sentences of a paper's settings paragraph that give the settings of single methods."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

from bench.records.specs import Row
from bench.reporting.paper.queries import QueryResult, Shown, is_plugin
from bench.reporting.paper.wording import in_words, listed, reference
from bench.reporting.render.latex_text import latex_text


def row_sentences(shown: Shown) -> Iterator[str]:
    """Yield LaTeX sentences on the rows of one experiment. They name a table where a title means several things."""
    yield from map(latex_text, _own_defaults(shown))
    labels: dict[str, dict[str, dict[str, None]]] = defaultdict(lambda: defaultdict(dict))  # by title and sentence
    for label, result in shown:
        for name in _trained(result):
            sentence = _sentence(result.titles[name], result.rows[name], _unstated(result, name))
            labels[result.titles[name]][sentence][label] = None
    tuned = {(result.titles[name], label) for label, result in shown for name in result.tuned}
    for title, by_sentence in labels.items():
        for sentence, own in by_sentence.items():
            if len(by_sentence) > 1:
                is_tuned = any((title, label) in tuned for label in own)
                text = sentence or f"{title} keeps its {'tuned values' if is_tuned else 'defaults'}."
                yield f"In {listed(map(reference, own))}, {latex_text(text)}"
            elif sentence:
                yield latex_text(sentence)


def _own_defaults(shown: Shown) -> Iterator[str]:
    """Yield the defaults of the author's own methods, which a reader cannot look up anywhere."""
    # By the method and its searched settings, whose defaults a tuned row does not have.
    titles: dict[tuple[str, ...], dict[str, None]] = defaultdict(dict)
    defaults: dict[tuple[str, ...], dict[str, Any]] = defaultdict(dict)
    for _, result in shown:
        for name in _trained(result):
            row = result.rows[name]
            if is_plugin(row):
                searched = result.tuned[name].chosen if name in result.tuned else {}
                group = row.key, *searched
                titles[group][result.titles[name]] = None
                defaults[group] |= {
                    key: each for key, each in row.settings.items() if key not in row.changes | searched
                }
    for group, settings in defaults.items():
        if settings:
            yield f"Unless stated otherwise, for {listed(titles[group])} we set {in_words(settings)}."


def _trained(result: QueryResult) -> list[str]:
    return [name for name in result.present if name in result.rows]


def _unstated(result: QueryResult, name: str) -> dict[str, Any]:
    """Return a row's settings that are not its defaults, unless its title, an axis or the tuning gives them."""
    row = result.rows[name]
    searched = result.tuned[name].chosen if name in result.tuned else {}
    # A default is news too, where it takes the place of a tuned value.
    changes = {key: value for key, value in row.settings.items() if key in searched} | row.changes
    stated = {result.swept_setting(name), *result.tuned_keys(name)}
    return {key: value for key, value in changes.items() if key not in stated and f"{key}=" not in result.titles[name]}


def _sentence(title: str, row: Row, changes: Mapping[str, Any]) -> str:
    """Return a sentence that says who chose which of the `changes`, or nothing if there are none."""
    theirs = {} if is_plugin(row) else {key: value for key, value in changes.items() if key in row.resolved}
    ours = {key: value for key, value in changes.items() if key not in theirs}
    parts = []
    if theirs:
        parts.append(f"follows its authors, who for this data and radius set {in_words(theirs)}")
    if ours:
        parts.append(f"has {in_words(ours, 'set to')}")
    return f"{title} {', and '.join(parts)}." if parts else ""
