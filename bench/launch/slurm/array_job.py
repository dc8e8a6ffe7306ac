"""What runs inside a SLURM job: its tasks, and how it handles a time limit, a preemption or a cancellation.

As a script, it runs the group of a manifest that has this array task's index.
"""

import os
import signal
import sys
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from pydantic import BaseModel

from bench.core import slurm_queue
from bench.core.cli import print_stderr
from bench.core.errors import BadInput
from bench.core.files import write_text
from bench.launch.distributed.rendezvous import JobRendezvous
from bench.launch.slurm.ownership import record_of_user_job
from bench.launch.status import next_stage, record_lost_jobs
from bench.launch.tasks import Contexts, Task
from bench.records.locks import last_heartbeat
from bench.records.run_folder import find_runs

# One time slice without progress may be an early preemption. This many in a row are a time limit that is too short.
MAX_STALLED_SLICES = 2
INTERRUPTED = 99

_received: set[int] = set()


class Manifest(BaseModel):
    """What a job reads when it starts."""

    contexts: Contexts
    device: str
    figures: bool
    groups: list[list[Task]]  # by array index

    def write(self, path: Path) -> Path:
        write_text(path, self.model_dump_json())
        return path


class _Busy(BaseException):
    """A live worker elsewhere has the run, and waiting for it would waste this job's GPU."""


def listen_for_signals() -> None:
    """Call this before importing torch, which takes seconds. The handlers only take note; work stops between steps."""
    for number in (signal.SIGUSR2, signal.SIGTERM):
        signal.signal(number, lambda received, _: _received.add(received))


def run_group(manifest: str, index: int) -> None:
    """Run one array task, as submitit asks. Results go into the run folders, so it reports only an exit status."""
    listen_for_signals()
    rendezvous = _job_rendezvous(Path(manifest).parent)
    if rendezvous and (rank := int(os.environ["SLURM_PROCID"])):
        rendezvous.serve(rank, gpu=int(os.environ["SLURM_LOCALID"]))
        return
    status = work(Manifest.model_validate_json(Path(manifest).read_bytes()), index, rendezvous)
    if rendezvous:
        rendezvous.close()
    exit_if_group_is_open(status)
    if status:
        sys.stdout.flush()
        os._exit(status)


def exit_if_group_is_open(status: int) -> None:
    """End the process at once if a split run has left its process group open, since Python's own exit may hang."""
    from bench.core.distributed import has_open_group

    if has_open_group():
        sys.stdout.flush()
        os._exit(status)


def _job_rendezvous(folder: Path) -> JobRendezvous | None:
    """Return the rendezvous of this start of this job, if srun has started several tasks."""
    if int(os.environ.get("SLURM_STEP_NUM_TASKS", "1")) == 1:
        return None
    own = folder / f"hall-{os.environ['SLURM_JOB_ID']}-{slurm_queue.own_restarts()}"
    own.mkdir(exist_ok=True)
    return JobRendezvous(own, one_machine=os.environ["SLURM_STEP_NUM_NODES"] == "1")


def write_tables(job_dir: str, figures: bool) -> None:
    """Record the failures of jobs that were killed, and write the tables. A submission's last job does this."""
    from bench.reporting.leaderboard.write import write_experiment, write_index

    record_lost_jobs(Path(job_dir))
    experiment_dirs = dict.fromkeys(run.experiment_dir for run in find_runs(Path(job_dir)))
    for experiment_dir in experiment_dirs:
        write_experiment(experiment_dir, figures=figures)
    for results in {experiment_dir.parent for experiment_dir in experiment_dirs}:
        write_index(results)


def work(manifest: Manifest, index: int, rendezvous: JobRendezvous | None = None) -> int:
    """Do the manifest's group of tasks that has this index, and return the job's exit status."""
    from bench.core.device import job_threads, open_device
    from bench.core.worker_context import Restart, Stopped, WorkerContext
    from bench.launch.job import run_task

    tasks = manifest.groups[index]
    for experiment_dir in dict.fromkeys(task.folder.experiment_dir for task in tasks):
        if not experiment_dir.is_dir():
            print_stderr(f"error: {experiment_dir} has been moved or deleted since this job was made: launch again")
            return 1
    if not slurm_queue.own_restarts():
        _record_user_job(tasks)
    try:
        device = open_device(manifest.device)
    except BadInput as error:
        print_stderr(f"error: {error}")
        for task in tasks:
            task.folder.fail(next_stage(task.folder), str(error))
        return 1
    worker = WorkerContext(device, job_threads(), stop_requested=lambda: bool(_received), cores=job_threads())

    failed = 0  # runs that are not done
    for task in tasks:
        run = task.folder
        if not run.unscored(task.measurements) or (task.stop_after and "train" not in task.stages):
            continue
        if task.stop_after and run.paused_after() >= task.stop_after:  # in an earlier start of this job
            continue
        if (slurm_queue.own_restarts() and _failed_earlier(task)) or not ("train" in task.stages or run.is_trained()):
            failed += 1
            continue
        if failed and _needs_new_process(manifest.device):
            return _requeue()
        before = _progress(task)
        try:
            if (
                run_task(
                    task,
                    manifest.contexts[run.experiment_dir],
                    worker,
                    _lock_wait_check(task, worker.check_stop),
                    rendezvous,
                )
                is not None
            ):
                failed += 1
        except _Busy:
            print_stderr(f"{run.spec.label} is left to the worker that has it")
        except Restart:
            return _requeue()
        except Stopped:
            return _exit_after_save(task, _progress(task) != before, task is not tasks[-1])
        if "score" in task.stages:
            _refresh(run.experiment_dir, manifest.figures)
    return int(failed > 0)


