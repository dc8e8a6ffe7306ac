"""The table and the JSON that `bench.evaluate` prints for one model."""

from collections.abc import Mapping
from typing import Any

from bench.core.formatting import format_eps
from bench.evaluation.external.scores import score_value, shown_value
from bench.records.columns import CLEAN, column_key, title_for_scores
from bench.records.score_warnings import score_warnings, worst_accuracy, worst_case
from bench.records.scores import AUDITED, Score
from bench.reporting.render.table import Cell, Table


def score_table(title: str, scores: Mapping[str, Score]) -> Table:
    """Return what is printed without `--json`."""
    summary = as_json(scores)
    caption = f"{scores[CLEAN].measurement.threat.shown}."
    if summary["search"] != "fp32":
        caption += f" Search: {summary['search']}, judged in fp32."
    if summary["pgd_step"]:
        caption += f" PGD steps by {format_eps(summary['pgd_step'])}."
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
    table.note(f"Warning: {warning.rstrip('.')}." for warning in summary["alarms"])
    return table


def as_json(scores: Mapping[str, Score]) -> dict[str, Any]:
    """Return what `--json` prints."""
    measurements = [score.measurement for score in scores.values()]
    reduced = {search for score in scores.values() for search in score.searches} - {"fp32"}
    summary = {column_key(name): score_value(score) for name, score in scores.items()}
    if audited := scores.get(AUDITED):
        summary[f"{column_key(AUDITED)}_bound"] = audited.audit_bound
        if audited.is_full_aa:
            summary.setdefault("aa", audited.accuracy)
    return summary | {
        "worst": worst_accuracy(scores.values()),
        "norm": scores[CLEAN].measurement.norm,
        "eps": scores[CLEAN].measurement.eps,
        "pgd_step": next((m.pgd_step * m.eps for m in measurements if m.pgd_step), None),
        "images": {column_key(name): score.measurement.size for name, score in scores.items()},
        "passes": {column_key(name): score.passes for name, score in scores.items()},
        "search": min(reduced, default="fp32"),
        "alarms": score_warnings(scores),
        "notes": _notes(scores),
    }


def _notes(scores: Mapping[str, Score]) -> list[str]:
    notes = [note for score in scores.values() for note in score.notes]
    for score in scores.values():
        if score.audit and score.audit.escalated:
            notes.append(f"The audit went on to full AutoAttack, since {score.audit.escalated}.")
        elif score.audit:
            notes.append(
                f"AutoAttack broke none of {score.audit.sampled:,} images sampled from the "
                f"{score.audit.survivors:,} that are robust to {score.audit.first_attack_in_words}. "
                f"With 95% confidence, AA is at most {score.audit_bound:.2f} points lower."
            )
    return list(dict.fromkeys(notes))
