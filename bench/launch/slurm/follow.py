"""Following submitted runs until none is queued or running."""

import time
from collections.abc import Sequence
from pathlib import Path

from bench.core import slurm_queue
from bench.core.cli import say
from bench.launch.monitor import Monitor
from bench.launch.slurm.ownership import job_name
from bench.launch.status import record_lost_jobs, state_without_accounting, with_accounting
from bench.launch.tasks import Task

# Polling slows down as time passes, to spare the controller.
FIRST_POLL_SECONDS = 1
LAST_POLL_SECONDS = 30
SLOWDOWN = 1.02
TABLES_JOB_SECONDS = 30


def follow(home: Path, tasks: Sequence[Task]) -> int:
    """Show the tasks' progress until none is queued or running, and return how many did not finish."""
    say("Following the jobs. Ctrl-C stops following, and leaves them running.")
    active = list(tasks)
    failures = 0
    pause = float(FIRST_POLL_SECONDS)
    with Monitor(tasks) as monitor:
        while active:
            time.sleep(pause)
            pause = min(LAST_POLL_SECONDS, pause * SLOWDOWN)
            found = {task.folder: state_without_accounting(task.folder, task.measurements) for task in active}
            found = with_accounting(found)
            states = [(task, found[task.folder]) for task in active]
            for task, state in states:
                if state.name == "done" or (state.name == "paused" and task.stop_after):
                    monitor.finished(task, None, state.log)
                elif not state.is_active:
                    failures += 1
                    monitor.finished(task, state.detail, state.log)
            active = [task for task, state in states if state.is_active]
            monitor.show([task for task, state in states if state.name == "running"])
    record_lost_jobs(home)
    deadline = time.monotonic() + TABLES_JOB_SECONDS
    while not failures and slurm_queue.named(job_name(home, "tables")) and time.monotonic() < deadline:
        time.sleep(FIRST_POLL_SECONDS)
    return failures
