"""A protocol's jobs are named after its folder, so that they can be found and ended without touching any others."""

from pathlib import Path

from bench.common.console import say
from bench.common.errors import BadInput
from bench.common.hashing import digest
from bench.common.notation import count
from bench.store.runs import find_runs
from bench.system import queue

# In the order to cancel them: a job that waits for another must go first.
KINDS = ("tables", "score", "train", "array")


def job_name(table: Path, kind: str) -> str:
    return f"fatbench-{kind}-{digest(str(table.resolve()), 8)}"


def cancel_kind(table: Path, kind: str) -> list[str]:
    jobs = queue.named(job_name(table, kind))
    if jobs and queue.ask("scancel", *dict.fromkeys(job.partition("_")[0] for job in jobs)) is None:
        raise BadInput("scancel failed: try again, or look at the jobs with squeue --me")
    return jobs


def cancel_stuck(table: Path) -> None:
    """Jobs that can never start would keep their runs from being submitted with a corrected profile."""
    known = queue.jobs(fresh=True) or {}
    stuck = [
        job for kind in KINDS for job in queue.named(job_name(table, kind)) if job in known and known[job].is_stuck
    ]
    if stuck:
        queue.ask("scancel", *stuck)
        say(f"Cancelled {count(len(stuck), 'job')} that could never start.")


def cancel(table: Path) -> None:
    if (known := queue.jobs(fresh=True)) is None:
        raise BadInput(
            "no SLURM controller answers here: cancel from the login node, or stop a local launch with Ctrl-C"
        )
    cancelled = [job for kind in KINDS for job in cancel_kind(table, kind)]
    for run in find_runs(table):
        # The user's own array, as in slurm/table1.sbatch, has a name of the user's choice.
        if others := [job for job in run.submitted().train if job in known and job not in cancelled]:
            arrays = {job.partition("_")[0] for job in others}
            queue.ask("scancel", *arrays)
            cancelled += [job for job in known if job.partition("_")[0] in arrays]
        run.submitted_file.unlink(missing_ok=True)
    say(f"Cancelled {count(len(cancelled), 'job')} of {table}. The launch command resumes them.")
