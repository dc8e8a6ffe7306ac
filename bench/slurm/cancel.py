"""Ending a folder's jobs, and no others."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from bench.common.console import say
from bench.common.errors import BadInput
from bench.common.notation import count
from bench.schema.bookkeeping import Submitted
from bench.schema.storage import Unreadable
from bench.store.ownership import KINDS, folder_in, folder_key, is_from_elsewhere, is_own, job_name
from bench.store.runs import find_runs
from bench.system import queue


def cancel_kind(table: Path, kind: str) -> list[str]:
    """Cancel the folder's jobs of one kind, and return them."""
    jobs = queue.named(job_name(table, kind))
    _cancel_arrays(jobs)
    return jobs


def cancel_stuck(table: Path) -> None:
    """Cancel jobs that can never start, which would keep their runs from being submitted with a corrected profile."""
    known = queue.jobs(fresh=True) or {}
    stuck = [name for name, job in known.items() if job.is_stuck and folder_in(job.name) == folder_key(table)]
    if stuck:
        queue.ask("scancel", *stuck)
        say(f"Cancelled {count(len(stuck), 'job')} that could never start.")


def cancel(table: Path) -> None:
    """Cancel all of the folder's jobs, and forget that its runs were submitted."""
    if (known := queue.jobs(fresh=True)) is None:
        raise BadInput(
            "no SLURM controller answers here: cancel from the login node, or stop a local launch with Ctrl-C"
        )
    mention_jobs_from_elsewhere(table)
    own_arrays = _named_by_the_user(table, known)
    cancelled = [job for kind in KINDS for job in cancel_kind(table, kind)]
    _cancel_arrays(own_arrays)
    for run in find_runs(table):
        run.submitted_file.unlink(missing_ok=True)
    say(f"Cancelled {count(len(cancelled + own_arrays), 'job')} of {table}. The launch command resumes them.")


def mention_jobs_from_elsewhere(table: Path) -> None:
    """Warn if unfinished runs were handed to jobs before the folder was moved or copied."""
    records = []
    for run in find_runs(table):
        with suppress(Unreadable):
            submitted = run.submitted()
            if is_from_elsewhere(table, submitted) and run.unscored(run.requested()):
                records.append(submitted)
    if not records:
        return
    say(
        f"warning: {table} was moved or copied after jobs were made for {count(len(records), 'run')}. "
        "Those jobs point at the old path, so they do not count here."
    )
    if left := queue.arrays_of(job for submitted in records for job in _still_queued(submitted)):
        say(f"They are left alone. If the old folder is gone, they will fail: end them with scancel {' '.join(left)}")


def _still_queued(submitted: Submitted) -> list[str]:
    """Return the jobs in the queue that are named after the folder where a record was written."""
    known = queue.jobs() or {}
    folders = {folder_in(known[job].name) for job in submitted.train | submitted.score if job in known} - {None}
    if submitted.folder:
        folders &= {submitted.folder}
    return [name for name, job in known.items() if folder_in(job.name) in folders]


def _named_by_the_user(table: Path, known: dict[str, queue.Job]) -> list[str]:
    """Return the tasks of the user's own arrays, as from slurm/table1.sbatch, that work in this folder."""
    arrays: set[str] = set()
    for run in find_runs(table):
        try:
            submitted = run.submitted()
        except Unreadable as error:
            say(f"warning: {error}: it is deleted, and the launch command makes it again")
            continue
        jobs = submitted.train | submitted.score
        arrays.update(
            queue.arrays_of(job for job in jobs if job in known and is_own(table, submitted, job, known[job]))
        )
    return [name for name, job in known.items() if name.partition("_")[0] in arrays and not folder_in(job.name)]


def _cancel_arrays(jobs: Sequence[str]) -> None:
    if jobs and queue.ask("scancel", *queue.arrays_of(jobs)) is None:
        raise BadInput("scancel failed: try again, or look at the jobs with squeue --me")
