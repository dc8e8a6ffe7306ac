"""The job function, which the local, submitit and sbatch launchers all call."""

import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace

from bench.core.cli import print_stderr
from bench.core.distributed import has_open_group
from bench.core.errors import BadInput, error_summary
from bench.core.worker_context import Restart, WorkerContext
from bench.data.dataset import Dataset
from bench.data.sources import DataSource, load_matching, with_matching_extra
from bench.evaluation.stage import MeasurementFailed, score_run
from bench.launch.distributed.rank_zero import with_all_ranks
from bench.launch.distributed.rendezvous import JobRendezvous
from bench.launch.tasks import Context, Task
from bench.models.checkpoints.initial_weights import save_initial_weights
from bench.models.checkpoints.loader import load_as_launched
from bench.plugins.code_hash import code_hash
from bench.plugins.importer import load, register_source
from bench.plugins.registry import load_methods
from bench.records.locks import RETRY_SECONDS, Lock, LockLost, held_locks
from bench.records.specs import Stage
from bench.training.metrics import log_scores
from bench.training.stage import TrainingStage
from methods.core.registry import Entry


def run_task(
    task: Task,
    context: Context,
    worker: WorkerContext,
    while_waiting: Callable[[], None],
    rendezvous: JobRendezvous | None = None,
) -> str | None:
    """Do what is missing of a task, and return the cause if that fails. Raises Stopped, after saving, on request.

    A run that is split finds its other ranks through `rendezvous`, or else starts them on this machine.
    """
    run = task.folder
    worker = replace(worker, execution=context.execution)
    for stage in task.stages:
        name = stage if stage == "train" else f"score-{task.part + 1}of{task.parts}"
        try:
            while _is_missing(task, stage):
                while stage == "score" and _is_split_otherwise(task):
                    while_waiting()
                    time.sleep(RETRY_SECONDS)
                with suppress(LockLost), Lock.wait_for(run.locks, name, while_waiting) as lock:
                    _perform_stage(task, stage, context, worker, lock, rendezvous)
                    break
        except (Exception, SystemExit) as error:
            return _record_failure(task, stage, error)
    return None


def _record_failure(task: Task, stage: Stage, error: BaseException) -> str:
    """Log the error, write it into the run's folder, and return it as one line."""
    measurement = None
    if isinstance(error, MeasurementFailed) and error.__cause__:
        measurement = error.measurement
        error = error.__cause__
    with suppress(OSError):  # the disk may be full
        traceback.print_exception(error)
    with suppress(OSError):
        task.folder.fail(stage, error_summary(error), measurement)
    return error_summary(error)


def _is_split_otherwise(task: Task) -> bool:
    """Return whether workers that divide the shards in another way are scoring the run."""
    return any(name != "train" and not name.endswith(f"of{task.parts}") for name in held_locks(task.folder.locks))


def _is_missing(task: Task, stage: Stage) -> bool:
    if stage == "train":
        return not task.folder.is_trained()
    return not task.stop_after and bool(task.folder.unscored(task.measurements))


def _perform_stage(
    task: Task, stage: Stage, context: Context, worker: WorkerContext, lock: Lock, rendezvous: JobRendezvous | None
) -> None:
    run = task.folder
    if not _is_missing(task, stage):  # the worker that was waited for has done it
        return
    if has_open_group():  # of an earlier run or stage
        raise Restart
    print_stderr(f"{run.spec.label}: {'training' if stage == 'train' else 'scoring'} on {worker.device}")
    dataset = load_inputs(task, stage, context)
    if stage == "train":
        if context.weights_path:
            save_initial_weights(run, context.weights_path)
        entry, code = method_of(task, context)
        with with_all_ranks(task, context, worker, rendezvous) as rank_0:
            TrainingStage(run, entry, code, dataset, rank_0, lock, context.save_every).train(task.stop_after)
    else:
        loaded = load_as_launched(task.checkpoint, run) if task.checkpoint else None
        score_run(run, dataset, worker, lock, task.measurements, context.attack_files, task.part, task.parts, loaded)
        log_scores(run, task.measurements)


def load_inputs(task: Task, stage: Stage, context: Context) -> Dataset:
    """Load the code of a user's model, and return the data that a stage of the task needs."""
    run = task.folder
    data = run.spec.shared.data
    dataset = load_matching(DataSource(context.data_name, context.data_path, data.resize).read_as(data), run.spec.data)
    if context.model and not task.checkpoint:
        context.model.check_unchanged()
        register_source(run.model_file, context.model.code)
        load(context.model.code)  # before the run's seed is set, since an import may set its own
    if stage == "train" and context.extra_path and run.spec.extra:
        dataset = with_matching_extra(dataset, context.extra_path, run.spec.extra.fingerprint, data.drop_copies)
    return dataset


def method_of(task: Task, context: Context) -> tuple[Entry, str]:
    """Return the method and the hash that the launch gave it. An installed one is not copied, and may have changed."""
    entry = load_methods(context.plugins)[task.folder.spec.row.key]
    code = code_hash(entry.method)
    if task.code in (code, None):
        return entry, code
    raise BadInput(f"the code of {entry.name} has changed since this run was launched: launch it again")
