"""The local launcher: one worker process for each GPU, or several that share the CPU's cores."""

import os
from collections import deque
from collections.abc import Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

import psutil
import torch

from bench.core.cli import print_stderr
from bench.core.device import KEEP_FREED_MEMORY, check_gpus, usable_cores, usable_gpus
from bench.core.formatting import pluralize
from bench.core.snapshot import snapshot
from bench.core.worker_context import Restart, WorkerContext
from bench.launch.child_process import ChildProcess, ProcessDied, stop_requested
from bench.launch.local_worker import run_logged
from bench.launch.monitor import Monitor
from bench.launch.status import next_stage
from bench.launch.tasks import Context, Contexts, Task, most_processes
from bench.planning.planner import Plan

WORKER_BYTES = 3 * 2**30
REFRESH_SECONDS = 0.5


@dataclass(frozen=True)
class Slot:
    """A worker's share of the machine."""

    threads: int
    sharing: int  # how many workers use its device
    gpu: str | None = None  # its value of CUDA_VISIBLE_DEVICES, which names several GPUs for a split run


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
        gpu_groups = [",".join(names[first : first + processes]) for first in range(0, gpus - processes + 1, processes)]
        used = [gpu_groups[index % len(gpu_groups)] for index in range(min(tasks, workers or len(gpu_groups)))]
        return [Slot(threads or max(1, cores // len(used)), used.count(gpu), gpu) for gpu in used]
    capacity = min(cores // (threads or 1), psutil.virtual_memory().total // (processes * WORKER_BYTES))
    # From the whole grid rather than from what is left of it: the thread count changes a run's bits.
    runs = sum(len(plan.specs) for plan in plans)
    planned = min(runs, workers or max(1, capacity))
    started = min(planned, tasks)
    return [Slot(threads or max(1, cores // planned), started)] * started


def run_locally(plans: Sequence[Plan], tasks: Sequence[Task], contexts: Contexts, workers: int | None) -> int:
    """Do the tasks, and return how many failed. Ctrl-C makes the workers save before it is passed on."""
    slots = share_machine(plans, len(tasks), workers, most_processes(tasks))
    cores = max(1, usable_cores() // len(slots))
    device = "GPU" if slots[0].gpu else "CPU"
    print_stderr(f"{pluralize(len(slots), 'worker')} on the {device}, {pluralize(slots[0].threads, 'thread')} each.")
    seeds = plans[0].protocol.settings.seeds

    def priority(task: Task) -> tuple[int, int]:
        # A seed at a time, so that a whole table comes early, and long runs first, so that workers finish together.
        spec = task.folder.spec
        return (0 if spec.external else seeds.index(spec.seed)), -spec.row.steps

    with TemporaryDirectory(prefix="fatbench-code-", ignore_cleanup_errors=True) as code:
        snapshot(Path(code))
        return _dispatch(sorted(tasks, key=priority), contexts, [Worker(slot, cores, Path(code)) for slot in slots])


class Worker:
    """The launcher's handle on one worker process, which runs the snapshot of the code in `code`."""

    def __init__(self, slot: Slot, cores: int, code: Path) -> None:
        environment = KEEP_FREED_MEMORY | dict(os.environ) | {"OMP_NUM_THREADS": str(slot.threads)}
        if slot.gpu:
            environment["CUDA_VISIBLE_DEVICES"] = slot.gpu
        self.process = ChildProcess(environment, import_first=[code])
        device = torch.device("cuda" if slot.gpu else "cpu")
        self._resources = WorkerContext(device, slot.threads, slot.sharing, stop_requested, cores=cores)

    def run(self, task: Task, context: Context) -> str | None:
        """Do the task, and return the cause if it failed or was stopped."""
        try:
            outcome = self.process.call(run_logged, task, context, self._resources)
        except ProcessDied as death:
            cause = f"its worker {death}"
            if not self.process.is_stopping:
                with suppress(OSError):
                    task.folder.fail(next_stage(task.folder), cause)
            return cause
        if outcome is not None:
            self.process.close()  # a process cannot use its GPU after a CUDA error
        if isinstance(outcome, Restart) and not self.process.is_stopping:
            return self.run(task, context)
        return "it was stopped" if isinstance(outcome, BaseException) else outcome


def _dispatch(tasks: Sequence[Task], contexts: Contexts, workers: Sequence[Worker]) -> int:
    """Give each task in order to the next idle worker, and return how many failed."""
    waiting = deque(tasks)
    idle = list(workers)
    busy: dict[Future[str | None], tuple[Worker, Task]] = {}
    failures = 0
    with ThreadPoolExecutor(len(workers)) as pool:
        try:
            with Monitor(tasks) as monitor:
                while waiting or busy:
                    while waiting and idle:
                        worker = idle.pop()
                        task = waiting.popleft()
                        busy[pool.submit(worker.run, task, contexts[task.folder.experiment_dir])] = worker, task
                    for future in wait(busy, REFRESH_SECONDS, FIRST_COMPLETED).done:
                        worker, task = busy.pop(future)
                        idle.append(worker)
                        if future.result() is not None:
                            failures += 1
                        monitor.finished(task, future.result(), task.folder.log_file)
                    monitor.show([task for _, task in busy.values()])
        except KeyboardInterrupt:
            print_stderr("Saving and stopping; the same command resumes. Press Ctrl-C again to stop at once.")
            for worker in workers:
                worker.process.ask_to_stop()
            wait(busy)
            raise
        finally:
            for worker in workers:
                worker.process.ask_to_stop()  # so that the kill is not recorded as a failure of the run
                worker.process.close()
    return failures
