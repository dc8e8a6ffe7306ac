"""Which SLURM jobs belong to an experiment's folder.

An id proves nothing: it is copied with the folder, and two clusters give out the same ones. A job is trusted only if
what SLURM says about it fits the folder. A job's name holds a hash of its `job_dir`. That is its experiment's folder,
or the results folder if a sweep spreads the job over several experiments.
"""

import os
import re
from collections.abc import Collection, Iterable
from pathlib import Path

from bench.core import slurm_queue
from bench.core.hashing import short_hash
from bench.records.progress import JobIdentity, Submitted
from bench.records.scores import Measurement

# In the order to cancel them: a job that waits for another must go first.
KINDS = ("tables", "score", "train", "array")
FATBENCH_NAME = re.compile(rf"fatbench-(?:{'|'.join(KINDS)})-(?P<folder>[0-9a-f]{{8}})")


def folder_key(experiment_dir: Path) -> str:
    """Return a hash of the folder's path, which a copy or a move changes."""
    return short_hash(str(experiment_dir.resolve()), 8)


def job_dir_of(experiment_dirs: Collection[Path]) -> Path:
    """Return the folder that jobs in these experiments are named after, and keep their logs in."""
    first, *others = experiment_dirs
    return first.parent if others else first


def sweep_key(experiment_dir: Path) -> str:
    """Return the key in the names of a sweep's jobs, which work in this experiment among others."""
    return folder_key(Path(os.path.abspath(experiment_dir)).parent)  # noqa: PTH100 (links must not be followed)


def is_named_for(name: str, experiment_dir: Path, submitted: Submitted) -> bool:
    """Return whether a job that a run has recorded is named after its experiment or that experiment's sweep."""
    if folder_in(name) == sweep_key(experiment_dir):
        return submitted.folder == folder_key(experiment_dir)
    return folder_in(name) == folder_key(experiment_dir)


def job_name(experiment_dir: Path, kind: str) -> str:
    """Return the name of the folder's jobs of one kind."""
    return f"fatbench-{kind}-{folder_key(experiment_dir)}"


def folder_in(name: str) -> str | None:
    """Return the folder key in a job's name, or None if fatbench did not name the job."""
    found = FATBENCH_NAME.match(name)
    return found["folder"] if found else None


def origins(jobs: Iterable[str]) -> dict[str, JobIdentity]:
    """Return what to record of jobs that are known to be the folder's, so that those named by the user are found."""
    known = slurm_queue.jobs() or {}
    return {
        job: JobIdentity(name=short_hash(known[job].name), submitted=known[job].submitted)
        for job in jobs
        if job in known and folder_in(known[job].name) is None
    }


def is_from_elsewhere(experiment_dir: Path, submitted: Submitted) -> bool:
    """Return whether the record's jobs were made for a folder that this one was moved or copied from."""
    return submitted.folder not in (None, folder_key(experiment_dir))


def is_own(experiment_dir: Path, submitted: Submitted, job: str, known: slurm_queue.Job) -> bool:
    """Return whether `known`, which the queue lists under the recorded id `job`, works in this folder."""
    if not was_own(experiment_dir, submitted, job, known.name):
        return False
    # A job that the user named must also have the recorded time of submission, unless a requeue has changed that.
    return bool(folder_in(known.name)) or known.restarts > 0 or known.submitted == submitted.origins[job].submitted


def was_own(experiment_dir: Path, submitted: Submitted, job: str, name: str) -> bool:
    """Return whether `name`, which SLURM gives for the id `job`, is that of the recorded job."""
    if folder_in(name):
        return is_named_for(name, experiment_dir, submitted)
    origin = submitted.origins.get(job)
    return submitted.folder == folder_key(experiment_dir) and origin is not None and origin.name == short_hash(name)


def record_of_user_job(
    experiment_dir: Path, jobs: dict[str, str], measurements: list[Measurement], emitted: tuple[str, int] | None = None
) -> Submitted:
    """Return a run's record of a job that the user submitted, which does both stages. `jobs` maps it to its log."""
    key = folder_key(experiment_dir)
    return Submitted(
        train=jobs, score=jobs, measurements=measurements, emitted=emitted, folder=key, origins=origins(jobs)
    )
