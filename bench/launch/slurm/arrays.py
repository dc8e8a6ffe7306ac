"""Packing missing work into array jobs that fit a site's limits."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

from bench.core.errors import BadInput
from bench.launch.status import jobs_of, live_jobs
from bench.launch.tasks import Task, most_processes
from bench.records.specs import Stage


@dataclass(frozen=True)
class Array:
    stage: Stage
    groups: list[list[Task]]  # a task's runs, by array index
    # Its tasks wait for those with their own index in the training array, or all wait for jobs already queued.
    after: Literal["training"] | list[str] = field(default_factory=list)

    @property
    def processes(self) -> int:
        """The SLURM tasks of each of its jobs."""
        return most_processes(task for group in self.groups for task in group)


def plan_arrays(tasks: Sequence[Task], capacity: int, max_size: int, parts: int) -> list[Array]:
    """Return the arrays to submit, with the one that trains first.

    Args:
        tasks: The missing work, one for each run.
        capacity: How many array tasks may be queued.
        max_size: The most tasks that one array may have.
        parts: How many array tasks share a run's scoring. Without room for that, one does it all.
    """
    untrained, unscored, deferred = _classify(tasks)
    for shares in dict.fromkeys((parts, 1)):
        for runs in range(1, len(tasks) + 1):
            # Each array task takes up to this many runs.
            untrained_size = math.ceil(len(untrained) / runs)
            unscored_size = math.ceil(len(unscored) / runs)
            deferred_size = math.ceil(len(deferred) / runs)
            queued = untrained_size + shares * (untrained_size + unscored_size + deferred_size)
            if queued > max(capacity, 0) or max(untrained_size, unscored_size) > max_size:
                continue
            to_train = round_robin(untrained, untrained_size)
            arrays = [Array("train", _for_stage(to_train, "train"))]
            for part in range(shares):
                if not all(task.stop_after for task in untrained):
                    arrays.append(Array("score", _for_stage(to_train, "score", part, shares), "training"))
                arrays.append(Array("score", _for_stage(round_robin(unscored, unscored_size), "score", part, shares)))
                for group in round_robin(deferred, deferred_size):
                    awaited = list(dict.fromkeys(job for task in group for job in _queued_jobs(task)))
                    arrays.append(Array("score", _for_stage([group], "score", part, shares), awaited))
            return [array for array in arrays if array.groups]
    raise BadInput("your other jobs leave no room under the profile's max_queued: wait for them, or raise it")


def _classify(tasks: Sequence[Task]) -> tuple[list[Task], list[Task], list[Task]]:
    """Return the runs to train and score, to score now, and to score after queued jobs. The rest have their jobs."""
    untrained: list[Task] = []
    unscored: list[Task] = []
    deferred: list[Task] = []
    for task in tasks:
        submitted = jobs_of(task.folder)
        training = live_jobs(task.folder.experiment_dir, submitted, "train")
        scoring = live_jobs(task.folder.experiment_dir, submitted, "score")
        if "train" in task.stages and not training:
            untrained.append(task)
        elif task.stop_after:
            continue
        elif not (scoring and set(task.measurements) <= set(submitted.measurements)):
            if "train" in task.stages or scoring:
                deferred.append(task)
            else:
                unscored.append(task)
    return untrained, unscored, deferred


def _queued_jobs(task: Task) -> list[str]:
    return list(live_jobs(task.folder.experiment_dir, jobs_of(task.folder)))


def _for_stage(groups: list[list[Task]], stage: Stage, part: int = 0, parts: int = 1) -> list[list[Task]]:
    changes = {"stages": [stage], "part": part, "parts": parts}
    return [[task.model_copy(update=changes) for task in group] for group in groups]


def round_robin(tasks: Sequence[Task], groups: int) -> list[list[Task]]:
    """Split the tasks into at most this many groups. Their costs are alike, since neighbouring rows' are."""
    return [list(tasks[first::groups]) for first in range(min(groups, len(tasks)))]
