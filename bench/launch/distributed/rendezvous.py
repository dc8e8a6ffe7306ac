"""Starting the followers of a split run, which are its ranks above 0. Nothing here imports torch.

For each training, rank 0 creates a rendezvous folder with a config file. `supervise_rank` starts a follower, and kills
it when that file is removed. On one machine it runs in a thread of rank 0. In a SLURM job it runs in the job's other
tasks, which poll a shared folder for new rendezvous.
"""

import subprocess
import sys
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from pydantic import BaseModel

from bench.core.errors import describe_death
from bench.core.files import write_text
from bench.launch.tasks import Context, Task

POLL_SECONDS = 0.1
# A shared file system is asked less often.
JOB_POLL_SECONDS = 1.0


class FollowerConfig(BaseModel):
    task: Task
    context: Context
    device: str
    one_machine: bool
    cores: int  # for each process


@dataclass(frozen=True)
class Rendezvous:
    folder: Path

    @property
    def config_file(self) -> Path:
        return self.folder / "config.json"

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
        return not self.config_file.exists()

    def end(self) -> None:
        self.config_file.unlink(missing_ok=True)

    def failure(self) -> str | None:
        """Return why a follower has ended, if one has ended early."""
        files = sorted(self.folder.glob("cause-*"))
        return files[0].read_text("utf-8") if files else None

    def fail(self, rank: int, cause: str) -> None:
        """Leave the first cause that is given for this rank, unless the rendezvous is over."""
        if not (self.is_over or self.cause_file(rank).exists()):
            with suppress(OSError):
                write_text(self.cause_file(rank), f"process {rank + 1} of the run {cause}", durable=False)


@dataclass(frozen=True)
class JobRendezvous:
    """The folder in which the tasks of one SLURM job find the rendezvous of its runs."""

    folder: Path
    one_machine: bool

    def serve(self, rank: int, gpu: int) -> None:
        """Run the follower of `rank` for every rendezvous that requests one, until `close` is called."""
        served: set[Path] = set()
        while not self._closed_file.exists():
            for request in set(self.folder.glob(f"*/requested-{rank}")) - served:
                served.add(request)
                supervise_rank(Rendezvous(request.parent), rank, gpu)
            time.sleep(JOB_POLL_SECONDS)

    def request_follower(self, rendezvous: Rendezvous, rank: int) -> None:
        (rendezvous.folder / f"requested-{rank}").touch()

    def close(self) -> None:
        write_text(self._closed_file, "", durable=False)

    @property
    def _closed_file(self) -> Path:
        return self.folder / "closed"


def supervise_rank(rendezvous: Rendezvous, rank: int, gpu: int) -> None:
    """Run a follower until it ends or the rendezvous does. It dies with this process, since its stdin then closes."""
    arguments = map(str, (rendezvous.folder, rank, gpu))
    command = [sys.executable, "-P", "-m", "bench.launch.distributed.follower", *arguments]
    with subprocess.Popen(command, stdin=subprocess.PIPE) as follower:
        while follower.poll() is None and not rendezvous.is_over:
            time.sleep(POLL_SECONDS)
        follower.kill()
    if follower.returncode:
        rendezvous.fail(rank, describe_death(follower.returncode))
