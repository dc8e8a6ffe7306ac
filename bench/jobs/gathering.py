"""The leader's side of a meeting: getting the processes that a run is to be split among."""

import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

from bench.common.files import write_text
from bench.jobs.crew import POLL_SECONDS, Hall, Invitation, Meeting, usher
from bench.jobs.tasks import Context, Task
from bench.system.hardware import check_gpus
from bench.system.team import joined
from bench.system.workplace import Workplace

# A follower's death breaks the leader's exchange before its usher has said why.
CAUSE_SECONDS = 2.0


class FollowerFailed(RuntimeError):
    """A further process of the run has failed or died. What the leader last saved is whole."""


@contextmanager
def gathered(task: Task, context: Context, place: Workplace, hall: Hall | None) -> Iterator[Workplace]:
    """Yield the place, with a team if the run is split. Without a `hall`, its followers start on this machine."""
    size = task.folder.spec.recipe.train.processes
    if size == 1:
        yield place
        return
    one_machine = hall is None or hall.one_machine
    if hall is None:
        check_gpus(size, place.device)
    invitation = Invitation(task=task, context=context, device=place.device.type, one_machine=one_machine)
    with _called(invitation, size, hall) as meeting:
        while not all(meeting.ready_file(rank).exists() for rank in range(1, size)):
            place.check_stop()
            _raise_any_failure(meeting)
            time.sleep(POLL_SECONDS)
        with joined(meeting.store_file, 0, size, place.device, one_machine=one_machine) as team:
            try:
                yield replace(place, team=team)
            except RuntimeError:  # as torch reports a broken exchange
                time.sleep(CAUSE_SECONDS)
                _raise_any_failure(meeting)
                raise
            finally:
                meeting.end()  # first, so that no follower reports the leader's leaving as a failure


@contextmanager
def _called(invitation: Invitation, size: int, hall: Hall | None) -> Iterator[Meeting]:
    """Yield a new meeting that has an usher for each rank."""
    with ExitStack() as ending:
        parent = hall.folder if hall else None
        folder = ending.enter_context(TemporaryDirectory(prefix="fatbench-", dir=parent, ignore_cleanup_errors=True))
        meeting = Meeting(Path(folder))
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


def _raise_any_failure(meeting: Meeting) -> None:
    if cause := meeting.failure():
        raise FollowerFailed(cause)
