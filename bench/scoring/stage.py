"""The scoring stage of one run. Each shard is saved as it ends, and several workers can share a run's shards."""

import shutil
from collections.abc import Mapping, Sequence
from functools import cache

import torch

from bench.data.dataset import Dataset
from bench.models.weights import trained_model
from bench.schema.columns import column_title, rough_cost
from bench.schema.records import Measurement, Outcome, Progress
from bench.schema.settings import Checkpoint
from bench.scoring.measure import joined, measure_shard
from bench.scoring.target import Search, Target
from bench.store.claims import Claim
from bench.store.runs import RunFolder
from bench.system.workplace import Workplace


def score_run(
    run: RunFolder,
    dataset: Dataset,
    place: Workplace,
    claim: Claim,
    measurements: Sequence[Measurement],
    attack_files: Mapping[str, str],
    part: int = 0,
    parts: int = 1,
) -> None:
    """Take every `parts`-th missing shard, from the `part`-th on."""
    recipe = run.spec.recipe
    torch.set_num_threads(recipe.train.threads or place.threads)

    @cache
    def target(checkpoint: Checkpoint, search: Search) -> Target:
        example, _ = dataset.test[:2].floats(place.device)
        return Target(trained_model(run, checkpoint), example, search, place.check_stop)

    shards = [(m, index) for m in measurements for index in range(len(m.shards)) if index % parts == part]
    costs = [(1 + rough_cost(m.name)) * len(m.shards[index]) for m, index in shards]
    seconds_left = None
    for number, (measurement, index) in enumerate(shards):
        if run.score_file(measurement).exists():
            continue
        if not run.shard_file(measurement, index).exists():
            claim.check()
            detail = f"{column_title(measurement.name)} shard {index + 1}/{len(measurement.shards)}"
            fraction = sum(costs[:number]) / sum(costs)
            progress = Progress(stage="score", detail=detail, fraction=fraction, seconds_left=seconds_left)
            progress.write(run.progress_file, durable=False)

            images, model = dataset.split(measurement.split, recipe), target(measurement.checkpoint, measurement.search)
            outcome = measure_shard(model, images, measurement, index, place.device, attack_files)
            claim.check()
            outcome.write(run.shard_file(measurement, index))
            seconds_left = outcome.seconds / costs[number] * sum(costs[number + 1 :])
        _join_if_whole(run, measurement)


def _join_if_whole(run: RunFolder, measurement: Measurement) -> None:
    files = [run.shard_file(measurement, index) for index in range(len(measurement.shards))]
    if not all(file.exists() for file in files):
        return
    # Another worker may be joining them too, and may remove them meanwhile.
    outcomes = [outcome for file in files if (outcome := Outcome.read(file))]
    if len(outcomes) == len(files):
        joined(measurement, outcomes).write(run.score_file(measurement))
        shutil.rmtree(files[0].parent, ignore_errors=True)
