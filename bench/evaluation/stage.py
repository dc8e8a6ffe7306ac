"""The scoring stage of one run."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache

import torch
from torch import nn

from bench.core.config import Checkpoint, Split
from bench.core.worker_context import WorkerContext
from bench.data.dataset import Dataset
from bench.evaluation.model_checks import ModelProperties
from bench.evaluation.scorer import Scorer
from bench.evaluation.shards import as_begun, join_if_whole, take_shard
from bench.models.weights import trained_model
from bench.plugins.importer import UserFunction
from bench.records.columns import CLEAN, column_title, rough_cost
from bench.records.locks import Lock
from bench.records.progress import Progress
from bench.records.run_folder import RunFolder
from bench.records.scores import Measurement, Outcome


class MeasurementFailed(Exception):
    """It says which measurement met the error that is its cause."""

    def __init__(self, measurement: Measurement) -> None:
        super().__init__(f"{column_title(measurement.name)} could not be scored")
        self.measurement = measurement


@dataclass(frozen=True)
class Guest:
    """A model that is scored in place of a run's own weights."""

    model: nn.Module
    findings: Callable[
        [ModelProperties, int], tuple[list[str], list[str]]
    ]  # notes and alarms, given how many images are scored


@dataclass(kw_only=True)
class _GuestScorer(Scorer):
    """It saves a guest's findings in the first clean shard, so that no clean score is ever without them."""

    guest: Guest

    def shard(self, measurement: Measurement, index: int) -> Outcome:
        outcome = super().shard(measurement, index)
        if (measurement.name, index) != (CLEAN, 0):
            return outcome
        notes, alarms = self.guest.findings(self.traits, measurement.size)
        return outcome.model_copy(update={"notes": [*outcome.notes, *notes], "alarms": [*alarms, *outcome.alarms]})


def score_run(
    run: RunFolder,
    dataset: Dataset,
    place: WorkerContext,
    claim: Lock,
    measurements: Sequence[Measurement],
    attack_files: Mapping[str, UserFunction],
    part: int = 0,
    parts: int = 1,
    guest: Guest | None = None,
) -> None:
    """Take every `parts`-th missing shard, from the `part`-th on."""
    recipe = run.spec.recipe
    torch.set_num_threads(recipe.train.threads or place.threads)

    @cache
    def scorer_of(checkpoint: Checkpoint, split: Split) -> Scorer:
        images = dataset.split(split, recipe)
        if guest:
            return _GuestScorer(guest.model, images, run, place, attack_files, claim.check, guest=guest)
        return Scorer(trained_model(run, checkpoint), images, run, place, attack_files, claim.check)

    wanted = [as_begun(run, measurement) for measurement in measurements]
    shards = [(m, index) for m in wanted for index in range(len(m.shards)) if index % parts == part]
    costs = [(1 + rough_cost(m.name)) * len(m.shards[index]) for m, index in shards]
    seconds_left = None
    for number, (measurement, index) in enumerate(shards):
        if run.score_file(measurement).exists():
            continue
        scorer = scorer_of(measurement.checkpoint, measurement.split)
        if not run.shard_file(measurement, index).exists():
            claim.check()
            detail = f"{column_title(measurement.name)} shard {index + 1}/{len(measurement.shards)}"
            fraction = sum(costs[:number]) / sum(costs)
            progress = Progress(stage="score", detail=detail, fraction=fraction, seconds_left=seconds_left)
            progress.write(run.progress_file, durable=False)
            with _blaming(measurement):
                outcome = take_shard(scorer, measurement, index)
            seconds_left = outcome.seconds / costs[number] * sum(costs[number + 1 :])
        with _blaming(measurement):
            join_if_whole(scorer, measurement)


@contextmanager
def _blaming(measurement: Measurement) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise MeasurementFailed(measurement) from error
