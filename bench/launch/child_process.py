"""A restartable Python process that runs function calls. Local workers and the doctor's checks run in one.

Calls and their results are pickled through the process's stdin and stdout. Nothing here imports torch, so the process
has set its signal handler before the first call does.
"""

import os
import pickle
import signal
import subprocess
import sys
import threading
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from queue import SimpleQueue
from time import monotonic
from typing import BinaryIO, TypeVar

from bench.core.cli import limit_garbage_collection
from bench.core.errors import describe_death

T = TypeVar("T")

STOP = b""  # sent in place of a pickled call
_stop = threading.Event()


class ProcessDied(Exception):
    """The process ended during a call."""


class ChildProcess:
    """The process starts with the first call, and again after it was closed or has died. It dies with its parent."""

    def __init__(self, environment: Mapping[str, str], import_first: Sequence[Path] = ()) -> None:
        """The process imports from the folders `import_first`, and then from where this one does."""
        search_path = [*map(str, import_first), *(path or str(Path.cwd()) for path in sys.path)]
        self.is_stopping = False
        self._environment = {**environment, "PYTHONPATH": os.pathsep.join(search_path)}
        self._process: subprocess.Popen[bytes] | None = None

    def call(self, function: Callable[..., T], *arguments: object, timeout: float | None = None) -> T:
        """Return `function(*arguments)`. Raises ProcessDied, or TimeoutError after `timeout` seconds."""
        command = [sys.executable, "-P", "-c", f"import {__name__} as child; child.serve()"]
        pipe = subprocess.PIPE
        process = self._process = self._process or subprocess.Popen(
            command, stdin=pipe, stdout=pipe, env=self._environment
        )
        assert process.stdout
        self._send(pickle.dumps((function, arguments)))
        if self.is_stopping:  # another thread may have asked before the process existed
            self._send(STOP)
        start = monotonic()
        watchdog = threading.Timer(timeout, process.kill)  # type: ignore[arg-type] # None waits until it is cancelled
        watchdog.start()
        try:
            return pickle.load(process.stdout)
        except EOFError:
            status = process.wait()
            self.close()
            if timeout is not None and monotonic() - start >= timeout:
                raise TimeoutError from None
            raise ProcessDied(describe_death(status)) from None
        finally:
            watchdog.cancel()

    def ask_to_stop(self) -> None:
        """Make `stop_requested` true in the process, for this call and all later ones."""
        self.is_stopping = True
        self._send(STOP)

    def close(self) -> None:
        if process := self._process:
            self._process = None
            process.kill()
            process.wait()

    def _send(self, message: bytes) -> None:
        if (process := self._process) and process.stdin:
            with suppress(OSError):  # `call` reports a dead process
                process.stdin.write(pickle.dumps(message))
                process.stdin.flush()


def stop_requested() -> bool:
    """Return whether the parent has asked this process to stop."""
    return _stop.is_set()


def serve() -> None:
    """The main function of the child process."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent decides what Ctrl-C means
    limit_garbage_collection()
    # Private copies of the pipes, so that a plug-in's print() or input() cannot disturb them.
    messages = os.fdopen(os.dup(0), "rb")
    results = os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    calls: SimpleQueue[bytes] = SimpleQueue()
    threading.Thread(target=_listen, args=(messages, calls), daemon=True).start()
    while True:
        function, arguments = pickle.loads(calls.get())
        result = function(*arguments)
        with suppress(OSError):  # the log may be on a full disk
            sys.stdout.flush()
        pickle.dump(result, results)
        results.flush()


def _listen(messages: BinaryIO, calls: "SimpleQueue[bytes]") -> None:
    try:
        while True:
            if (message := pickle.load(messages)) == STOP:
                _stop.set()
            else:
                calls.put(message)
    finally:  # the parent is gone
        os._exit(0)
