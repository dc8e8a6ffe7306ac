"""Scoring a model in this process, with finished work kept in a cache so that the same command resumes."""

import hashlib
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory, TemporaryFile
from typing import Any

import torch
from torch import nn

from bench.core.cli import print_stderr
from bench.core.config import Threat
from bench.core.device import default_device, deterministic_kernels, device_name
from bench.core.formatting import format_duration
from bench.core.hashing import short_hash
from bench.core.precision import tf32
from bench.core.progress import show_progress
from bench.core.seeding import fork_all_rngs, seed_globals
from bench.core.worker_context import WorkerContext
from bench.data.dataset import Dataset
from bench.evaluation.external.sanity_checks import properties_of
from bench.evaluation.scorer import INSPECTED_IMAGES
from bench.evaluation.stage import AnnotatingScorer, MeasurementFailed, score_shards
from bench.evaluation.target import Target
from bench.models.checkpoints.loader import LoadedModel
from bench.plugins.importer import UserFunction
from bench.records.columns import DIAGNOSTICS, column_title, is_attack, title_for_scores
from bench.records.damage import move_damaged_files
from bench.records.progress import Progress
from bench.records.run_folder import RunFolder, leaderboard_name
from bench.records.scores import Measurement, Score
from bench.records.versions import versions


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
    notes: Sequence[str] = (),
    warnings: Sequence[str] = (),
) -> dict[str, Score]:
    """Return the model's scores on the test images, by name. The clean one has the `notes` and `warnings`.

    Finished work is kept in `folder`, which must belong to this model alone.
    """
    if folder is None:
        with TemporaryDirectory() as temporary:
            return score_model(model, dataset, measurements, attack_files, Path(temporary), notes, warnings)
    run = RunFolder(folder)
    worker = WorkerContext(default_device(), torch.get_num_threads())
    scorer = AnnotatingScorer(model, dataset.test, run, worker, attack_files, notes=notes, warnings=warnings)
    move_damaged_files(run)
    scores = {}
    for measurement in measurements:
        while not (score := run.score(measurement)):  # another process may be scoring the same model
            try:
                with show_progress(column_title(measurement.name)) as set_step:
                    score_shards(run, lambda *_: scorer, [measurement], lambda progress: set_step(_describe(progress)))
            except MeasurementFailed as error:
                raise error.__cause__ or error from None
        scores[measurement.name] = score
        print_stderr(f"{title_for_scores(measurement.name, [score], ())}: {shown_value(score)}")
    return scores


def _describe(progress: Progress) -> str:
    left = f", about {format_duration(progress.seconds_left)} left" if progress.seconds_left else ""
    return progress.detail + left


def score_value(score: Score) -> float | None:
    return score.mean_value if score.measurement.name in DIAGNOSTICS else score.accuracy


def shown_value(score: Score) -> str:
    value = score_value(score)
    return "-" if value is None else f"{value:.2f}"


def work_folder(loaded: LoadedModel, dataset: Dataset, root: Path | None) -> Path | None:
    """Return the model's own folder under `root` or the user's cache, or None if it cannot be written."""
    if root is None:
        cache = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
        root = Path(cache) / "fatbench"
    folder = root / _cache_key(loaded, dataset)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        TemporaryFile(dir=folder).close()
    except OSError as error:
        print_stderr(
            f"warning: {root} cannot be written ({error.strerror}), so this cannot be resumed. Choose another --work."
        )
        return None
    if any(folder.iterdir()):
        print_stderr(f"Finished work is taken from {folder}")
    return folder


def _cache_key(loaded: LoadedModel, dataset: Dataset) -> str:
    """Return a hash of all that scores depend on. Logits and gradients cover the code of installed libraries."""
    device = default_device()
    images, labels = dataset.test[:INSPECTED_IMAGES].floats(device)
    has_gradient = not properties_of(loaded, dataset).without_gradient
    with fork_all_rngs(uses_gpu=True), deterministic_kernels(), tf32(False):
        seed_globals(0)  # the model may be random
        target = Target(loaded.model, images, has_gradient=has_gradient).exact()
        outputs = torch.cat([target(images).flatten(), target.loss_gradient(images, labels).flatten()])
    content = hashlib.sha256(outputs.detach().cpu().double().numpy().tobytes()).hexdigest()
    software = versions("score", "torch", "pyautoattack", "foolbox")
    return short_hash([loaded.ref.identity, content, dataset.info.fingerprint, device_name(device), software], 16)
