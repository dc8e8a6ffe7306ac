"""Counting the passes of a whole run before it starts, by training a stand-in for its network on a few batches.

Two batches of two images tell which epochs do the same work. One epoch of each kind is then counted in full batches.
"""

import math
import sys
from collections.abc import Callable
from contextlib import redirect_stdout
from dataclasses import dataclass
from statistics import fmean
from typing import NamedTuple, Self

import torch
from torch import Tensor, nn

from bench.core.config import Execution
from bench.core.seeding import seed_globals
from bench.data.dataset import training_size
from bench.models.execution import forward_flops, output_layer
from bench.records.specs import Spec
from bench.training.learner import Counters
from bench.training.loader import Batch
from bench.training.randomness import NoiseSource
from bench.training.trainer import Trainer
from methods import Method

CPU = torch.device("cpu")
FEW_IMAGES = 2
# The batches that are counted after an epoch's first. Most periods divide this.
COUNTED_BATCHES = 60
# A run with more passes over the data is sampled at even intervals.
COUNTED_EPOCHS = 500
FROZEN = {"lr": 1e-20, "weight_averaging": 0.0, "compile": False}
CONFIDENT_LOGIT = 10

# The costs of an epoch's first two batches, of few images. Epochs that share them do the same work.
Kind = tuple[float, ...]


class NetworkSize(NamedTuple):
    """What a method's own networks depend on, and are measured against."""

    features: int
    flops: int  # of a forward pass on one image

    @classmethod
    def of(cls, network: nn.Module, shape: tuple[int, ...]) -> Self:
        layer = output_layer(network, torch.zeros(FEW_IMAGES, *shape))
        return cls(layer.in_features if layer else 1, max(1, forward_flops(network, shape)))


class PassCounter:
    """Counts one row's forward-equivalents for each training image, in runs of any length."""

    def __init__(self, spec: Spec, make_method: Callable[[], Method], size: NetworkSize) -> None:
        self._spec = spec
        self._make_method = make_method
        self._size = size
        self._samples = training_size(spec.data, spec.recipe)
        self._batch_size = min(self._samples, spec.recipe.train.batch_size)
        self._skips_short_batch = make_method().skips_short_batch
        batches = self._samples / self._batch_size
        self._batches = math.floor(batches) if self._skips_short_batch else batches  # a short one counts in part
        self._costs: dict[Kind, list[float]] = {}  # of an epoch's first full batches
        self._kinds: dict[int, list[Kind]] = {}  # of a run's epochs, by its length

    def total(self, epochs: int) -> float:
        """Return the cost of a run that has `train.epochs = epochs`."""
        trainer = self._trainer(epochs, is_right=False)
        length = len(trainer.batches)
        stride = _stride(trainer)
        self._kinds[epochs] = []
        total = 0.0
        for epoch in range(trainer.epochs):
            if epoch % stride == 0:
                self._kinds[epochs].append(self._kind(trainer, epoch))
            kind = self._kinds[epochs][-1]
            if kind not in self._costs:
                self._costs[kind] = self._count(trainer, epoch, 1 + COUNTED_BATCHES, self._batch_size)
            first, *others = self._costs[kind]
            batches = min(self._batches, trainer.length - epoch * length)
            total += first + (batches - 1) * fmean(others or [0])
        return total / self._samples

    def is_uniform(self, epochs: int) -> bool:
        """Return whether a run whose `total` is known has several passes over the data, and all cost the same."""
        kinds = self._kinds[epochs]
        return len(kinds) > 1 and len(set(kinds)) == 1

    def depends_on_answers(self, epochs: int) -> bool:
        """Return whether a run whose `total` is known costs something else if the network is right, and not wrong."""
        trainer = self._trainer(epochs, is_right=True)
        kinds = [self._kind(trainer, epoch) for epoch in range(0, trainer.epochs, _stride(trainer))]
        return kinds != self._kinds[epochs]

    def _trainer(self, epochs: int, *, is_right: bool) -> Trainer:
        spec = self._spec
        seed_globals(0)
        method = self._make_method()
        vars(method)["skips_short_batch"] = False  # `_batches` has left it out
        images = torch.rand(self._batch_size, *spec.data.shape)
        return Trainer(
            _StandIn(self._size.features, spec.data.classes, answer=0 if is_right else 1),
            method,
            _RepeatedBatch(images, math.ceil(self._batches), len(images)),
            NoiseSource.seeded(0, CPU),
            objective=spec.row.objective,
            train=spec.recipe.train.model_copy(update=FROZEN | {"epochs": epochs}),
            eps=spec.recipe.threat.eps,
            norm=spec.recipe.threat.norm,
            classes=spec.data.classes,
            execution=Execution(layout="contiguous", closed_forms=False),
        )

    def _kind(self, trainer: Trainer, epoch: int) -> Kind:
        images = self._batch_size if self._skips_short_batch else FEW_IMAGES
        return tuple(self._count(trainer, epoch, 2, images))

    def _count(self, trainer: Trainer, epoch: int, batches: int, images: int) -> list[float]:
        """Return the forward-equivalents of each of an epoch's first batches, summed over their images."""
        assert isinstance(trainer.batches, _RepeatedBatch)
        trainer.batches.size = images
        trainer.position = epoch * len(trainer.batches)
        costs = []
        for _ in range(min(batches, len(trainer.batches))):
            trainer.learner.counters = counters = Counters()
            with redirect_stdout(sys.stderr):
                trainer.advance()
            # A copy of the network, such as a teacher, costs what the network does.
            for call in [call for call in counters.method_calls if isinstance(call.module, _StandIn)]:
                counters.passes += counters.method_calls.pop(call) * call.shapes[0][0]
            costs.append(counters.passes + trainer.method_networks.total_flops() / self._size.flops)
        return costs


def _stride(trainer: Trainer) -> int:
    return math.ceil(trainer.epochs / COUNTED_EPOCHS) | 1  # odd, so that alternating epochs are both seen


class _StandIn(nn.Sequential):
    """A cheap network with the real one's features, which always gives one answer."""

    def __init__(self, features: int, classes: int, answer: int) -> None:
        output = nn.Linear(features, classes)
        output.bias.data[answer] = CONFIDENT_LOGIT
        super().__init__(nn.Flatten(), nn.AdaptiveAvgPool1d(features), output)


@dataclass
class _RepeatedBatch:
    """Every batch is the first `size` of the same images, all of class 0. A method's state for them stays small."""

    images: Tensor
    length: int
    samples: int

    def __post_init__(self) -> None:
        self.size = len(self.images)

    def __len__(self) -> int:
        return self.length

    def get(self, epoch: int, index: int) -> Batch:
        images = self.images[: self.size].clone()
        indices = torch.arange(len(images))
        rows, columns = (torch.arange(side).expand(len(images), side) for side in images.shape[2:])
        return Batch(images, torch.zeros_like(indices), indices, rows, columns)
