"""Starting the further processes of a run that is split. Nothing here imports torch.

The leader makes a folder for each training, the meeting, and puts an invitation in it. For every other rank, an usher
starts a follower process, and ends it when the invitation is withdrawn. Ushers are threads of the leader on one
machine, and the further tasks of a SLURM job, which look for meetings in a folder that they share, the hall.
"""

import subprocess
import sys
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from pydantic import BaseModel

from bench.core.files import write_text
from bench.launch.tasks import Context, Task

POLL_SECONDS = 0.1
# A shared file system is asked less often.
HALL_POLL_SECONDS = 1.0


class Invitation(BaseModel):
    task: Task
    context: Context
    device: str
    one_machine: bool
    cores: int  # for each process


@dataclass(frozen=True)
class Rendezvous:
    folder: Path

    @property
    def invitation_file(self) -> Path:
        return self.folder / "invitation.json"

    @property
    def store_file(self) -> Path:
        """Where torch.distributed's processes find each other."""
        return self.folder / "store"

    def ready_file(self, rank: int) -> Path:
        """It is there from when a follower is ready to join the process group until it has closed it."""
        return self.folder / f"ready-{rank}"

    def cause_file(self, rank: int) -> Path:
        return self.folder / f"cause-{rank}"

    @property
    def is_over(self) -> bool:
        return not self.invitation_file.exists()

    def end(self) -> None:
        self.invitation_file.unlink(missing_ok=True)

    def failure(self) -> str | None:
        """Return why a follower has ended, if one has before its time."""
        files = sorted(self.folder.glob("cause-*"))
        return files[0].read_text("utf-8") if files else None

    def fail(self, rank: int, cause: str) -> None:
        """Leave the first cause that is given for this rank, unless the meeting is over."""
        if not (self.is_over or self.cause_file(rank).exists()):
            with suppress(OSError):
                write_text(self.cause_file(rank), f"process {rank + 1} of the run {cause}", durable=False)


@dataclass(frozen=True)
class JobRendezvous:
    """Where the tasks of one SLURM job meet."""

    folder: Path
    one_machine: bool

    def serve(self, rank: int, gpu: int) -> None:
        """Be the usher of `rank` at every meeting that needs one, until the hall is closed."""
        attended: set[Path] = set()
        while not self._closed_file.exists():
            for seat in set(self.folder.glob(f"*/seat-{rank}")) - attended:
                attended.add(seat)
                usher(Rendezvous(seat.parent), rank, gpu)
            time.sleep(HALL_POLL_SECONDS)

    def invite(self, meeting: Rendezvous, rank: int) -> None:
        (meeting.folder / f"seat-{rank}").touch()

    def close(self) -> None:
        write_text(self._closed_file, "", durable=False)

    @property
    def _closed_file(self) -> Path:
        return self.folder / "closed"


def usher(meeting: Rendezvous, rank: int, gpu: int) -> None:
    """Run a follower until it ends or the meeting does. It dies with this process, since its stdin then closes."""
    command = [
        sys.executable,
        "-P",
        "-m",
        "bench.launch.distributed.follower",
        str(meeting.folder),
        str(rank),
        str(gpu),
    ]
    with subprocess.Popen(command, stdin=subprocess.PIPE) as follower:
        while follower.poll() is None and not meeting.is_over:
            time.sleep(POLL_SECONDS)
        follower.kill()
    if follower.returncode:
        meeting.fail(rank, f"died with exit status {follower.returncode}; -9 usually means too little memory")
