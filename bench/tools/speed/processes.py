"""One run that is split among processes, against as many independent runs on the same cores or GPUs."""

import json
import os
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
import torch.multiprocessing

from bench.core.cli import print_stderr
from bench.core.device import KEEP_FREED_MEMORY, check_gpus, synchronize
from bench.core.distributed import DistributedContext, process_group
from bench.core.precision import resolve_precision
from bench.core.worker_context import WorkerContext
from bench.planning.planner import Plan
from bench.tools.speed.benchmark import Case
from bench.tools.speed.samples import data_or_noise, on_few_images
from bench.tools.speed.timer import WarmTrainer, mean_seconds
from bench.tools.speed.training import BATCHES

# For each process in a turn, by the kind of device.
TURN_BATCHES = {"cpu": 2, "cuda": 50}


def process_cases(make_plan: Callable[[], Plan], device: torch.device, rounds: int) -> list[Case]:
    """Return the two cases for the plan's first row, with their seconds for each batch that is trained."""
    spec = make_plan().specs[0]
    train = spec.recipe.train
    size = max(2, train.processes)
    check_gpus(size, device)
    torch.set_num_threads(train.threads or 1)
    for name, value in KEEP_FREED_MEMORY.items():  # as for a launch's workers
        os.environ.setdefault(name, value)
    with TemporaryDirectory(prefix="fatbench-") as name:
        folder = Path(name)
        arguments = make_plan, size, device.type, torch.get_num_threads(), rounds, folder
        torch.multiprocessing.spawn(_time_rank, arguments, nprocs=size)
        turns = json.loads((folder / "seconds.json").read_bytes())
    precision = resolve_precision(train.precision, device)
    names = f"{size} independent runs", f"one run in {size} processes"
    return [
        Case(spec.row.title, name, lambda: None, precision=precision, seconds=seconds, warmup_seconds=warmup)
        for name, (warmup, *seconds) in zip(names, turns, strict=True)
    ]


def _time_rank(
    rank: int, make_plan: Callable[[], Plan], size: int, kind: str, threads: int, rounds: int, folder: Path
) -> None:
    torch.set_num_threads(threads)
    device = torch.device(kind, rank) if kind == "cuda" else torch.device(kind)
    plan = make_plan()
    spec = plan.specs[0]
    spec, dataset = on_few_images(spec, data_or_noise(plan), BATCHES * spec.recipe.train.batch_size)
    execution = plan.protocol.settings.execution.model_copy(update={"graphs": False})  # which a split run cannot use
    worker = WorkerContext(device, threads, execution=execution)
    with process_group(folder / "store", rank, size, device, one_machine=True) as group:
        trainers = [WarmTrainer(plan, spec, dataset, each) for each in (worker, replace(worker, process_group=group))]
        turns: list[list[float]] = [[], []]
        for number in range(1 + rounds):
            if rank == 0:
                print_stderr(f"Round {number}/{rounds}" if number else "Warming up")
            for seconds, trainer in zip(turns, trainers, strict=True):
                seconds.append(_batch_seconds(trainer, group))
    if rank == 0:
        (folder / "seconds.json").write_text(json.dumps(turns))


def _batch_seconds(warm: WarmTrainer, group: DistributedContext) -> float:
    """Return the seconds for each batch, from when all processes begin until the last has ended."""
    device = warm.trainer.example.device
    batches = TURN_BATCHES[device.type] * group.size

    def train() -> None:
        for _ in range(batches if warm.trainer.process_group else batches // group.size):
            if warm.trainer.process_group:
                group.broadcast_object("advance")  # as rank 0 of a run does
            warm.advance()
        synchronize(device)
        group.barrier()

    group.barrier()
    return mean_seconds(train, device) / batches
