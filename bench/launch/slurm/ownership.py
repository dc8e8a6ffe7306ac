"""Which SLURM jobs are a folder's own.

An id proves nothing: it is copied with the folder, and two clusters give out the same ones. A job is trusted only if
what SLURM says about it fits the folder. Jobs are named after their home: the table that they work in, or the results
folder if a sweep spreads them over several.
"""

import os
import re
from collections.abc import Collection, Iterable
from pathlib import Path

from bench.core import slurm_queue
from bench.core.hashing import digest
from bench.records.progress import JobIdentity, Submitted

# In the order to cancel them: a job that waits for another must go first.
KINDS = ("tables", "score", "train", "array")
FATBENCH_NAME = re.compile(rf"fatbench-(?:{'|'.join(KINDS)})-(?P<folder>[0-9a-f]{{8}})")


def folder_key(table: Path) -> str:
    """Return a hash of where the table's folder is, which a copy or a move changes."""
    return digest(str(table.resolve()), 8)


def home_of(tables: Collection[Path]) -> Path:
    """Return the folder that jobs in these tables are named after, and keep their logs in."""
    first, *others = tables
    return first.parent if others else first


def sweep_key(table: Path) -> str:
    """Return the key in the names of jobs that work in this table among others."""
    return folder_key(Path(os.path.abspath(table)).parent)  # noqa: PTH100 (a link to a table stays in its results)


def is_named_for(name: str, table: Path, submitted: Submitted) -> bool:
    """Return whether a job that a run of the table has recorded bears the name of the table or of its sweep."""
    if folder_in(name) == sweep_key(table):
        return submitted.folder == folder_key(table)
    return folder_in(name) == folder_key(table)


def job_name(table: Path, kind: str) -> str:
    """Return the name of the folder's jobs of one kind."""
    return f"fatbench-{kind}-{folder_key(table)}"


def folder_in(name: str) -> str | None:
    """Return the folder key in a job's name, or None if fatbench did not name the job."""
    found = FATBENCH_NAME.match(name)
    return found["folder"] if found else None


def origins(jobs: Iterable[str]) -> dict[str, JobIdentity]:
    """Return what to record of jobs that are known to be the folder's, so that those named by the user are found."""
    known = slurm_queue.jobs() or {}
    return {
        job: JobIdentity(name=digest(known[job].name), submitted=known[job].submitted)
        for job in jobs
        if job in known and folder_in(known[job].name) is None
    }


def is_from_elsewhere(table: Path, submitted: Submitted) -> bool:
    """Return whether the record's jobs were made for a folder that this one was moved or copied from."""
    return submitted.folder not in (None, folder_key(table))


def is_own(table: Path, submitted: Submitted, job: str, known: slurm_queue.Job) -> bool:
    """Return whether `known`, which the queue lists under the recorded id `job`, works in this folder."""
    if folder_in(known.name):
        return is_named_for(known.name, table, submitted)
    if not was_own(table, submitted, job, known.name):
        return False
    # A requeue gives a job a new time of submission.
    return known.restarts > 0 or known.submitted == submitted.origins[job].submitted


def was_own(table: Path, submitted: Submitted, job: str, name: str) -> bool:
    """Return whether `name`, which SLURM gives for the id `job`, is that of the recorded job."""
    if folder_in(name):
        return is_named_for(name, table, submitted)
    origin = submitted.origins.get(job)
    return submitted.folder == folder_key(table) and origin is not None and origin.name == digest(name)
