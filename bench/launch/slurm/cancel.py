"""Ending a folder's jobs, and no others."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path

from bench.core import slurm_queue
from bench.core.cli import say
from bench.core.errors import BadInput
from bench.core.formatting import count
from bench.launch.slurm.ownership import KINDS, folder_in, folder_key, is_from_elsewhere, is_own, job_name, sweep_key
from bench.records.progress import Submitted
from bench.records.run_folder import find_runs
from bench.records.storage import Unreadable


def cancel_kind(table: Path, kind: str) -> list[str]:
    """Cancel the folder's jobs of one kind, and return them."""
    jobs = slurm_queue.named(job_name(table, kind))
    _scancel(slurm_queue.arrays_of(jobs))
    return jobs


def cancel_stuck(tables: Iterable[Path]) -> None:
    """Cancel jobs that can never start, which would keep their runs from being submitted with a corrected profile."""
    known = slurm_queue.jobs(fresh=True) or {}
    keys = {key for table in tables for key in (folder_key(table), sweep_key(table))}
    stuck = [name for name, job in known.items() if job.is_stuck and folder_in(job.name) in keys]
    if stuck:
        slurm_queue.ask("scancel", *stuck)
        say(f"Cancelled {count(len(stuck), 'job')} that could never start.")


def cancel(folder: Path) -> None:
    """Cancel all jobs of a results folder or of one table, and forget that its runs were submitted."""
    if slurm_queue.jobs(fresh=True) is None:
        raise BadInput(
            "no SLURM controller answers here: cancel from the login node, or stop a local launch with Ctrl-C"
        )
    tables = list(dict.fromkeys(run.table for run in find_runs(folder)))
    if folder not in tables and (of_sweeps := [job for kind in KINDS for job in cancel_kind(folder, kind)]):
        say(f"Cancelled {count(len(of_sweeps), 'job')} of sweeps in {folder}.")
    for table in tables:
        _cancel_table(table)


def _cancel_table(table: Path) -> None:
    mention_jobs_from_elsewhere(table)
    known = slurm_queue.jobs(fresh=True) or {}
    recorded = _recorded_jobs(table, known)
    # The user's own arrays, as from slurm/table1.sbatch, go whole. A sweep's keeps the tasks of its other tables.
    arrays = slurm_queue.arrays_of(job for job in recorded if not folder_in(known[job].name))
    of_the_user = [job for job in known if job.partition("_")[0] in arrays]
    of_sweeps = [job for job in recorded if folder_in(known[job].name) == sweep_key(table)]
    cancelled = [job for kind in KINDS for job in cancel_kind(table, kind)]
    _scancel([*arrays, *of_sweeps])
    for run in find_runs(table):
        run.submitted_file.unlink(missing_ok=True)
    total = len(cancelled + of_the_user + of_sweeps)
    say(f"Cancelled {count(total, 'job')} of {table}. The launch command resumes them.")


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
    if left := slurm_queue.arrays_of(job for submitted in records for job in _still_queued(submitted)):
        say(f"They are left alone. If the old folder is gone, they will fail: end them with scancel {' '.join(left)}")


def _still_queued(submitted: Submitted) -> list[str]:
    """Return the jobs in the queue that are named after the folder where a record was written."""
    known = slurm_queue.jobs() or {}
    folders = {folder_in(known[job].name) for job in submitted.train | submitted.score if job in known} - {None}
    if submitted.folder:
        folders &= {submitted.folder}
    return [name for name, job in known.items() if folder_in(job.name) in folders]


def _recorded_jobs(table: Path, known: dict[str, slurm_queue.Job]) -> list[str]:
    """Return the jobs in the queue that the table's runs were handed to, with those that wait for others first."""
    own = []
    for run in find_runs(table):
        try:
            submitted = run.submitted()
        except Unreadable as error:
            say(f"warning: {error}: it is deleted, and the launch command makes it again")
            continue
        jobs = submitted.score | submitted.train
        own += [job for job in jobs if job in known and is_own(table, submitted, job, known[job])]
    return list(dict.fromkeys(own))


def _scancel(jobs: Sequence[str]) -> None:
    if jobs and slurm_queue.ask("scancel", *jobs) is None:
        raise BadInput("scancel failed: try again, or look at the jobs with squeue --me")
