"""The local launcher: one worker process a GPU, or the cores shared among workers."""

import json
import os
import subprocess
import sys
from collections.abc import Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

import psutil
import torch

from bench.core.cli import say
from bench.core.device import KEEP_FREED_MEMORY, check_gpus, usable_cores, usable_gpus
from bench.core.formatting import count
from bench.core.snapshot import snapshot
from bench.launch.monitor import Monitor
from bench.launch.status import next_stage
from bench.launch.tasks import Context, Contexts, Task, most_processes
from bench.launch.worker import RESTART, STOP, Order
from bench.planning.planner import Plan

WORKER_BYTES = 3 * 2**30
REFRESH_SECONDS = 0.5


@dataclass(frozen=True)
class Slot:
    """A worker's share of the machine."""

    threads: int
    sharing: int
    gpu: str | None = None  # as CUDA_VISIBLE_DEVICES names it, or them for a run that is split


def share_machine(plans: Sequence[Plan], tasks: int, workers: int | None, processes: int = 1) -> list[Slot]:
    """Return a slot for each worker to start, for this many `tasks` of up to this many `processes`.

    `workers` is the number asked for, if any.
    """
    cores = max(1, usable_cores() // processes)  # for one process of every worker
    asked = os.environ.get("OMP_NUM_THREADS", "")
    threads = plans[0].protocol.settings.train.threads or (int(asked) if asked.isdecimal() else 0)
    gpus = usable_gpus()
    if gpus:
        check_gpus(processes, torch.device("cuda"))
        names = os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(map(str, range(gpus)))).split(",")
        sets = [",".join(names[first : first + processes]) for first in range(0, gpus - processes + 1, processes)]
        used = [sets[index % len(sets)] for index in range(min(tasks, workers or len(sets)))]
        return [Slot(threads or max(1, cores // len(used)), used.count(gpu), gpu) for gpu in used]
    fit = min(cores // (threads or 1), psutil.virtual_memory().total // (processes * WORKER_BYTES))
    # From the whole grid rather than from what is left of it: the thread count changes a run's bits.
    runs = sum(len(plan.specs) for plan in plans)
    planned = min(runs, workers or max(1, fit))
    started = min(planned, tasks)
    return [Slot(threads or max(1, cores // planned), started)] * started


def run_locally(plans: Sequence[Plan], tasks: Sequence[Task], contexts: Contexts, workers: int | None) -> int:
    """Do the tasks, and return how many failed. Ctrl-C makes the workers save before it is passed on."""
    with TemporaryDirectory(prefix="fatbench-code-", ignore_cleanup_errors=True) as code:
        snapshot(Path(code))
        slots = share_machine(plans, len(tasks), workers, most_processes(tasks))
        cores = max(1, usable_cores() // len(slots))
        idle = [Worker(slot, cores, Path(code)) for slot in slots]
        return _work_through(plans, tasks, contexts, idle)


def _work_through(plans: Sequence[Plan], tasks: Sequence[Task], contexts: Contexts, idle: list["Worker"]) -> int:
    everyone = list(idle)
    slot = idle[0].slot
    say(f"{count(len(idle), 'worker')} on the {'GPU' if slot.gpu else 'CPU'}, {count(slot.threads, 'thread')} each.")
    seeds = plans[0].protocol.settings.seeds

    def priority(task: Task) -> tuple[int, int]:
        # A seed at a time, so that a whole table comes early, and long runs first, so that no worker ends up alone.
        spec = task.folder.spec
        return (0 if spec.external else seeds.index(spec.seed)), -spec.row.steps

    waiting = sorted(tasks, key=priority)
    waiting.reverse()  # tasks are taken from the end
    busy: dict[Future[str | None], tuple[Worker, Task]] = {}
    failures = 0
    with ThreadPoolExecutor(len(idle)) as pool:
        try:
            with Monitor(tasks) as monitor:
                while waiting or busy:
                    while waiting and idle:
                        worker = idle.pop()
                        task = waiting.pop()
                        context = contexts[task.folder.table]
                        worker.give(task, context)
                        busy[pool.submit(worker.outcome, task, context)] = worker, task
                    for future in wait(busy, REFRESH_SECONDS, FIRST_COMPLETED).done:
                        worker, task = busy.pop(future)
                        idle.append(worker)
                        if future.result() is not None:
                            failures += 1
                        monitor.finished(task, future.result(), task.folder.log_file)
                    monitor.show([task for _, task in busy.values()])
        except KeyboardInterrupt:
            say("Saving and stopping; the same command resumes. Press Ctrl-C again to stop at once.")
            for worker, _ in busy.values():
                worker.ask_to_stop()
            wait(busy)
            raise
        finally:
            for worker in everyone:
                worker.close()
    return failures


class Worker:
    """The parent's handle on one worker process, which starts with its first task and again after a failure."""

    def __init__(self, slot: Slot, cores: int, code: Path) -> None:
        self.slot = slot
        self._cores = cores
        self._code = code
        self._process: subprocess.Popen[str] | None = None
        self._stopping = False

    def give(self, task: Task, context: Context) -> None:
        slot = self.slot
        self._process = self._process or _start(slot, self._code)
        device = "cuda" if slot.gpu else "cpu"
        order = Order(
            task=task, context=context, device=device, threads=slot.threads, sharing=slot.sharing, cores=self._cores
        )
        self._send(order.model_dump_json() + "\n")

    def outcome(self, task: Task, context: Context) -> str | None:
        """Wait for the task to end, and return the cause if it failed."""
        process = self._process
        assert process and process.stdout
        reply = process.stdout.readline()
        if reply == RESTART and not self._stopping:
            process.wait()
            self._process = None
            self.give(task, context)
            return self.outcome(task, context)
        if reply not in ("", RESTART):
            cause = json.loads(reply)
        else:
            cause = f"its worker died with exit status {process.wait()}; -9 usually means too little memory"
            if not self._stopping:
                with suppress(OSError):
                    task.folder.fail(next_stage(task.folder), cause)
        if cause is not None:
            self.close()  # a CUDA error spoils its process for good
            self._stopping = False
        return cause

    def ask_to_stop(self) -> None:
        self._stopping = True
        self._send(STOP)

    def close(self) -> None:
        self._stopping = True
        process = self._process
        self._process = None
        if process:
            process.kill()
            process.wait()

    def _send(self, line: str) -> None:
        if (process := self._process) and process.stdin:
            with suppress(OSError):  # `outcome` reports a dead worker
                process.stdin.write(line)
                process.stdin.flush()


def _start(slot: Slot, code: Path) -> subprocess.Popen[str]:
    # The snapshot comes first. For the rest, it imports what this process does.
    search_path = [str(code), *(path or str(Path.cwd()) for path in sys.path)]
    own = {"OMP_NUM_THREADS": str(slot.threads), "PYTHONPATH": os.pathsep.join(search_path)}
    environment = KEEP_FREED_MEMORY | dict(os.environ) | own
    if slot.gpu:
        environment["CUDA_VISIBLE_DEVICES"] = slot.gpu
    command = [sys.executable, "-P", "-m", "bench.launch.worker"]
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, encoding="utf-8", env=environment)
