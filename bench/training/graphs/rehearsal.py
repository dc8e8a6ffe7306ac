"""Turning graphs on, but only for a trainer that has shown on this very device that they change nothing."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from bench.system.hardware import fixed_kernels
from bench.training.bookmark import Bookmark
from bench.training.graphs import recorder
from bench.training.graphs.replayer import Replayer
from bench.training.graphs.structure import HostWatch
from bench.training.randomness import NoiseSource, generator_states
from bench.training.trainer import Trainer

# An eager batch, a capture of each parity, and a replay of each on other images.
STEPS = 5
# Where the device's kernels are not repeatable, graphs may be this many times as far from an eager run as another is.
NOISE_FACTOR = 2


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
    if not allowed:
        return "its method is not registered with graphs=True"
    if trainer.batches.samples < 2 * len(trainer.example):
        return "an epoch has no second full batch"

    bookmark = Bookmark(trainer)
    trainer.fuse_optimizers(True)
    with fixed_kernels():
        refusal = _host_use(trainer, bookmark) or _rehearse(trainer, bookmark, Replayer(trainer, record))
    if refusal:
        trainer.replayer = None
        trainer.fuse_optimizers(False)
    bookmark.go_back()
    return refusal


def _host_use(trainer: Trainer, bookmark: Bookmark) -> str | None:
    """Watch an odd and an even batch, without a capture that they could spoil."""
    watch = HostWatch(trainer.example.device)
    _to_epoch_start(trainer, bookmark)
    trainer.advance()
    for index in range(1, min(3, len(trainer.batches))):
        batch = trainer.batches.get(_epoch(trainer), index)
        with torch.compiler.set_stance("force_eager"), watch:
            trainer.update(batch, _epoch(trainer), index)
    return watch.found


def _rehearse(trainer: Trainer, bookmark: Bookmark, replayer: Replayer) -> str | None:
    eager = _outcome(trainer, bookmark)
    noise = _distance(eager, _outcome(trainer, bookmark))
    trainer.replayer = replayer
    distance = _distance(eager, _outcome(trainer, bookmark))
    if replayer.refusal:
        return replayer.refusal
    if not (math.isfinite(distance) and distance <= NOISE_FACTOR * noise):
        return "a rehearsal with graphs ended elsewhere than one without"
    return None


def _epoch(trainer: Trainer) -> int:
    return min(trainer.position // len(trainer.batches), trainer.epochs - 1)


def _to_epoch_start(trainer: Trainer, bookmark: Bookmark) -> None:
    bookmark.go_back()
    trainer.position = _epoch(trainer) * len(trainer.batches)


def _outcome(trainer: Trainer, bookmark: Bookmark) -> list[Any]:
    """Return all that a few steps leave behind: weights, state, cost, losses, logged values and generators."""
    assert isinstance(trainer.noise, NoiseSource)
    _to_epoch_start(trainer, bookmark)
    for _ in range(min(STEPS, len(trainer.batches))):
        trainer.advance()
    accounts = trainer.learner.accounts
    leaves = tree_leaves([trainer.state(), accounts.losses, accounts.logged, generator_states(trainer.noise)])
    return [leaf.to("cpu", copy=True) if isinstance(leaf, Tensor) else leaf for leaf in leaves]


def _distance(first: list[Any], second: list[Any]) -> float:
    """Return the Euclidean distance over all floating-point tensors, or infinity if anything else differs."""
    if len(first) != len(second):
        return math.inf
    squares = 0.0
    for one, other in zip(first, second, strict=True):
        if isinstance(one, Tensor) and one.is_floating_point():
            squares += float((one - other).square().sum())
        elif not (one.equal(other) if isinstance(one, Tensor) else one == other):
            return math.inf
    return math.sqrt(squares)
