"""Detecting that other programs took CPU time from timed work. Their use of a GPU cannot be seen."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from time import perf_counter, process_time

import psutil
import torch

# With this variable set, no load is ever found. Some sandboxes report no idle time.
IGNORE_VARIABLE = "FATBENCH_IGNORE_LOAD"
# On average over the timed work. One busy core is enough to hold up all threads, which wait for each other.
TOLERATED_CORES = 0.15
# The system counts idle time in hundredths of a second, so less than this in all proves nothing.
TOLERATED_SECONDS = 0.5


class LoadMeter:
    """Adds up the CPU time that this process was denied: what its threads could use, less its own and the idle time.

    `processes` is how many of ours run at once. Where they outnumber the cores, each expects only its share.
    """

    def __init__(self, device: torch.device, processes: int = 1) -> None:
        threads = torch.get_num_threads() if device.type == "cpu" else 1
        self._cores = min(threads, len(_allowed_cpus()) / processes)
        self._seconds = 0.0
        self._denied = 0.0

    @contextmanager
    def measuring(self) -> Iterator[None]:
        available = _available_seconds()
        start = perf_counter()
        yield
        seconds = perf_counter() - start
        self._seconds += seconds
        # Idle cores at one time do not make up for busy ones at another.
        self._denied += max(0, self._cores * seconds - (_available_seconds() - available))

    @property
    def outside_load(self) -> bool:
        tolerated = max(TOLERATED_SECONDS, TOLERATED_CORES * self._seconds)
        return self._denied > tolerated and not os.environ.get(IGNORE_VARIABLE)


def _available_seconds() -> float:
    """Return this process's CPU time so far, plus the idle time of the CPUs that it may use."""
    allowed = _allowed_cpus()
    cpus = [times for index, times in enumerate(psutil.cpu_times(percpu=True)) if index in allowed]
    return process_time() + sum(times.idle + getattr(times, "iowait", 0) for times in cpus)


def _allowed_cpus() -> set[int]:
    return os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else set(range(os.cpu_count() or 1))
