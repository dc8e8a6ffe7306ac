"""One worker at a time on a piece of work, using only exclusive file creation, which also holds on NFS.

Claims are numbered and never deleted. Whoever made the highest one owns the work.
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

from bench.common.hashing import digest
from bench.system import queue

HEARTBEAT_SECONDS = 20
STALE_SECONDS = 5 * 60
# An empty claim is still being written, unless it is older than this.
WRITING_SECONDS = 10
RETRY_SECONDS = 0.5
RELEASED = "released"


class ClaimLost(BaseException):
    """Another worker has taken over. It is no Exception, so that no plug-in swallows it."""


class Claim:
    """A context manager that keeps its file's heartbeat going."""

    def __init__(self, folder: Path, name: str, number: int) -> None:
        self._file = folder / f"{name}.{number}"
        self._successor = folder / f"{name}.{number + 1}"
        self._over = threading.Event()

    @classmethod
    def take(cls, folder: Path, name: str) -> "Claim | None":
        """None while another worker holds the work."""
        folder.mkdir(parents=True, exist_ok=True)
        number = _highest(folder).get(name, 0)
        if number and _is_held(folder / f"{name}.{number}"):
            return None
        claim = cls(folder, name, number + 1)
        try:
            with claim._file.open("x") as file:
                json.dump(_this_worker(), file)
        except FileExistsError:
            return None
        return claim

    @classmethod
    def wait_for(cls, folder: Path, name: str, between_tries: Callable[[], None] = lambda: None) -> "Claim":
        while not (claim := cls.take(folder, name)):
            between_tries()
            time.sleep(RETRY_SECONDS)
        return claim

    def check(self) -> None:
        """Call before every save."""
        if self._successor.exists() or not self._file.exists():
            raise ClaimLost

    def __enter__(self) -> "Claim":
        threading.Thread(target=self._beat, daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self._over.set()
        with suppress(OSError):
            self._file.write_text(RELEASED)

    def _beat(self) -> None:
        while not self._over.wait(HEARTBEAT_SECONDS):
            with suppress(OSError):
                os.utime(self._file)


def held_claims(folder: Path) -> list[str]:
    """The names of the work that a live worker holds."""
    return [name for name, number in _highest(folder).items() if _is_held(folder / f"{name}.{number}")]


def last_heartbeat(folder: Path) -> float:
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
    if owner["machine"] == _machine():
        return _is_running(owner["pid"], owner["started"])
    if owner["job"] == queue.own_job() and queue.own_restarts() > owner["restarts"]:
        return False
    return not (owner["job"] and queue.can_see(file) and queue.has_ended(owner["job"], owner["restarts"]))


def _is_running(pid: int, started: float) -> bool:
    try:
        process = psutil.Process(pid)
        return process.status() != psutil.STATUS_ZOMBIE and abs(_start_time(process) - started) < 2
    except psutil.NoSuchProcess:
        return False
    except psutil.AccessDenied:
        return True


def _start_time(process: psutil.Process) -> float:
    """Since boot, so that setting the clock changes nothing. It tells a process from a later one with its pid."""
    return process.create_time() - psutil.boot_time()


def _machine() -> str:
    """Equal for processes that see each other's pids. Containers on one host do not, and differ in their first."""
    return digest([socket.gethostname(), round(_start_time(psutil.Process(min(psutil.pids()))))])


def _this_worker() -> dict[str, Any]:
    return {
        "machine": _machine(),
        "pid": os.getpid(),
        "started": _start_time(psutil.Process()),
        "job": queue.own_job(),
        "restarts": queue.own_restarts(),
    }
