"""The scoring stage of one run."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache, partial

import torch

from bench.core.config import Checkpoint, Split
from bench.core.worker_context import WorkerContext
from bench.data.dataset import Dataset
from bench.evaluation.external.sanity_checks import with_warnings
from bench.evaluation.scorer import Scorer
from bench.evaluation.shards import merge_if_complete, resumable_measurement, score_shard
from bench.models.checkpoints.loader import LoadedModel
from bench.models.weights import trained_model
from bench.plugins.importer import UserFunction
from bench.records.columns import CLEAN, column_title, rough_cost
from bench.records.locks import Lock
from bench.records.progress import Progress
from bench.records.run_folder import RunFolder
from bench.records.scores import Measurement, Outcome


class MeasurementFailed(Exception):
    """Names the measurement during which its `__cause__` was raised."""

    def __init__(self, measurement: Measurement) -> None:
        super().__init__(f"{column_title(measurement.name)} could not be scored")
        self.measurement = measurement


@dataclass(kw_only=True)
class AnnotatingScorer(Scorer):
    """Saves a checkpoint's notes and warnings in the first clean shard, from where they reach every table."""

    notes: Sequence[str]
    warnings: Sequence[str]

    def shard(self, measurement: Measurement, index: int) -> Outcome:
        outcome = super().shard(measurement, index)
        if (measurement.name, index) != (CLEAN, 0):
            return outcome
        return outcome.model_copy(
            update={"notes": [*outcome.notes, *self.notes], "alarms": [*self.warnings, *outcome.alarms]}
        )


def score_run(
    run: RunFolder,
    dataset: Dataset,
    worker: WorkerContext,
    lock: Lock,
    measurements: Sequence[Measurement],
    attack_files: Mapping[str, UserFunction],
    part: int = 0,
    parts: int = 1,
    loaded: LoadedModel | None = None,
) -> None:
    """Score this worker's part of a run's shards. `loaded` is the model of an external row."""
    recipe = run.spec.recipe
    torch.set_num_threads(recipe.train.threads or worker.threads)
    clean_sizes = [m.size for m in run.unscored(list(measurements)) if m.name == CLEAN]
    if loaded and clean_sizes and part == 0:
        loaded = with_warnings(loaded, dataset, recipe.data.name, recipe.threat, max(clean_sizes))

    @cache
    def scorer_of(checkpoint: Checkpoint, split: Split) -> Scorer:
        arguments = dataset.split(split, recipe), run, worker, attack_files, lock.check
        if loaded:
            return AnnotatingScorer(loaded.model, *arguments, notes=loaded.notes, warnings=loaded.warnings)
        return Scorer(trained_model(run, checkpoint), *arguments)

    def report(progress: Progress) -> None:
        lock.check()
        progress.write(run.progress_file, durable=False)

    score_shards(run, scorer_of, measurements, report, part, parts)


def score_shards(
    run: RunFolder,
    scorer_of: Callable[[Checkpoint, Split], Scorer],
    measurements: Sequence[Measurement],
    report: Callable[[Progress], None],
    part: int = 0,
    parts: int = 1,
) -> None:
    """Score every `parts`-th missing shard, from the `part`-th on. `report` is called before each."""
    wanted = [resumable_measurement(run, measurement) for measurement in measurements]
    shards = [(m, index) for m in wanted for index in range(len(m.shards)) if index % parts == part]
    costs = [(1 + rough_cost(m.name)) * len(m.shards[index]) for m, index in shards]
    seconds_left = None
    for number, (measurement, index) in enumerate(shards):
        if run.score_file(measurement).exists():
            continue
        scorer = scorer_of(measurement.checkpoint, measurement.split)
        fraction = sum(costs[:number]) / sum(costs)
        scorer.announce = partial(_announce, report, measurement, fraction)
        is_saved = run.shard_file(measurement, index).exists()
        if not is_saved:
            detail = f"{column_title(measurement.name)} shard {index + 1}/{len(measurement.shards)}"
            report(Progress(stage="score", detail=detail, fraction=fraction, seconds_left=seconds_left))
            with _naming_on_error(measurement):
                outcome = score_shard(scorer, measurement, index)
            seconds_left = outcome.seconds / costs[number] * sum(costs[number + 1 :])
        # An audit follows the merge, so of the workers that find all shards saved, only one is to go on.
        if index == 0 or not is_saved:
            with _naming_on_error(measurement):
                merge_if_complete(scorer, measurement)


def _announce(report: Callable[[Progress], None], measurement: Measurement, fraction: float, step: str) -> None:
    report(Progress(stage="score", detail=f"{column_title(measurement.name)}: {step}", fraction=fraction))


@contextmanager
def _naming_on_error(measurement: Measurement) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise MeasurementFailed(measurement) from error
