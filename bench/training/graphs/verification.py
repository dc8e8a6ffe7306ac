"""Turning graphs on, but only for a trainer that has shown on this very device that they change nothing."""

from typing import Any

import torch

from bench.core.device import deterministic_kernels
from bench.training.comparison import is_repeat, outcome_after
from bench.training.graphs import recorder
from bench.training.graphs.host_checks import HostWatch
from bench.training.graphs.replayer import Replayer
from bench.training.randomness import NoiseSource
from bench.training.trainer import Trainer
from bench.training.trainer_copy import TrainerCopy

# An eager batch, a capture of each parity, and a replay of each on other images.
STEPS = 5


def try_graphs(trainer: Trainer, *, allowed: bool) -> str | None:
    """Make the trainer replay graphs, or return why it stays eager. Its state is left as it was either way.

    Args:
        trainer: It has been warmed up, so that no kernel is still to be chosen or compiled.
        allowed: Whether its method is registered with `graphs=True`.
    """
    assert isinstance(trainer.noise, NoiseSource)
    record = recorder.recorder_for(trainer.noise.generator)
    if record is None:
        return "this device has none"
    if trainer.team:
        return "it is split among processes"
    if not allowed:
        return "its method is not registered with graphs=True"
    if trainer.batches.samples < 2 * len(trainer.example):
        return "an epoch has no second full batch"
    if trainer.train.cycles_momentum and trainer.train.schedule_every == "update":
        return "its momentum changes with every update, and a graph holds one value"

    bookmark = TrainerCopy(trainer)
    trainer.fuse_optimizers(True)
    with deterministic_kernels():
        refusal = _host_use(trainer, bookmark) or _rehearse(trainer, bookmark, Replayer(trainer, record))
    if refusal:
        trainer.replayer = None
        trainer.fuse_optimizers(False)
    bookmark.restore()
    return refusal


def _host_use(trainer: Trainer, bookmark: TrainerCopy) -> str | None:
    """Watch an odd and an even batch, without a capture that they could spoil."""
    watch = HostWatch(trainer.example.device)
    _to_epoch_start(trainer, bookmark)
    trainer.advance()
    for index in range(1, min(3, len(trainer.batches))):
        batch = trainer.batches.get(_epoch(trainer), index)
        with torch.compiler.set_stance("force_eager"), watch:
            trainer.update(batch, _epoch(trainer), index)
    return watch.found


def _rehearse(trainer: Trainer, bookmark: TrainerCopy, replayer: Replayer) -> str | None:
    eager = _outcome(trainer, bookmark)
    eager_again = _outcome(trainer, bookmark)
    trainer.replayer = replayer
    graphed = _outcome(trainer, bookmark)
    if replayer.refusal:
        return replayer.refusal
    if not is_repeat(graphed, eager, eager_again):
        return "a rehearsal with graphs ended elsewhere than one without"
    return None


def _epoch(trainer: Trainer) -> int:
    return min(trainer.position // len(trainer.batches), trainer.epochs - 1)


def _to_epoch_start(trainer: Trainer, bookmark: TrainerCopy) -> None:
    bookmark.restore()
    trainer.position = _epoch(trainer) * len(trainer.batches)


def _outcome(trainer: Trainer, bookmark: TrainerCopy) -> list[Any]:
    _to_epoch_start(trainer, bookmark)
    return outcome_after(trainer, min(STEPS, len(trainer.batches)))
