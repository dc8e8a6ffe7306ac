"""A run's trainer, from its spec."""

import copy
from collections.abc import Callable

import torch
from torch import nn

from bench.data.dataset import Dataset
from bench.schema.records import Spec
from bench.system.hardware import Precision
from bench.system.workplace import Workplace
from bench.training.batches import AugmentedBatches
from bench.training.randomness import NoiseSource, generator_states, restore_generators, seed_globals, stream_seed
from bench.training.trainer import Trainer
from methods import Method


def build_trainer(
    spec: Spec,
    make_model: Callable[[], nn.Module],
    make_method: Callable[[], Method],
    dataset: Dataset,
    place: Workplace,
    precision: Precision,
) -> Trainer:
    """Return a run's trainer at its first step. The model and the method are made here, under the run's seed."""
    device = place.device
    recipe = spec.recipe
    torch.backends.cudnn.benchmark = True
    seed_globals(stream_seed("weights", spec.seed))
    trainer = Trainer(
        make_model().to(device),
        make_method(),
        AugmentedBatches(dataset.training_images(recipe), recipe.train, spec.seed, device),
        NoiseSource.seeded(spec.seed, device),
        objective=spec.row.objective,
        train=recipe.train,
        eps=recipe.threat.eps,
        classes=dataset.classes,
        precision=precision,
    )
    # Again, since a method's own modules may have drawn their weights.
    seed_globals(stream_seed("dropout", spec.seed))
    return trainer


def rehearse(trainer: Trainer) -> None:
    """Compile and pick kernels for every shape of batch, outside the timed steps, and leave no trace."""
    assert isinstance(trainer.noise, NoiseSource)
    method, state, generators = trainer.method, copy.deepcopy(trainer.state()), generator_states(trainer.noise)
    attributes = set(vars(method))
    for index in (0, 1, -1):
        trainer.position = index % len(trainer.batches)
        trainer.advance()
    trainer.drain()
    for name in vars(method).keys() - attributes:
        delattr(method, name)
    trainer.restore(state)
    restore_generators(generators, trainer.noise)
