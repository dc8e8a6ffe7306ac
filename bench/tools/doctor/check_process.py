"""Running checks in another process, so that a crash or a hang is only a finding."""

import multiprocessing
import os
import signal
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, Literal, Self, TypeVar

import torch

from bench.core.device import KEEP_FREED_MEMORY
from bench.core.errors import summary
from bench.core.formatting import show_duration
from bench.core.worker_context import WorkerContext
from bench.planning.planner import Plan, make_plan
from bench.tools.doctor.context import CheckContext

T = TypeVar("T")

PATIENCE_SECONDS = 900
GRACE_SECONDS = 5


class CheckFailed(Exception):
    """A check raised, crashed or hung. The message says how."""


@dataclass(frozen=True)
class PlanArgs:
    """All that another process needs in order to make the same plan."""

    protocol: str
    grid: str
    assignments: tuple[str, ...]
    plugins: tuple[Path, ...]
    data: Path
    results: Path
    device: Literal["cpu", "cuda"]

    def plan(self) -> Plan:
        options: dict[str, Any] = {"plugins": self.plugins, "data": self.data, "results": self.results}
        return make_plan(self.protocol, self.grid, assignments=self.assignments, **options)

    def with_settings(self, settings: Sequence[str]) -> "PlanArgs":
        """Return the same, with more `--set` assignments."""
        return replace(self, assignments=(*self.assignments, *settings))


class CheckProcess:
    """One process at a time. After a mishap the next check gets a new one, since a CUDA error spoils it for good."""

    def __init__(self, referral: PlanArgs) -> None:
        self._referral = referral
        self._process: multiprocessing.process.BaseProcess | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._close()

    def run(self, check: Callable[..., T], *arguments: object) -> T:
        """Return `check(patient, *arguments)`, or raise Mishap."""
        process = self._process or self._open()
        try:
            self._pipe.send((check, arguments))
            if self._pipe.poll(PATIENCE_SECONDS):
                answer = self._pipe.recv()
            else:
                answer = CheckFailed(f"it gave no answer in {show_duration(PATIENCE_SECONDS)}")
        except (EOFError, ConnectionError):
            process.join()
            answer = CheckFailed(f"its process died with exit status {process.exitcode}")
        if isinstance(answer, CheckFailed):
            self._close()
            raise answer
        return answer

    def _open(self) -> multiprocessing.process.BaseProcess:
        for name, value in KEEP_FREED_MEMORY.items():  # as for a launch's workers
            os.environ.setdefault(name, value)
        spawning = multiprocessing.get_context("spawn")
        self._pipe, theirs = spawning.Pipe()
        self._process = spawning.Process(target=_serve, args=(self._referral, torch.get_num_threads(), theirs))
        self._process.start()
        theirs.close()
        return self._process

    def _close(self) -> None:
        if self._process:
            self._pipe.close()
            self._process.join(GRACE_SECONDS)
            self._process.kill()
            self._process.join()
            self._process = None


def _serve(referral: PlanArgs, threads: int, pipe: Connection) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent ends this process
    os.dup2(2, 1)  # a plug-in's print() must not get into the report
    patient = None
    while True:
        try:
            check, arguments = pipe.recv()
        except (EOFError, ConnectionError):
            return
        try:
            patient = patient or _admit(referral, threads)
            pipe.send(check(patient, *arguments))
        except (Exception, SystemExit) as error:
            pipe.send(CheckFailed(summary(error)))


def _admit(referral: PlanArgs, threads: int) -> CheckContext:
    plan = referral.plan()
    settings = plan.protocol.settings
    torch.set_num_threads(settings.train.threads or threads)
    place = WorkerContext(torch.device(referral.device), torch.get_num_threads(), execution=settings.execution)
    return CheckContext(plan, plan.source.load(), place)
