"""Scoring a model in this process."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from torch import nn

from bench.core.cli import say
from bench.core.config import Threat
from bench.core.device import default_device
from bench.core.formatting import show_duration
from bench.core.worker_context import WorkerContext
from bench.data.dataset import Dataset
from bench.evaluation.external.loaded_model import LoadedModel
from bench.evaluation.scorer import Scorer
from bench.evaluation.shards import join_if_whole, take_shard
from bench.plugins.importer import UserFunction
from bench.records.columns import CLEAN, DIAGNOSTICS, column_key, column_title, is_attack, title_for_scores
from bench.records.damage import set_aside_damage
from bench.records.run_folder import RunFolder, leaderboard_name
from bench.records.score_warnings import score_warnings, worst_accuracy
from bench.records.scores import AUDITED, Measurement, Score

SLOW_SECONDS = 5


def as_launched(run: RunFolder, threat: Threat) -> dict[str, Any]:
    """Return the run's own shard, PGD step and search, so that its scores match its leaderboard's."""

    def preference(measurement: Measurement) -> tuple[bool, bool]:
        """Return a sort key that puts this eps first, and within it the main leaderboard."""
        return measurement.threat != threat, leaderboard_name(measurement, run.spec) != "leaderboard"

    requested = sorted(run.requested(), key=preference)
    if not requested:
        return {}
    step = next((measurement.pgd_step * threat.eps for measurement in requested if measurement.pgd_step), None)
    search = next((measurement.search for measurement in requested if is_attack(measurement.name)), "fp32")
    return {"shard": requested[0].shard, "pgd_step": step, "search": search}


def score_model(
    model: nn.Module,
    dataset: Dataset,
    measurements: Sequence[Measurement],
    attack_files: Mapping[str, UserFunction],
    folder: Path | None = None,
) -> dict[str, Score]:
    """Return the model's scores on the test images, by name. `folder` holds the work that is done of this model."""
    if folder is None:
        with TemporaryDirectory() as temporary:
            return score_model(model, dataset, measurements, attack_files, Path(temporary))
    place = WorkerContext(default_device(), torch.get_num_threads())
    scorer = Scorer(model, dataset.test, RunFolder(folder), place, attack_files)
    set_aside_damage(scorer.folder)
    scores = {}
    for measurement in measurements:
        score = _scored(scorer, measurement)
        scores[measurement.name] = score
        say(f"{title_for_scores(measurement.name, [score], ())}: {shown_value(score)}")
    return scores


def with_findings(scores: Mapping[str, Score], subject: LoadedModel) -> dict[str, Score]:
    """Return the scores with the subject's notes and alarms in the clean one, from where they reach every table."""
    clean = scores[CLEAN]
    findings = {"notes": [*clean.notes, *subject.notes], "alarms": [*subject.alarms, *clean.alarms]}
    return {**scores, CLEAN: clean.model_copy(update=findings)}


def _scored(scorer: Scorer, measurement: Measurement) -> Score:
    """Return a measurement's score, after taking any of its shards that the scorer's folder lacks."""
    total = len(measurement.shards)
    while not (score := scorer.folder.score(measurement)):
        for index in range(total):
            if scorer.folder.shard_file(measurement, index).exists():
                continue
            seconds = take_shard(scorer, measurement, index).seconds
            if seconds > SLOW_SECONDS and index + 1 < total:
                left = show_duration(seconds * (total - index - 1))
                say(f"{column_title(measurement.name)}: shard {index + 1}/{total}, about {left} left")
        join_if_whole(scorer, measurement)
    return score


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
                f"FAB and Square broke none of {score.audit.sampled:,} images sampled from APGD's "
                f"{score.audit.survivors:,} survivors. With 95% confidence, AA is at most {score.audit_bound:.2f} "
                "points lower."
            )
    return list(dict.fromkeys(notes))


def score_value(score: Score) -> float | None:
    return score.mean_value if score.measurement.name in DIAGNOSTICS else score.accuracy


def shown_value(score: Score) -> str:
    value = score_value(score)
    return "-" if value is None else f"{value:.2f}"
