"""The job function, which the local, submitit and sbatch launchers all call."""

import traceback
from collections.abc import Callable
from contextlib import suppress

from bench.console import say
from bench.data.sources import Source, load_matching
from bench.errors import summary
from bench.launch.tasks import Context, Task
from bench.plan.plugins import load_methods
from bench.scoring.stage import score_run
from bench.store.claims import Claim, ClaimLost
from bench.store.records import Stage
from bench.training.stage import TrainingStage
from bench.workplace import Workplace


def perform(task: Task, context: Context, place: Workplace, while_waiting: Callable[[], None]) -> str | None:
    """Do what is missing of a task, and return the cause if that fails. Raises Stopped, after saving, on request."""
    run = task.folder
    for stage in task.stages:
        name = stage if stage == "train" or task.parts == 1 else f"score-{task.part + 1}of{task.parts}"
        try:
            while _is_missing(task, stage):
                with suppress(ClaimLost), Claim.wait_for(run.claims, name, while_waiting) as claim:
                    _perform_stage(task, stage, context, place, claim)
                    break
        except (Exception, SystemExit) as error:
            with suppress(OSError):  # the disk may be full
                traceback.print_exc()
            with suppress(OSError):
                run.fail(stage, summary(error))
            return summary(error)
    return None


def _is_missing(task: Task, stage: Stage) -> bool:
    return not task.folder.is_trained() if stage == "train" else bool(task.folder.unscored(task.measurements))


def _perform_stage(task: Task, stage: Stage, context: Context, place: Workplace, claim: Claim) -> None:
    run = task.folder
    if not _is_missing(task, stage):  # the worker that was waited for has done it
        return
    say(f"{run.spec.label}: {'training' if stage == 'train' else 'scoring'} on {place.device}")
    dataset = load_matching(Source(context.data_name, context.data_path), run.spec.data)
    if stage == "train":
        load_methods(context.plugins)
        TrainingStage(run, dataset, place, claim, context.save_every).complete()
    else:
        score_run(run, dataset, place, claim, task.measurements, context.attack_files, task.part, task.parts)
