"""Where a worker trains and scores, and how it is told to stop."""

from collections.abc import Callable
from dataclasses import dataclass, field

import torch

from bench.core.config import Execution
from bench.core.device import usable_cores
from bench.core.distributed import DistributedContext


class Stopped(BaseException):
    """The worker was asked to stop. It is not an Exception, so that no plug-in or library swallows it."""


class Restart(BaseException):
    """The process may be in a broken state, so its task must continue in a new one."""


@dataclass
class WorkerContext:
    device: torch.device
    threads: int  # for a run that does not fix its own
    sharing: int = 1  # workers on this device
    stop_requested: Callable[[], bool] = lambda: False
    execution: Execution = field(default_factory=Execution)
    process_group: DistributedContext | None = None  # while it trains a run together with other processes
    cores: int = field(default_factory=usable_cores)  # its share, for itself and the processes that it starts

    def check_stop(self) -> None:
        if self.stop_requested():
            raise Stopped
