"""Citing methods and attacks. fatbench.bib, beside this file, has an entry for each."""

from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from bench.records.columns import ENSEMBLES
from bench.records.specs import Row
from bench.reporting.paper.queries import QueryResult, is_plugin
from bench.reporting.paper.wording import listed
from bench.reporting.render.latex_text import latex_text
from methods.core.objectives import PLAIN

BIBLIOGRAPHY = Path(__file__).with_name("fatbench.bib")
# It keeps these keys apart from those of the author's own bibliography.
KEY_PREFIX = "fatbench:"
QUB = f"{KEY_PREFIX}qub"
# The entry of any other packaged method has the method's name.
ENTRIES = {
    "multigrad": "zerograd",
    "n-aaer": "aaer",
    "no-at": None,
    "pgd-at": "pgd",
    "pgd-at-awp": "awp",
    "rs-aaer": "aaer",
    "trades-awp": "awp",
}


def cite(keys: Iterable[str]) -> str:
    """Return the LaTeX that follows a name to cite these keys, or nothing if there are none."""
    joined = ",".join(dict.fromkeys(keys))
    return rf"~\cite{{{joined}}}" if joined else ""


def row_keys(query_results: Sequence[QueryResult], name: str) -> list[str]:
    """Return the keys that follow a row's title, if the paper cites: its method's, then that of the QUB paper."""
    if not query_results[0].config.common.cite:
        return []
    keys = [key for result in query_results for key in _method_keys(result, name)]
    rows = [result.rows[name] for result in query_results if name in result.rows]
    if any(row.objective != PLAIN or _is_you_and_lees(row) for row in rows):
        keys.append(QUB)
    return list(dict.fromkeys(keys))


def citing_sentences(query_results: Sequence[QueryResult]) -> Iterator[str]:
    """Yield LaTeX sentences that cite each method and attack once, also those that only figures show."""
    methods: dict[str, list[str]] = {}
    for result in query_results:
        for name in result.present:
            keys = _method_keys(result, name)
            is_packaged = name in result.rows and not is_plugin(result.rows[name])
            if keys and is_packaged:
                methods.setdefault(result.rows[name].title.partition(" (")[0].partition(" + ")[0], keys)
            elif keys and keys not in methods.values():
                methods[result.titles[name]] = keys
    if methods:
        yield f"The published methods are {listed(latex_text(title) + cite(keys) for title, keys in methods.items())}."
    rows = [row for result in query_results for row in result.rows.values()]
    if any(row.objective != PLAIN for row in rows):
        yield f"QUB is the quadratic upper bound on the loss{cite([QUB])}."
    if any(map(_is_you_and_lees, rows)):
        yield rf"You \& Lee's version of a method is that of their code{cite([QUB])}."
    yield f"Our attacks include {listed(_attacks(query_results))}."


def _attacks(query_results: Sequence[QueryResult]) -> Iterator[str]:
    columns = {column for result in query_results for column in result.columns.values()}
    if "fgsm" in columns:
        yield "FGSM" + cite([f"{KEY_PREFIX}fgsm"])
    yield "PGD" + cite([f"{KEY_PREFIX}pgd"])  # every run is validated with it
    if ensembles := columns.intersection(ENSEMBLES):
        yield ("APGD" if ensembles == {"apgd"} else "AutoAttack") + cite([f"{KEY_PREFIX}autoattack"])


def _method_keys(result: QueryResult, name: str) -> list[str]:
    """Return the author's own keys for a row, or else that of a packaged method."""
    if (own := result.config.cite_keys(name)) is not None:
        return list(own)
    row = result.rows.get(name)
    entry = ENTRIES.get(row.method, row.method) if row and not is_plugin(row) else None
    return [KEY_PREFIX + entry] if entry else []


def _is_you_and_lees(row: Row) -> bool:
    return row.variant == "table1" and not is_plugin(row)
