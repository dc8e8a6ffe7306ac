"""What a local worker process runs. It is apart from the launcher, so that a worker need not import the planner."""

import os

from bench.core.errors import error_summary
from bench.core.worker_context import Restart, Stopped, WorkerContext
from bench.launch.tasks import Context, Task


def run_logged(task: Task, context: Context, worker: WorkerContext) -> str | Stopped | Restart | None:
    """Do the task, with all output sent to the run's log."""
    from bench.launch.job import run_task  # which the launcher itself does not need

    try:
        log = task.folder.log_file.open("a")
    except OSError as error:
        return error_summary(error)
    with log:
        os.dup2(log.fileno(), 1)
        os.dup2(log.fileno(), 2)
    try:
        return run_task(task, context, worker, worker.check_stop)
    except (Stopped, Restart) as interruption:
        return interruption
