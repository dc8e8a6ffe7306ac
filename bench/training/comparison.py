"""Telling whether two ways to train end in the same place."""

import math
from typing import Any

from torch import Tensor
from torch.utils._pytree import tree_leaves

from bench.training.randomness import NoiseSource, generator_states
from bench.training.trainer import Trainer

# Where the device's kernels are not repeatable, a repeat may be this many times as far off as a plain second run is.
NOISE_FACTOR = 2


def outcome_after(trainer: Trainer, batches: int) -> list[Any]:
    """Train, and return all that is left behind: weights, state, cost, losses, logged values and generators."""
    assert isinstance(trainer.noise, NoiseSource)
    for _ in range(batches):
        trainer.advance()
    counters = trainer.learner.counters
    leaves = tree_leaves([trainer.state(), counters.losses, counters.logged, generator_states(trainer.noise)])
    return [leaf.to("cpu", copy=True) if isinstance(leaf, Tensor) else leaf for leaf in leaves]


def is_repeat(outcome: list[Any], expected: list[Any], expected_again: list[Any]) -> bool:
    """Return whether `outcome` is as near to `expected` as a second run of the same steps, `expected_again`, is."""
    noise = distance(expected, expected_again)
    return math.isfinite(noise) and distance(expected, outcome) <= NOISE_FACTOR * noise


def distance(first: list[Any], second: list[Any]) -> float:
    """Return the Euclidean distance over all floating-point tensors, or infinity if anything else differs."""
    if len(first) != len(second):
        return math.inf
    squares = 0.0
    for one, other in zip(first, second, strict=True):
        if not isinstance(one, Tensor):
            if one != other:
                return math.inf
        elif one.is_floating_point() and one.shape == other.shape:
            squares += float((one - other).square().sum())
        elif not one.equal(other):
            return math.inf
    return math.sqrt(squares)
