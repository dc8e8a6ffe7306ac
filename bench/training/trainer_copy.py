"""Trial steps: restoring a trainer after them, and comparing the outcomes of two trials."""

import copy
import math
from typing import Any

from torch import Tensor

from bench.training.randomness import generator_states, restore_generators
from bench.training.trainer import Trainer

# With nondeterministic kernels, a repeat may differ this many times as much as two identical trials do.
NOISE_FACTOR = 2


class TrainerCopy:
    """A copy of a trainer's state and of all random generators, which can be restored any number of times."""

    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer
        self._state = copy.deepcopy(trainer.state())
        self._generators = generator_states(trainer.noise)
        self._attributes = set(vars(trainer.method))

    def restore(self) -> None:
        method = self._trainer.method
        for name in vars(method).keys() - self._attributes:
            delattr(method, name)
        self._trainer.restore(copy.deepcopy(self._state))
        restore_generators(self._generators, self._trainer.noise)


def outcome_after(trainer: Trainer, batches: int) -> list[Any]:
    """Train, and return a flat list of the resulting weights, state, cost, losses, logged values and generators."""
    from torch.utils._pytree import tree_leaves  # private to torch, so plain training must not import it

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
