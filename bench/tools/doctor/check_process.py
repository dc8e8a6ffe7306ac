"""Running checks in another process, so that a crash or a hang is reported as a finding."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any, Literal, Self, TypeVar, cast

import torch

from bench.core.device import KEEP_FREED_MEMORY
from bench.core.errors import error_summary
from bench.core.formatting import format_duration
from bench.core.worker_context import WorkerContext
from bench.launch.child_process import ChildProcess, ProcessDied
from bench.planning.planner import Plan, make_plan
from bench.tools.doctor.context import CheckContext

T = TypeVar("T")

TIMEOUT_SECONDS = 900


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

    def load(self, threads: int) -> CheckContext:
        """Make the plan and load its data. `threads` applies unless the protocol sets its own."""
        plan = self.plan()
        settings = plan.protocol.settings
        torch.set_num_threads(settings.train.threads or threads)
        worker = WorkerContext(torch.device(self.device), torch.get_num_threads(), execution=settings.execution)
        return CheckContext(plan, plan.source.load(), worker)


class CheckProcess:
    """Runs checks in a child process. After a failure the next check gets a new one, since CUDA errors are sticky."""

    def __init__(self, plan_args: PlanArgs) -> None:
        self.plan_args = plan_args
        self._process = ChildProcess(KEEP_FREED_MEMORY | dict(os.environ))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._process.close()

    def run(self, check: Callable[..., T], *arguments: object) -> T:
        """Return `check(context, *arguments)`, or raise CheckFailed."""
        threads = torch.get_num_threads()
        try:
            result = self._process.call(_run_check, self.plan_args, threads, check, arguments, timeout=TIMEOUT_SECONDS)
        except TimeoutError:
            raise CheckFailed(f"it gave no answer in {format_duration(TIMEOUT_SECONDS)}") from None
        except ProcessDied as death:
            raise CheckFailed(f"its process {death}") from None
        if isinstance(result, CheckFailed):
            self._process.close()
            raise result
        return cast(T, result)


_load_once = cache(PlanArgs.load)


def _run_check(
    plan_args: PlanArgs, threads: int, check: Callable[..., T], arguments: Sequence[object]
) -> T | CheckFailed:
    try:
        return check(_load_once(plan_args, threads), *arguments)
    except (Exception, SystemExit) as error:
        return CheckFailed(error_summary(error))
