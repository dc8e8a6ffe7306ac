"""Scoring a model in this process, and presenting the result."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import nn

from bench.common.console import say
from bench.common.notation import show_duration, show_eps
from bench.data.dataset import Images
from bench.render.table import Cell, Table
from bench.schema.alarms import alarms, worst_accuracy, worst_case
from bench.schema.columns import CLEAN, DIAGNOSTICS, column_key, column_title
from bench.schema.records import Measurement, Score
from bench.scoring.measure import joined, measure_shard
from bench.scoring.target import Target
from bench.store.runs import RunFolder, table_name
from bench.system.hardware import default_device

# Clean accuracy below this many times chance suggests that the images are not what the model expects.
NEAR_CHANCE = 2.5
SLOW_SECONDS = 5
NORMALISATION_HINT = (
    "hint: clean accuracy is near chance. If the model was trained on standardised images, give its --mean and "
    "--std; if it standardises them itself, leave those out. Also check --dataset."
)


def as_launched(run: RunFolder, eps: float) -> dict[str, Any]:
    """The run's own shard and PGD step, so that its scores match its leaderboard's."""
    requested = sorted(run.requested(), key=lambda m: (m.eps != eps, table_name(m, run.spec) != "leaderboard"))
    step = next((measurement.pgd_step * eps for measurement in requested if measurement.pgd_step), None)
    return {"shard": requested[0].shard, "pgd_step": step} if requested else {}


def score_model(
    model: nn.Module, images: Images, measurements: Sequence[Measurement], attack_files: Mapping[str, str], classes: int
) -> dict[str, Score]:
    device, scores = default_device(), {}
    example, _ = images[:2].floats(device)
    targets = {search: Target(model, example, search) for search in {m.search for m in measurements}}
    for measurement in measurements:
        shards, total = [], len(measurement.shards)
        for index in range(total):
            shards.append(measure_shard(targets[measurement.search], images, measurement, index, device, attack_files))
            if (seconds := shards[-1].seconds) > SLOW_SECONDS and index + 1 < total:
                left = show_duration(seconds * (total - index - 1))
                say(f"{column_title(measurement.name)}: shard {index + 1}/{total}, about {left} left")
        score = scores[measurement.name] = joined(measurement, shards)
        say(f"{column_title(measurement.name)}: {_shown(score)}")
        if measurement.name == CLEAN and score.accuracy < min(60, 100 * NEAR_CHANCE / classes):
            say(NORMALISATION_HINT)
    return scores


def as_json(scores: Mapping[str, Score]) -> dict[str, Any]:
    measurements = [score.measurement for score in scores.values()]
    return {column_key(name): _value(score) for name, score in scores.items()} | {
        "worst": worst_accuracy(scores.values()),
        "eps": scores[CLEAN].measurement.eps,
        "pgd_step": next((m.pgd_step * m.eps for m in measurements if m.pgd_step), None),
        "images": {column_key(name): score.measurement.size for name, score in scores.items()},
        "search": max((score.measurement.search for score in scores.values()), key="fp32".__ne__),
        "alarms": alarms(scores),
    }


def as_table(title: str, scores: Mapping[str, Score]) -> Table:
    summary = as_json(scores)
    search = "" if summary["search"] == "fp32" else f" Search: {summary['search']}, judged in fp32."
    search += f" PGD steps by {show_eps(summary['pgd_step'])}." if summary["pgd_step"] else ""
    table = Table(title, ["Score", "Percent", "Images"], [f"L-infinity eps {show_eps(summary['eps'])}.{search}"])
    for name, score in scores.items():
        table.rows.append([Cell(column_title(name)), Cell(_shown(score)), Cell(f"{score.measurement.size:,}")])
    if len(scores) > 2 and summary["worst"] is not None:
        images = len(worst_case(scores.values()))
        table.rows.append([Cell("Worst case"), Cell(f"{summary['worst']:.2f}"), Cell(f"{images:,}")])
    table.note(f"Alarm: {alarm.rstrip('.')}." for alarm in summary["alarms"])
    return table


def _value(score: Score) -> float | None:
    return score.mean_value if score.measurement.name in DIAGNOSTICS else score.accuracy


def _shown(score: Score) -> str:
    return "-" if (value := _value(score)) is None else f"{value:.2f}"
