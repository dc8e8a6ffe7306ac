"""Cancelling a folder's jobs, and no others."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path

from bench.core import slurm_queue
from bench.core.cli import print_stderr
from bench.core.errors import BadInput
from bench.core.formatting import pluralize
from bench.launch.slurm.ownership import KINDS, folder_in, folder_key, is_from_elsewhere, is_own, job_name, sweep_key
from bench.records.progress import Submitted
from bench.records.run_folder import RunFolder, find_runs
from bench.records.storage import Unreadable


def cancel_kind(experiment_dir: Path, kind: str) -> list[str]:
    """Cancel the folder's jobs of one kind, and return them."""
    jobs = slurm_queue.jobs_with_prefix(job_name(experiment_dir, kind))
    _scancel(slurm_queue.arrays_of(jobs))
    return jobs


def cancel_stuck(experiment_dirs: Iterable[Path]) -> None:
    """Cancel jobs that can never start, which would keep their runs from being submitted with a corrected profile."""
    known = slurm_queue.jobs(fresh=True) or {}
    keys = {key for folder in experiment_dirs for key in (folder_key(folder), sweep_key(folder))}
    stuck = [name for name, job in known.items() if job.is_stuck and folder_in(job.name) in keys]
    if stuck:
        slurm_queue.run_client("scancel", *stuck)
        print_stderr(f"Cancelled {pluralize(len(stuck), 'job')} that could never start.")


def cancel(folder: Path) -> None:
    """Cancel all jobs of a results folder or of one experiment, and forget that its runs were submitted."""
    if slurm_queue.jobs(fresh=True) is None:
        raise BadInput(
            "no SLURM controller answers here: cancel from the login node, or stop a local launch with Ctrl-C"
        )
    by_experiment: dict[Path, list[RunFolder]] = {}
    for run in find_runs(folder):
        by_experiment.setdefault(run.experiment_dir, []).append(run)
    if folder not in by_experiment and (of_sweeps := [job for kind in KINDS for job in cancel_kind(folder, kind)]):
        print_stderr(f"Cancelled {pluralize(len(of_sweeps), 'job')} of sweeps in {folder}.")
    for experiment_dir, runs in by_experiment.items():
        _cancel_experiment(experiment_dir, runs)


def _cancel_experiment(experiment_dir: Path, runs: Sequence[RunFolder]) -> None:
    warn_of_jobs_from_elsewhere(experiment_dir, runs)
    known = slurm_queue.jobs(fresh=True) or {}
    recorded = _recorded_jobs(runs, known)
    # The user's own arrays, as from slurm/table1.sbatch, are cancelled whole.
    # A sweep's array keeps the tasks of its other experiments.
    arrays = slurm_queue.arrays_of(job for job in recorded if not folder_in(known[job].name))
    of_the_user = [job for job in known if job.partition("_")[0] in arrays]
    of_sweeps = [job for job in recorded if folder_in(known[job].name) == sweep_key(experiment_dir)]
    cancelled = [job for kind in KINDS for job in cancel_kind(experiment_dir, kind)]
    _scancel([*arrays, *of_sweeps])
    for run in runs:
        run.submitted_file.unlink(missing_ok=True)
    total = len(cancelled + of_the_user + of_sweeps)
    print_stderr(f"Cancelled {pluralize(total, 'job')} of {experiment_dir}. The launch command resumes them.")


def warn_of_jobs_from_elsewhere(experiment_dir: Path, runs: Sequence[RunFolder]) -> None:
    """Warn if unfinished runs were handed to jobs before the folder was moved or copied."""
    records = []
    for run in runs:
        with suppress(Unreadable):
            submitted = run.submitted()
            if is_from_elsewhere(experiment_dir, submitted) and run.unscored(run.requested()):
                records.append(submitted)
    if not records:
        return
    print_stderr(
        f"warning: {experiment_dir} was moved or copied after jobs were made for {pluralize(len(records), 'run')}. "
        "Those jobs point at the old path, so they do not count here."
    )
    if left := slurm_queue.arrays_of(job for submitted in records for job in _still_queued(submitted)):
        print_stderr(
            f"They are left alone. If the old folder is gone, they will fail: end them with scancel {' '.join(left)}"
        )


def _still_queued(submitted: Submitted) -> list[str]:
    """Return the jobs in the queue that are named after the folder where a record was written."""
    known = slurm_queue.jobs() or {}
    folders = {folder_in(known[job].name) for job in submitted.train | submitted.score if job in known} - {None}
    if submitted.folder:
        folders &= {submitted.folder}
    return [name for name, job in known.items() if folder_in(job.name) in folders]


def _recorded_jobs(runs: Sequence[RunFolder], known: dict[str, slurm_queue.Job]) -> list[str]:
    """Return the jobs in the queue that the runs were handed to, with those that wait for others first."""
    own = []
    for run in runs:
        try:
            submitted = run.submitted()
        except Unreadable as error:
            print_stderr(f"warning: {error}: it is deleted, and the launch command makes it again")
            continue
        jobs = submitted.score | submitted.train
        own += [job for job in jobs if job in known and is_own(run.experiment_dir, submitted, job, known[job])]
    return list(dict.fromkeys(own))


def _scancel(jobs: Sequence[str]) -> None:
    if jobs and slurm_queue.run_client("scancel", *jobs) is None:
        raise BadInput("scancel failed: try again, or look at the jobs with squeue --me")
