"""What runs inside a SLURM job: its tasks, and its answer to a time limit, a preemption or a cancellation.

As a script, it runs the group of a manifest that has this array task's index.
"""

import os
import signal
import sys
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from bench.core import slurm_queue
from bench.core.cli import say
from bench.core.errors import BadInput
from bench.core.files import write_text
from bench.launch.distributed.rendezvous import JobRendezvous
from bench.launch.slurm.manifest import Manifest
from bench.launch.slurm.ownership import folder_key, origins
from bench.launch.status import next_stage, record_lost_jobs
from bench.launch.tasks import Task
from bench.records.locks import last_heartbeat
from bench.records.progress import Submitted
from bench.records.run_folder import find_runs

# One slice without progress may be an early preemption. This many in a row are a time limit that is too short.
MAX_BARREN_SLICES = 2
INTERRUPTED = 99

_received: set[int] = set()


class _Busy(BaseException):
    """A live worker elsewhere has the run, and waiting for it would waste this job's GPU."""


def listen_for_signals() -> None:
    """Call this before importing torch, which takes seconds. The handlers only take note; work stops between steps."""
    for number in (signal.SIGUSR2, signal.SIGTERM):
        signal.signal(number, lambda received, _: _received.add(received))


def run_group(manifest: str, index: int) -> None:
    """Run one array task, as submitit asks. Results are in the run folders, so only the exit status is left to say."""
    listen_for_signals()
    hall = _hall(Path(manifest).parent)
    if hall and (rank := int(os.environ["SLURM_PROCID"])):
        hall.serve(rank, gpu=int(os.environ["SLURM_LOCALID"]))
        return
    status = work(Manifest.model_validate_json(Path(manifest).read_bytes()), index, hall)
    if hall:
        hall.close()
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


def _hall(folder: Path) -> JobRendezvous | None:
    """Return where the tasks of this start of this job meet, if srun has started several."""
    if int(os.environ.get("SLURM_STEP_NUM_TASKS", "1")) == 1:
        return None
    own = folder / f"hall-{os.environ['SLURM_JOB_ID']}-{slurm_queue.own_restarts()}"
    own.mkdir(exist_ok=True)
    return JobRendezvous(own, one_machine=os.environ["SLURM_STEP_NUM_NODES"] == "1")


def write_tables(home: str, figures: bool) -> None:
    """Record the failures of jobs that were killed, and write the tables. A submission's last job does this."""
    from bench.reporting.leaderboard.write import refresh

    record_lost_jobs(Path(home))
    for table in dict.fromkeys(run.table for run in find_runs(Path(home))):
        refresh(table, figures=figures)


def work(manifest: Manifest, index: int, hall: JobRendezvous | None = None) -> int:
    """Do the manifest's group of tasks that has this index, and return the job's exit status."""
    from bench.core.device import job_threads, open_device
    from bench.core.worker_context import Restart, Stopped, WorkerContext
    from bench.launch.job import run_task

    tasks = manifest.groups[index]
    for table in dict.fromkeys(task.folder.table for task in tasks):
        if not table.is_dir():
            say(f"error: {table} has been moved or deleted since this job was made: launch again")
            return 1
    if not slurm_queue.own_restarts():
        _begin(tasks)
    try:
        device = open_device(manifest.device)
    except BadInput as error:
        say(f"error: {error}")
        for task in tasks:
            task.folder.fail(next_stage(task.folder), str(error))
        return 1
    place = WorkerContext(device, job_threads(), stop_requested=lambda: bool(_received), cores=job_threads())

    failed = 0  # runs that are not done
    for task in tasks:
        run = task.folder
        if not run.unscored(task.measurements) or (task.stop_after and "train" not in task.stages):
            continue
        if task.stop_after and run.paused_after() >= task.stop_after:  # in an earlier start of this job
            continue
        if (slurm_queue.own_restarts() and _is_given_up(task)) or not ("train" in task.stages or run.is_trained()):
            failed += 1
            continue
        if failed and _is_spoilt(manifest.device):
            return _requeue()
        before = _progress(task)
        try:
            if run_task(task, manifest.contexts[run.table], place, _patience(task, place.check_stop), hall) is not None:
                failed += 1
        except _Busy:
            say(f"{run.spec.label} is left to the worker that has it")
        except Restart:
            return _requeue()
        except Stopped:
            return _hand_back(task, _progress(task) != before, task is not tasks[-1])
        if "score" in task.stages:
            _refresh(run.table, manifest.figures)
    return int(failed > 0)


def _begin(tasks: list[Task]) -> None:
    """Record a job that the user submitted, which `status` knows only from here on. It retries earlier failures."""
    job = slurm_queue.own_job()
    for task in tasks:
        if job and len(task.stages) > 1:
            run = task.folder
            log = slurm_queue.log_of(job)
            run.failure_file.unlink(missing_ok=True)
            jobs = {job: os.path.relpath(log, run.table) if log else ""}
            announced = Submitted(
                train=jobs,
                score=jobs,
                measurements=task.measurements,
                emitted=run.submitted().emitted,
                folder=folder_key(run.table),
                origins=origins(jobs),
            )
            announced.write(run.submitted_file)


def _is_given_up(task: Task) -> bool:
    """Return whether the run failed in an earlier time slice, even if it has been handed to another job since."""
    submitted = task.folder.submitted()
    jobs = submitted.train | submitted.score
    return task.folder.failure() is not None or bool(jobs and slurm_queue.own_job() not in jobs)


def _is_spoilt(device: str) -> bool:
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


def _patience(task: Task, check_stop: Callable[[], None]) -> Callable[[], None]:
    """Return a check that waits for a claim to go stale, but not for a worker whose heart still beats."""
    heartbeats = set()

    def between_tries() -> None:
        check_stop()
        heartbeats.add(last_heartbeat(task.folder.claims))
        # A single change may be the other worker letting go.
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


def _hand_back(task: Task, progressed: bool, more_tasks: bool) -> int:
    """Return the exit status after a save. A warning asks for a requeue; after SIGTERM, SLURM has decided."""
    job = slurm_queue.own_job()
    run = task.folder
    if signal.SIGTERM in _received or job is None:
        return INTERRUPTED
    tally = run.claims / f"barren-{job}"
    if progressed:
        barren = 0
    else:
        earlier = int(tally.read_text() or 0) if tally.exists() else 0
        barren = earlier + 1
    write_text(tally, str(barren))
    if barren >= MAX_BARREN_SLICES:
        run.fail(next_stage(run), f"no progress in {barren} time slices in a row: raise the profile's time")
        if not more_tasks:
            return 1
    return _requeue()


def _requeue() -> int:
    if signal.SIGTERM in _received:  # a requeue would bring a cancelled job back
        return INTERRUPTED
    say(f"Requeueing job {slurm_queue.own_job()}")
    if slurm_queue.ask("scontrol", "requeue", slurm_queue.own_job() or "") is None:
        say("SLURM did not take the requeue. Unless it restarts this job by itself, the launch command resumes it.")
    return INTERRUPTED


def _refresh(table: Path, figures: bool) -> None:
    from bench.reporting.leaderboard.write import refresh

    with suppress(BadInput, OSError):  # the job's other runs matter more
        refresh(table, figures=figures)


if __name__ == "__main__":
    run_group(sys.argv[1], int(os.environ["SLURM_ARRAY_TASK_ID"]))