def _record_user_job(tasks: list[Task]) -> None:
    """Record a job that the user submitted, which `status` knows only from here on. It retries earlier failures."""
    job = slurm_queue.own_job()
    for task in tasks:
        if job and len(task.stages) > 1:
            run = task.folder
            log = slurm_queue.log_of(job)
            run.failure_file.unlink(missing_ok=True)
            jobs = {job: os.path.relpath(log, run.experiment_dir) if log else ""}
            record_of_user_job(run.experiment_dir, jobs, task.measurements, run.submitted().emitted).write(
                run.submitted_file
            )


def _failed_earlier(task: Task) -> bool:
    """Return whether the run failed in an earlier time slice, even if it has been handed to another job since."""
    submitted = task.folder.submitted()
    jobs = submitted.train | submitted.score
    return task.folder.failure() is not None or bool(jobs and slurm_queue.own_job() not in jobs)


def _needs_new_process(device: str) -> bool:
    """Return whether a CUDA error or a failed split run has left this process unable to use its GPU."""
    from bench.core.device import open_device
    from bench.core.distributed import has_open_group

    if has_open_group():
        return True
    try:
        open_device(device)
    except BadInput:
        return True
    return False


def _lock_wait_check(task: Task, check_stop: Callable[[], None]) -> Callable[[], None]:
    """Return the callback for a wait on a lock. It raises _Busy if the owner's heartbeat shows that it is alive."""
    heartbeats = set()

    def between_tries() -> None:
        check_stop()
        heartbeats.add(last_heartbeat(task.folder.locks))
        # A single change may be the other worker releasing the lock.
        if len(heartbeats) > 2:
            raise _Busy

    return between_tries


def _progress(task: Task) -> tuple[object, ...]:
    """Return a value that changes whenever the run gets further."""
    run = task.folder
    progress = run.progress()
    trained = progress.fraction if progress and progress.stage == "train" else 0
    pieces = [*run.path.glob("shards/*/*.json"), *run.path.glob("stages/*.json")]
    return run.is_trained(), trained, len(run.score_files()), len(pieces)


def _exit_after_save(task: Task, progressed: bool, more_tasks: bool) -> int:
    """Return the exit status after a save. SIGUSR2 asks for a requeue. After SIGTERM, that is up to SLURM."""
    job = slurm_queue.own_job()
    run = task.folder
    if signal.SIGTERM in _received or job is None:
        return INTERRUPTED
    counter_file = run.locks / f"barren-{job}"
    earlier = int(counter_file.read_text() or 0) if counter_file.exists() else 0
    stalled = 0 if progressed else earlier + 1
    write_text(counter_file, str(stalled))
    if stalled >= MAX_STALLED_SLICES:
        run.fail(next_stage(run), f"no progress in {stalled} time slices in a row: raise the profile's time")
        if not more_tasks:
            return 1
    return _requeue()


def _requeue() -> int:
    if signal.SIGTERM in _received:  # a requeue would bring a cancelled job back
        return INTERRUPTED
    print_stderr(f"Requeueing job {slurm_queue.own_job()}")
    if slurm_queue.run_client("scontrol", "requeue", slurm_queue.own_job() or "") is None:
        print_stderr(
            "SLURM did not take the requeue. Unless it restarts this job by itself, the launch command resumes it."
        )
    return INTERRUPTED


def _refresh(experiment_dir: Path, figures: bool) -> None:
    from bench.reporting.leaderboard.write import refresh

    with suppress(BadInput, OSError):  # the job's other runs matter more
        refresh(experiment_dir, figures=figures)


if __name__ == "__main__":
    run_group(sys.argv[1], int(os.environ["SLURM_ARRAY_TASK_ID"]))
