"""One run that is split among processes, against as many independent runs on the same cores or GPUs."""

import json
import os
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from time import perf_counter

import torch
import torch.multiprocessing

from bench.core.cli import say
from bench.core.device import KEEP_FREED_MEMORY, check_gpus, synchronize
from bench.core.distributed import DistributedContext, process_group
from bench.core.precision import resolve_precision
from bench.core.worker_context import WorkerContext
from bench.planning.planner import Plan
from bench.tools.speed.benchmark import Case
from bench.tools.speed.samples import data_or_noise, on_few_images
from bench.tools.speed.training import BATCHES
from bench.training.build import build_trainer, training_kernels
from bench.training.trainer import Trainer

# For each process in a turn, by the kind of device.
TURN_BATCHES = {"cpu": 2, "cuda": 50}


def process_rivals(make_plan: Callable[[], Plan], device: torch.device, rounds: int) -> list[Case]:
    """Return the two rivals for the plan's first row, with their seconds for each batch that is trained."""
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
        torch.multiprocessing.spawn(_take_part, arguments, nprocs=size)
        turns = json.loads((folder / "seconds.json").read_bytes())
    precision = resolve_precision(train.precision, device)
    names = f"{size} independent runs", f"one run in {size} processes"
    return [
        Case(spec.row.title, name, lambda: None, precision=precision, seconds=seconds, warmup_seconds=warmup)
        for name, (warmup, *seconds) in zip(names, turns, strict=True)
    ]


def _take_part(
    rank: int, make_plan: Callable[[], Plan], size: int, kind: str, threads: int, rounds: int, folder: Path
) -> None:
    torch.set_num_threads(threads)
    device = torch.device(kind, rank) if kind == "cuda" else torch.device(kind)
    plan = make_plan()
    spec = plan.specs[0]
    spec, dataset = on_few_images(spec, data_or_noise(plan), BATCHES * spec.recipe.train.batch_size)
    place = WorkerContext(device, threads, execution=plan.protocol.settings.execution)
    precision = resolve_precision(spec.recipe.train.precision, device)
    build = partial(build_trainer, spec, plan.network, partial(plan.method, spec), dataset)
    with (
        process_group(folder / "meeting", rank, size, device, one_machine=True) as team,
        training_kernels(place.execution),
    ):
        trainers = build(place, precision), build(replace(place, team=team), precision)
        turns: list[list[float]] = [[], []]
        for number in range(1 + rounds):
            if rank == 0:
                say(f"Round {number}/{rounds}" if number else "Warming up")
            for seconds, trainer in zip(turns, trainers, strict=True):
                seconds.append(_turn(trainer, team))
    if rank == 0:
        (folder / "seconds.json").write_text(json.dumps(turns))


def _turn(trainer: Trainer, team: DistributedContext) -> float:
    """Return the seconds for each batch, from when all processes begin until the last has ended."""
    device = trainer.example.device
    batches = TURN_BATCHES[device.type] * team.size
    team.barrier()
    start = perf_counter()
    for _ in range(batches if trainer.team else batches // team.size):
        if trainer.team:
            team.broadcast_object("advance")  # as the leader of a run does
        trainer.position %= trainer.length
        trainer.advance()
    synchronize(device)
    team.barrier()
    return (perf_counter() - start) / batches
