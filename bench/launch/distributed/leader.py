"""The leader's side of a meeting: getting the processes that a run is to be split among."""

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
from bench.launch.distributed.rendezvous import POLL_SECONDS, Invitation, JobRendezvous, Rendezvous, usher
from bench.launch.tasks import Context, Task

# A follower's death breaks the leader's exchange before its usher has said why.
CAUSE_SECONDS = 2.0


class FollowerFailed(RuntimeError):
    """A further process of the run has failed or died. What the leader last saved is whole."""


@contextmanager
def gathered(task: Task, context: Context, place: WorkerContext, hall: JobRendezvous | None) -> Iterator[WorkerContext]:
    """Yield the place, with a team if the run is split. Without a `hall`, its followers start on this machine.

    After an error the followers are killed, and this process's group stays open: see `has_open_group`.
    """
    size = task.folder.spec.recipe.train.processes
    if size == 1:
        yield place
        return
    one_machine = hall is None or hall.one_machine
    if hall is None:
        check_gpus(size, place.device)
    cores = place.cores if hall else max(1, place.cores // size)  # each SLURM task has its own
    invitation = Invitation(task=task, context=context, device=place.device.type, one_machine=one_machine, cores=cores)
    with _called(invitation, size, hall) as meeting:
        while not all(meeting.ready_file(rank).exists() for rank in range(1, size)):
            place.check_stop()
            _raise_any_failure(meeting)
            time.sleep(POLL_SECONDS)
        try:
            with process_group(meeting.store_file, 0, size, place.device, one_machine=one_machine) as team:
                yield replace(place, team=team, cores=cores)
        except Stopped:  # the followers have been dismissed, as at the end of a run
            close_group()
            _wait_for_followers(meeting, size)
            raise
        except RuntimeError as error:
            # Any other error, such as running out of memory, is this process's own.
            if is_lost_connection(error) or isinstance(error, DistError):
                time.sleep(CAUSE_SECONDS)
                _raise_any_failure(meeting)
            if is_lost_connection(error):  # whose message holds a host's address
                raise FollowerFailed("another process of the run died or stopped answering") from error
            raise
        _wait_for_followers(meeting, size)


@contextmanager
def _called(invitation: Invitation, size: int, hall: JobRendezvous | None) -> Iterator[Rendezvous]:
    """Yield a new meeting that has an usher for each rank."""
    with ExitStack() as ending:
        parent = hall.folder if hall else None
        folder = ending.enter_context(TemporaryDirectory(prefix="fatbench-", dir=parent, ignore_cleanup_errors=True))
        meeting = Rendezvous(Path(folder))
        write_text(meeting.invitation_file, invitation.model_dump_json(), durable=False)
        for rank in range(1, size):
            if hall:
                hall.invite(meeting, rank)
            else:
                thread = threading.Thread(target=usher, args=(meeting, rank, rank), daemon=True)
                thread.start()
                ending.callback(thread.join)
        ending.callback(meeting.end)
        yield meeting


def _wait_for_followers(meeting: Rendezvous, size: int) -> None:
    """Give the followers time to close their process groups, since the end of the meeting kills them."""
    deadline = time.monotonic() + CLOSE_SECONDS
    while time.monotonic() < deadline and not meeting.failure():
        if not any(meeting.ready_file(rank).exists() for rank in range(1, size)):
            return
        time.sleep(POLL_SECONDS)


def _raise_any_failure(meeting: Rendezvous) -> None:
    if cause := meeting.failure():
        raise FollowerFailed(cause)
