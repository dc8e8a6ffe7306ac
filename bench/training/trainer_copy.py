"""Trying steps out on a trainer, and leaving no trace of them."""

import copy

from bench.training.randomness import NoiseSource, generator_states, restore_generators
from bench.training.trainer import Trainer


class TrainerCopy:
    """A copy of a trainer's state and of all random generators, to which it can go back any number of times."""

    def __init__(self, trainer: Trainer) -> None:
        assert isinstance(trainer.noise, NoiseSource)
        self._trainer = trainer
        self._noise = trainer.noise
        self._state = copy.deepcopy(trainer.state())
        self._generators = generator_states(trainer.noise)
        self._attributes = set(vars(trainer.method))

    def restore(self) -> None:
        method = self._trainer.method
        for name in vars(method).keys() - self._attributes:
            delattr(method, name)
        self._trainer.restore(copy.deepcopy(self._state))
        restore_generators(self._generators, self._noise)
