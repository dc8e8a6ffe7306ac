"""One worker at a time on a piece of work, using only exclusive file creation, which also holds on NFS.

Lock files are numbered and never deleted. Whoever made the highest one owns the work.
"""

import json
import os
import socket
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil

from bench.core import slurm_queue
from bench.core.hashing import short_hash

HEARTBEAT_SECONDS = 20
STALE_SECONDS = 5 * 60
# An empty lock is still being written, unless it is older than this.
WRITING_SECONDS = 10
RETRY_SECONDS = 0.5
RELEASED = "released"


class LockLost(BaseException):
    """Another worker has taken over. It is not an Exception, so that no plug-in swallows it."""


class Lock:
    """A context manager that keeps its file's heartbeat going."""

    def __init__(self, folder: Path, name: str, number: int) -> None:
        self._file = folder / f"{name}.{number}"
        self._next_file = folder / f"{name}.{number + 1}"
        self._released = threading.Event()

    @classmethod
    def take(cls, folder: Path, name: str) -> "Lock | None":
        """Return the lock, or None while another worker holds the work."""
        folder.mkdir(parents=True, exist_ok=True)
        number = _highest(folder).get(name, 0)
        if number and _is_held(folder / f"{name}.{number}"):
            return None
        lock = cls(folder, name, number + 1)
        try:
            with lock._file.open("x") as file:
                json.dump(_this_worker() | _file_identity(lock._file), file)
        except FileExistsError:
            return None
        return lock

    @classmethod
    def wait_for(cls, folder: Path, name: str, between_tries: Callable[[], None] = lambda: None) -> "Lock":
        """Return the lock once the work is free, calling `between_tries` after each try that fails."""
        while not (lock := cls.take(folder, name)):
            between_tries()
            time.sleep(RETRY_SECONDS)
        return lock

    def check(self) -> None:
        """Raise LockLost if the work is no longer this worker's. Call it before every save."""
        if self._next_file.exists() or not self._file.exists():
            raise LockLost

    def __enter__(self) -> "Lock":
        threading.Thread(target=self._heartbeat, daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self._released.set()
        with suppress(OSError):
            self._file.write_text(RELEASED)

    def _heartbeat(self) -> None:
        while not self._released.wait(HEARTBEAT_SECONDS):
            with suppress(OSError):
                os.utime(self._file)


def held_locks(folder: Path) -> list[str]:
    """Return the names of the work that a live worker holds."""
    return [name for name, number in _highest(folder).items() if _is_held(folder / f"{name}.{number}")]


def last_heartbeat(folder: Path) -> float:
    """Return when a lock in the folder was last touched, in seconds since 1970, or 0 if there is none."""
    return max((file.stat().st_mtime for file in folder.glob("[!.]*.*")), default=0)


def _highest(folder: Path) -> dict[str, int]:
    highest: dict[str, int] = {}
    for file in folder.glob("[!.]*.*"):
        if file.suffix[1:].isdecimal():
            highest[file.stem] = max(highest.get(file.stem, 0), int(file.suffix[1:]))
    return highest


def _is_held(file: Path) -> bool:
    content = file.read_text(errors="replace")
    age = time.time() - file.stat().st_mtime
    if content == RELEASED or age > STALE_SECONDS:
        return False
    try:
        owner = json.loads(content)
    except ValueError:
        return age < WRITING_SECONDS
    if _is_copy(file, owner):
        return False
    if owner["machine"] == _machine():
        return _is_running(owner["pid"], owner["started"])
    return not (owner["job"] and _job_has_ended(file, owner))


def _is_copy(file: Path, owner: dict[str, Any]) -> bool:
    """Return whether the lock was copied from another folder, which is where its owner works."""
    # Both must differ: machines may mount one folder at two paths, and some file systems renumber their files.
    return all(key in owner and owner[key] != value for key, value in _file_identity(file).items())


def _file_identity(file: Path) -> dict[str, Any]:
    return {"path": short_hash(str(file.resolve())), "inode": file.stat().st_ino}


def _job_has_ended(file: Path, owner: dict[str, Any]) -> bool:
    """Return whether the owner's job is provably over. Its id means nothing on another cluster."""
    # A lock may lack these two, since SLURM does not always give them.
    cluster = owner.get("cluster")
    name = owner.get("name")
    me = _this_job()
    is_my_job = owner["job"] == me["job"] and cluster in (None, me["cluster"]) and name in (None, me["name"])
    if is_my_job and me["restarts"] > owner["restarts"]:
        return True
    if not slurm_queue.can_see(file) or (cluster and cluster != _hashed(slurm_queue.cluster_name())):
        return False
    return slurm_queue.has_ended(owner["job"], owner["restarts"], name)


def _is_running(pid: int, started: float) -> bool:
    try:
        process = psutil.Process(pid)
        return process.status() != psutil.STATUS_ZOMBIE and abs(_start_time(process) - started) < 2
    except psutil.NoSuchProcess:
        return False
    except psutil.AccessDenied:
        return True


def _start_time(process: psutil.Process) -> float:
    """Return the seconds from boot to its start, which tell it from a later process with its pid."""
    return process.create_time() - psutil.boot_time()


def _machine() -> str:
    """Return a hash that is equal for processes that see each other's pids, as containers on one host do not."""
    return short_hash([socket.gethostname(), round(_start_time(psutil.Process(min(psutil.pids()))))])


def _this_worker() -> dict[str, Any]:
    return {"machine": _machine(), "pid": os.getpid(), "started": _start_time(psutil.Process()), **_this_job()}


def _this_job() -> dict[str, Any]:
    return {
        "job": slurm_queue.own_job(),
        "restarts": slurm_queue.own_restarts(),
        "cluster": _hashed(os.environ.get("SLURM_CLUSTER_NAME")),
        "name": _hashed(os.environ.get("SLURM_JOB_NAME")),
    }


def _hashed(name: str | None) -> str | None:
    """Return a name in a form that gives away no site or person."""
    return short_hash(name.strip()) if name else None
