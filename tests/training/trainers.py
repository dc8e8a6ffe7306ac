"""Trainers on a few random images."""

import numpy as np
import torch

from bench.core.config import Model, Train
from bench.data.dataset import Images
from bench.models.zoo import build_model
from bench.planning.grid import RowRequest, registered_rows
from bench.plugins.registry import load_methods
from bench.records.published import table1
from bench.training.loader import AugmentedBatches
from bench.training.randomness import NoiseSource
from bench.training.trainer import Trainer
from tests.support import CPU

ROWS = registered_rows(load_methods())
LATER_ROWS = [row for row in ROWS if row not in table1()]
# QUB-static does nothing that QUB-decreasing does not.
DISTINCT_LATER_ROWS = [row for row in LATER_ROWS if not row.endswith("static")]
VARIANTS = {entry.key: RowRequest(entry, "plain") for entry in load_methods().values() if entry.variant}


def for_five_classes(entry):
    """TDAT's default needs seven or more."""
    return entry.method(gamma_min=0.25) if entry.name == "tdat" else entry.method()


def trainer_for(
    row,
    model="digits-cnn",
    shape=(1, 8, 8),
    device=CPU,
    precision="fp32",
    batch_size=2,
    method=None,
    samples=None,
    norm="linf",
    **recipe,
):
    choice, random = (ROWS | VARIANTS)[row], np.random.default_rng(0)
    pixels = random.integers(256, size=(samples or 3 * batch_size, *shape[1:], shape[0]), dtype=np.uint8)
    train = Train(batch_size=batch_size, lr=0.01, **recipe)
    batches = AugmentedBatches(Images.from_arrays(pixels, np.arange(len(pixels)) % 5), train, 0, device)
    noise = NoiseSource(torch.Generator(), device) if device.type == "meta" else NoiseSource.seeded(0, device)
    torch.manual_seed(0)
    network = model() if callable(model) else build_model(Model(name=model), shape, 5).to(device)
    method = method or for_five_classes(choice.entry)
    options = {"objective": choice.objective, "train": train, "eps": 8 / 255, "classes": 5, "precision": precision}
    return Trainer(network, method, batches, noise, norm=norm, **options)


def shortened(trainer):
    """So that two epochs of a few batches reach every phase of its method."""
    method = trainer.method
    method.steps = min(method.steps, 2)
    for name, value in {"reset_period": 1, "warmup_epochs": 1, "awp_warmup": 1, "margin": -1}.items():
        if hasattr(method, name):
            setattr(method, name, value)
    return trainer


def losses_of(trainer, batches=2):
    for _ in range(batches):
        trainer.advance()
    return trainer.drain()[0]
