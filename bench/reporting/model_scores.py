"""The table that `bench.evaluate` prints for one model."""

from collections.abc import Mapping

from bench.core.formatting import show_eps
from bench.evaluation.external.scores import as_json, shown_value
from bench.records.columns import CLEAN, title_for_scores
from bench.records.score_warnings import worst_case
from bench.records.scores import Score
from bench.reporting.render.table import Cell, Table


def score_table(title: str, scores: Mapping[str, Score]) -> Table:
    """Return what is printed without `--json`."""
    summary = as_json(scores)
    caption = f"{scores[CLEAN].measurement.threat.shown}."
    if summary["search"] != "fp32":
        caption += f" Search: {summary['search']}, judged in fp32."
    if summary["pgd_step"]:
        caption += f" PGD steps by {show_eps(summary['pgd_step'])}."
    table = Table(title, ["Score", "Percent", "Images", "Passes"], [caption])
    for name, score in scores.items():
        texts = (
            title_for_scores(name, [score], scores),
            shown_value(score),
            f"{score.measurement.size:,}",
            f"{score.passes:,}",
        )
        table.rows.append([Cell(text) for text in texts])
    if len(scores) > 2 and summary["worst"] is not None:
        images = len(worst_case(scores.values()))
        table.rows.append([Cell("Worst case"), Cell(f"{summary['worst']:.2f}"), Cell(f"{images:,}"), Cell("-")])
    table.note(summary["notes"])
    table.note(f"Alarm: {alarm.rstrip('.')}." for alarm in summary["alarms"])
    return table
