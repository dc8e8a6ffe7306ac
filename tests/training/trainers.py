"""Trainers on a few random images."""

import numpy as np
import torch

from bench.data.dataset import Images
from bench.models.zoo import build_model
from bench.plan.grid import registered_rows
from bench.plugins.registry import load_methods
from bench.schema.settings import Model, Train
from bench.training.batches import AugmentedBatches
from bench.training.randomness import NoiseSource
from bench.training.trainer import Trainer
from tests.support import CPU


def trainer_for(
    row,
    model="digits-cnn",
    shape=(1, 8, 8),
    device=CPU,
    precision="fp32",
    batch_size=2,
    method=None,
    samples=None,
    **recipe,
):
    choice, random = registered_rows(load_methods())[row], np.random.default_rng(0)
    pixels = random.integers(256, size=(samples or 3 * batch_size, *shape[1:], shape[0]), dtype=np.uint8)
    train = Train(batch_size=batch_size, lr=0.01, **recipe)
    batches = AugmentedBatches(Images.from_arrays(pixels, np.arange(len(pixels)) % 5), train, 0, device)
    noise = NoiseSource(torch.Generator(), device) if device.type == "meta" else NoiseSource.seeded(0, device)
    torch.manual_seed(0)
    network, method = build_model(Model(name=model), shape, 5).to(device), method or choice.entry.method()
    options = {"objective": choice.objective, "train": train, "eps": 8 / 255, "classes": 5, "precision": precision}
    return Trainer(network, method, batches, noise, **options)


def losses_of(trainer, batches=2):
    for _ in range(batches):
        trainer.advance()
    return trainer.drain()[0]
