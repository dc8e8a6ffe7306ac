"""Trials that need a process group. As a script, this is one rank, and saves each trial's result."""

import os
import random
import sys
from pathlib import Path

import numpy as np
import torch
from torch import nn

from bench.core.config import Train
from bench.core.distributed import process_group
from bench.core.errors import BadInput
from bench.core.seeding import seed_globals
from bench.data.dataset import Images
from bench.training.loader import AugmentedBatches
from bench.training.randomness import NoiseSource
from bench.training.trainer import Trainer
from methods import Method
from tests.support import CPU
from tests.training.trainers import ROWS, for_five_classes, shortened

# Each method once, with QUB where it has that.
SPLIT_ROWS = list({row.entry.name: name for name, row in ROWS.items()}.values())


class Careless(Method):
    """State for each image and for the whole batch, mixed images, passes on a part, and every global generator."""

    def prepare(self, setup):
        self.visits, self.mean = setup.zeros(setup.samples), setup.zeros()

    def loss(self, step):
        self.visits[step.indices] += step.logits(step.images).detach().std(0).mean()
        self.mean = 0.5 * self.mean + step.images.median()
        noise = torch.randn_like(step.images) * random.random() * np.random.rand()
        mixed = step.images.lerp(step.images[torch.randperm(len(noise))], self.mean / 4)
        logits = step.logits(mixed + 0.1 * noise * self.visits[step.indices].view(-1, 1, 1, 1))
        hardest = logits.amax(1).argsort()[:5]
        return step.objective(logits) + step.logits(step.images[hardest]).square().mean() + logits.mean(0).norm()


class Unseeded(Method):
    def perturb(self, step):
        generator = torch.Generator().manual_seed(os.getpid())
        return step.images[torch.randperm(len(step.images), generator=generator)]


def network(middle=lambda: nn.GroupNorm(1, 3)):
    return nn.Sequential(nn.Conv2d(1, 3, 3), middle(), nn.Tanh(), nn.Flatten(), nn.Linear(48, 5))


def trainer_of(row, group, method=None, model=network, samples=15, **recipe):
    """A batch of 8, and one that does not divide evenly."""
    seed_globals(0)
    train = Train(**{"epochs": 2, "batch_size": 8, "lr": 0.02, "crop_padding": 1, "weight_averaging": 0.5} | recipe)
    images = Images(torch.rand(samples, 1, 6, 6), torch.arange(samples) % 5)
    batches, noise = AugmentedBatches(images, train, 0, CPU), NoiseSource.seeded(0, CPU)
    options = {"objective": ROWS[row].objective, "train": train, "eps": 0.1, "classes": 5, "process_group": group}
    return shortened(Trainer(model(), method or for_five_classes(ROWS[row].entry), batches, noise, **options))


def trained(trainer):
    for _ in range(trainer.length):
        trainer.advance()
    return {"losses": torch.tensor(trainer.drain()[0]), **trainer.state(), "optimizer": None}


def equal_trials(group):
    """They must give the same with a process group as without."""
    found = {row: trained(trainer_of(row, group)) for row in SPLIT_ROWS}
    found["careless"] = trained(trainer_of("fgsm+qub-static", group, Careless()))
    found["one image left"] = trained(trainer_of("fgsm-ga", group, samples=9))
    found["clipped adamw"] = trained(trainer_of("n-fgsm", group, optimizer="adamw", clip_norm=0.01))
    return found


def batch_norm():
    return network(lambda: nn.BatchNorm2d(3))


def other_trials(group):
    trainer = trainer_of("fgsm", group, model=batch_norm)
    images = torch.cat([trainer.example, trainer.example / 2])
    found = {"normalised": trainer.learner.logits(images, "train").detach()}
    found["batch norm"] = trained(trainer_of("fgsm-law", group, model=batch_norm))
    dropping = trainer_of("fgsm", group, model=lambda: network(nn.Dropout)).learner
    found["dropped"] = torch.cat([dropping.logits(torch.ones(8, 1, 6, 6), "train").detach() for _ in range(2)])
    found["careless dropout"] = trained(trainer_of("fgsm", group, Careless(), lambda: network(nn.Dropout)))
    try:
        trained(trainer_of("fgsm", group, Unseeded()))
    except BadInput as error:
        found["unseeded"] = str(error)
    return found


if __name__ == "__main__":
    folder, rank, size = Path(sys.argv[1]), int(sys.argv[2]), int(sys.argv[3])
    torch.set_default_dtype(torch.float64)
    torch.set_num_threads(1)
    with process_group(folder / "rendezvous", rank, size, CPU, one_machine=True) as group:
        torch.save(equal_trials(group) | other_trials(group), folder / f"{rank}.pt")
