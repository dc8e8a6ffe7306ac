"""Enabling CUDA graphs, after verifying on this device that they give the same result as eager training."""

from typing import Any

import torch

from bench.core.device import deterministic_kernels
from bench.training.graphs.host_checks import HostSyncDetector
from bench.training.graphs.replayer import CudaRecorder, Replayer
from bench.training.randomness import NoiseSource
from bench.training.trainer import Trainer
from bench.training.trainer_copy import TrainerCopy, is_repeat, outcome_after

# An eager batch, a capture of each parity, and a replay of each on other images.
STEPS = 5
# Graphs keep their own copy of a step's activations, beside that of the eager steps. This allows for fragmentation.
MEMORY_FACTOR = 1.5


def try_graphs(trainer: Trainer, *, allowed: bool) -> str | None:
    """Make the trainer replay graphs, or return why it stays eager. Its state does not change.

    The trainer must be on a GPU, and warmed up.
    `allowed` says whether its method is registered with `graphs=True`.
    """
    assert isinstance(trainer.noise, NoiseSource)
    if trainer.process_group:
        return "it is split among processes"
    if not allowed:
        return "its method is not registered with graphs=True"
    if trainer.batches.samples < 2 * len(trainer.example):
        return "an epoch has no second full batch"
    if trainer.train.cycles_momentum and trainer.train.schedule_every == "update":
        return "its momentum changes with every update, and a graph holds one value"

    replayer = Replayer(trainer, CudaRecorder(trainer.noise.generator))
    saved = TrainerCopy(trainer)
    trainer.fuse_optimizers(True)
    with deterministic_kernels():
        refusal = _host_synchronization(trainer, saved) or _verify(trainer, saved, replayer)
    if refusal:
        trainer.replayer = None
        trainer.fuse_optimizers(False)
    saved.restore()
    return refusal


def _host_synchronization(trainer: Trainer, saved: TrainerCopy) -> str | None:
    """Look for a host synchronisation in an odd and an even batch. This runs eagerly, as a capture would fail."""
    detector = HostSyncDetector(trainer.example.device)
    _to_epoch_start(trainer, saved)
    trainer.advance()
    for index in range(1, min(3, len(trainer.batches))):
        batch = trainer.batches.get(_epoch(trainer), index)
        with torch.compiler.set_stance("force_eager"), detector:
            trainer.update(batch, _epoch(trainer), index)
    return detector.found


def _verify(trainer: Trainer, saved: TrainerCopy, replayer: Replayer) -> str | None:
    device = trainer.example.device
    torch.cuda.reset_peak_memory_stats(device)
    eager = _outcome(trainer, saved)
    activations = torch.cuda.max_memory_allocated(device) - torch.cuda.memory_allocated(device)
    free, _ = torch.cuda.mem_get_info(device)
    if free < MEMORY_FACTOR * activations:
        return "the GPU has too little free memory for them"
    eager_again = _outcome(trainer, saved)
    trainer.replayer = replayer
    graphed = _outcome(trainer, saved)
    if replayer.refusal:
        return replayer.refusal
    if not is_repeat(graphed, eager, eager_again):
        return "trial steps with graphs gave another result than without"
    return None


def _epoch(trainer: Trainer) -> int:
    return min(trainer.position // len(trainer.batches), trainer.epochs - 1)


def _to_epoch_start(trainer: Trainer, saved: TrainerCopy) -> None:
    saved.restore()
    trainer.position = _epoch(trainer) * len(trainer.batches)


def _outcome(trainer: Trainer, saved: TrainerCopy) -> list[Any]:
    _to_epoch_start(trainer, saved)
    return outcome_after(trainer, min(STEPS, len(trainer.batches)))
