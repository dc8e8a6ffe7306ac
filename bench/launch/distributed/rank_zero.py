"""Rank 0's side of a split run: starting the other ranks, and joining them in a process group."""

import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

from torch.distributed import DistError

from bench.core.device import check_gpus
from bench.core.distributed import CLOSE_SECONDS, close_group, is_lost_connection, process_group
from bench.core.files import write_text
from bench.core.worker_context import Stopped, WorkerContext
from bench.launch.distributed.rendezvous import POLL_SECONDS, FollowerConfig, JobRendezvous, Rendezvous, supervise_rank
from bench.launch.tasks import Context, Task

# A follower's death breaks rank 0's collective before `supervise_rank` has recorded the cause.
CAUSE_SECONDS = 2.0


class FollowerFailed(RuntimeError):
    """Another rank of the run has failed or died. What rank 0 last saved is intact."""


@contextmanager
def with_all_ranks(
    task: Task, context: Context, worker: WorkerContext, job: JobRendezvous | None
) -> Iterator[WorkerContext]:
    """Yield the worker, with a process group if the run is split. Without a SLURM `job`, all ranks run here.

    After an error the followers are killed, and this process's group stays open: see `has_open_group`.
    """
    size = task.folder.spec.recipe.train.processes
    if size == 1:
        yield worker
        return
    one_machine = job is None or job.one_machine
    if job is None:
        check_gpus(size, worker.device)
    cores = worker.cores if job else max(1, worker.cores // size)  # each SLURM task has its own
    config = FollowerConfig(task=task, context=context, device=worker.device.type, one_machine=one_machine, cores=cores)
    with _start_followers(config, size, job) as rendezvous:
        while not all(rendezvous.ready_file(rank).exists() for rank in range(1, size)):
            worker.check_stop()
            _raise_any_failure(rendezvous)
            time.sleep(POLL_SECONDS)
        try:
            with process_group(rendezvous.store_file, 0, size, worker.device, one_machine=one_machine) as group:
                yield replace(worker, process_group=group, cores=cores)
        except Stopped:  # the followers have been told to stop, as at the end of a run
            close_group()
            _wait_for_followers(rendezvous, size)
            raise
        except RuntimeError as error:
            # Any other error, such as running out of memory, is this process's own.
            if is_lost_connection(error) or isinstance(error, DistError):
                time.sleep(CAUSE_SECONDS)
                _raise_any_failure(rendezvous)
            if is_lost_connection(error):  # whose message holds a host's address
                raise FollowerFailed("another process of the run died or stopped answering") from error
            raise
        _wait_for_followers(rendezvous, size)


@contextmanager
def _start_followers(config: FollowerConfig, size: int, job: JobRendezvous | None) -> Iterator[Rendezvous]:
    """Create a rendezvous folder, and start one process for each rank above 0."""
    with ExitStack() as cleanup:
        parent = job.folder if job else None
        folder = cleanup.enter_context(TemporaryDirectory(prefix="fatbench-", dir=parent, ignore_cleanup_errors=True))
        rendezvous = Rendezvous(Path(folder))
        write_text(rendezvous.config_file, config.model_dump_json(), durable=False)
        for rank in range(1, size):
            if job:
                job.request_follower(rendezvous, rank)
            else:
                thread = threading.Thread(target=supervise_rank, args=(rendezvous, rank, rank), daemon=True)
                thread.start()
                cleanup.callback(thread.join)
        cleanup.callback(rendezvous.end)
        yield rendezvous


def _wait_for_followers(rendezvous: Rendezvous, size: int) -> None:
    """Give the followers time to close their process groups, since the end of the rendezvous kills them."""
    deadline = time.monotonic() + CLOSE_SECONDS
    while time.monotonic() < deadline and not rendezvous.failure():
        if not any(rendezvous.ready_file(rank).exists() for rank in range(1, size)):
            return
        time.sleep(POLL_SECONDS)


def _raise_any_failure(rendezvous: Rendezvous) -> None:
    if cause := rendezvous.failure():
        raise FollowerFailed(cause)
