"""Following submitted runs until none is queued or running."""

import time
from collections.abc import Sequence
from pathlib import Path

from bench.common.console import say
from bench.jobs.monitor import Monitor
from bench.jobs.tasks import Task
from bench.slurm.cancel import job_name
from bench.store.state import record_lost_jobs, run_state
from bench.system import queue

# Polling slows down as time passes, to spare the controller.
FIRST_POLL_SECONDS, LAST_POLL_SECONDS, SLOWDOWN = 1, 30, 1.02
TABLES_JOB_SECONDS = 30


def follow(table: Path, tasks: Sequence[Task]) -> int:
    """Returns the number of runs that did not finish."""
    say("Following the jobs. Ctrl-C stops following, and leaves them running.")
    active, failures, pause = list(tasks), 0, float(FIRST_POLL_SECONDS)
    with Monitor(tasks) as monitor:
        while active:
            time.sleep(pause)
            pause = min(LAST_POLL_SECONDS, pause * SLOWDOWN)
            states = [(task, run_state(task.folder, task.measurements)) for task in active]
            for task, state in states:
                if not state.is_active:
                    failures += state.name != "done"
                    monitor.finished(task, None if state.name == "done" else state.detail, state.log)
            active = [task for task, state in states if state.is_active]
            monitor.show([task for task, state in states if state.name == "running"])
    record_lost_jobs(table)
    deadline = time.monotonic() + TABLES_JOB_SECONDS
    while not failures and queue.named(job_name(table, "tables")) and time.monotonic() < deadline:
        time.sleep(FIRST_POLL_SECONDS)
    return failures
