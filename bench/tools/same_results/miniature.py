"""A miniature of a run: its method under its own schedule, through all epochs, with a small network on the CPU."""

import hashlib
import math
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from bench.core.config import Execution
from bench.core.errors import BadInput
from bench.core.seeding import seed_globals
from bench.data.dataset import Images, training_size
from bench.plugins.code_hash import code_hash
from bench.plugins.importer import with_location
from bench.plugins.sources import UserCode
from bench.records.specs import Spec
from bench.training.loader import AugmentedBatches, Batch
from bench.training.method_settings import validated_settings
from bench.training.randomness import NoiseSource
from bench.training.trainer import Trainer
from methods import Method
from methods.core.method import setting_types
from methods.core.registry import REGISTERED

CPU = torch.device("cpu")
# A line, and the next that ran in the same call. 0 stands for the start and the end of the call.
Arc = tuple[int, int]
# Adam's steps are bounded, so the small network does not diverge under a loss that was weighted for a large one.
OPTIMIZER = {"optimizer": "adam", "lr": 1e-3, "clip_norm": None, "compile": False}
# Batches have the run's own size, unless that is over this many numbers: 128 of CIFAR's images.
MAX_BATCH_VALUES = 128 * 3 * 32 * 32
MIN_BATCH = 8
# The first and the last epoch are whole. The others share about this many batches.
BATCHES = 1000
MIN_EPOCH_BATCHES = 4
CHANNELS = 8
# What the harness reads from a method outside its updates.
TRAITS = ("steps", "replays", "selects_on", "skips_short_batch", "ends_with_partial_pass")


class Version(NamedTuple):
    """The old or the new code of a method."""

    source: UserCode
    code: str  # the hash that it must have


class EpochResult(NamedTuple):
    """Hashes of all that an epoch gave."""

    losses: str
    gradients: str
    weights: str
    cost: str


@dataclass
class Miniature:
    settings: dict[str, Any]
    traits: dict[str, Any]
    classes: list[str]  # the names of the method's class and of its ancestors
    epochs: list[EpochResult] = field(default_factory=list)
    batches: int = 0
    state: dict[str, str] = field(default_factory=dict)  # a hash of each part of what a paused run saves of the method
    arcs: dict[str, set[Arc]] = field(default_factory=dict)  # those that ran, by module


def batch_size(spec: Spec) -> int:
    """Return the size of a miniature's batches."""
    own = min(spec.recipe.train.batch_size, training_size(spec.data, spec.recipe))
    return min(own, max(MIN_BATCH, MAX_BATCH_VALUES // math.prod(spec.data.shape)))


def train_miniature(version: Version, spec: Spec, images: Images, features: int) -> Miniature | str:
    """Return a run's miniature under a version that `load_version` has loaded, or the cause of a failure.

    `images` holds at least three batches, and `features` is the width of the real network's.
    """
    try:
        method_class = _loaded_method(version, spec.row.key)
        known = {key: value for key, value in spec.row.settings.items() if key in setting_types(method_class)}
        settings = validated_settings(method_class, known)
        with _recording_arcs(version.source) as arcs:
            seed_globals(0)
            method = method_class(**dict(settings))
            traits = {name: getattr(method, name) for name in TRAITS}
            miniature = Miniature(
                settings.model_dump(mode="json"), traits, [each.__name__ for each in method_class.__mro__]
            )
            _train(_trainer(spec, method, images, features), miniature)
    except (Exception, SystemExit) as error:
        return with_location(error)
    miniature.arcs = dict(arcs)
    return miniature


def _loaded_method(version: Version, key: str) -> type[Method]:
    for entry in reversed(REGISTERED):
        if entry.key == key and code_hash(entry.method) == version.code:
            return entry.method
    raise BadInput("its copy does not give the code that was hashed, as when an installed base class has changed")


def _trainer(spec: Spec, method: Method, images: Images, features: int) -> Trainer:
    channels, *sides = spec.data.shape
    stride = max(1, min(sides) // 4)
    # With BatchNorm and dropout, so that the mode and the order of passes matter, and with no unit that can die.
    network = nn.Sequential(
        nn.Conv2d(channels, CHANNELS, 2 * stride - 1, stride, stride - 1),
        nn.BatchNorm2d(CHANNELS),
        nn.SiLU(),
        nn.AdaptiveAvgPool2d(2),
        nn.Flatten(),
        nn.Dropout(0.1),
        nn.Linear(4 * CHANNELS, features),
        nn.SiLU(),
        nn.Linear(features, spec.data.classes),
    )
    return Trainer(
        network,
        method,
        _RecurringBatches(spec, images),
        NoiseSource.seeded(0, CPU),
        objective=spec.row.objective,
        train=spec.recipe.train.model_copy(update=OPTIMIZER),
        eps=spec.recipe.threat.eps,
        norm=spec.recipe.threat.norm,
        classes=spec.data.classes,
        execution=Execution(layout="contiguous", closed_forms=False),
    )


def _train(trainer: Trainer, miniature: Miniature) -> None:
    model = trainer.learner.model
    gradients: list[str] = []
    trainer.learner.optimizer.register_step_pre_hook(
        lambda *_: gradients.append(_digest([weight.grad for weight in model.parameters()]))
    )
    for epoch in range(trainer.epochs):
        positions = _positions(trainer, epoch)
        losses = []
        for position in positions:
            trainer.position = position
            trainer.advance()
            losses += trainer.drain()[0]
            if epoch in (0, trainer.epochs // 2, trainer.epochs - 1) and position in (positions[0], positions[-1]):
                for name, value in trainer.state()["method"].items():
                    miniature.state[name] = _digest([miniature.state.get(name), position, value])
        counters = trainer.learner.counters
        cost = counters.passes, counters.exact_passes, trainer.method_networks.total_flops()
        weights = model.state_dict(), trainer.result.state_dict()
        miniature.epochs.append(EpochResult(*map(_digest, (losses, gradients, weights, cost))))
        miniature.batches += len(positions)
        gradients.clear()


def _positions(trainer: Trainer, epoch: int) -> Sequence[int]:
    """Return the batches of an epoch that the miniature trains on: all of them, or the first few and the last."""
    length = len(trainer.batches)
    positions = range(epoch * length, min((epoch + 1) * length, trainer.length))
    count = max(MIN_EPOCH_BATCHES, BATCHES // trainer.epochs)
    if epoch in (0, trainer.epochs - 1) or len(positions) <= count:
        return positions
    return [*positions[: count - 1], positions[-1]]


class _RecurringBatches:
    """As many batches as the run has, from a few images, so that any state for an image is soon read again."""

    def __init__(self, spec: Spec, images: Images) -> None:
        train = spec.recipe.train
        size = batch_size(spec)
        samples = training_size(spec.data, spec.recipe)
        self._full, rest = divmod(samples, min(samples, train.batch_size))
        short = min(size - 1, max(2, rest * size // train.batch_size)) if rest else 0
        self.samples = self._full * size + short
        self._length = self._full + bool(short)
        self._recurring = min(self._full, 2)
        few = images[: self._recurring * size + short]
        self._batches = AugmentedBatches(few, train.model_copy(update={"batch_size": size}), 0, CPU)

    def __len__(self) -> int:
        return self._length

    def get(self, epoch: int, index: int) -> Batch:
        draw, part = divmod(index, self._recurring)
        return self._batches.get(epoch * self._length + draw, part if index < self._full else self._recurring)


def _digest(value: Any) -> str:
    """Return a hash of the bits of tensors and plain values, in any nesting of lists, tuples and dicts."""
    if isinstance(value, Tensor):
        bits = value.detach().reshape(-1).contiguous().view(torch.uint8).numpy()
        return hashlib.sha256(bits.data).hexdigest() + repr((value.dtype, value.shape))
    if isinstance(value, Mapping):
        value = list(value.items())
    text = repr(list(map(_digest, value)) if isinstance(value, list | tuple) else value)
    return hashlib.sha256(text.encode()).hexdigest()


@contextmanager
def _recording_arcs(source: UserCode) -> Iterator[dict[str, set[Arc]]]:
    """Yield the steps from line to line that are taken, by the name of their module in `source`."""
    names = {str(module.file): name for name, module in source.modules.items()}
    arcs: dict[str, set[Arc]] = defaultdict(set)

    def trace(call: FrameType, *_: object) -> Callable[..., Any] | None:
        if (name := names.get(call.f_code.co_filename)) is None:
            return None
        previous = 0

        def trace_line(frame: FrameType, event: str, _: object) -> Callable[..., Any]:
            nonlocal previous
            if event in ("line", "return"):
                line = frame.f_lineno if event == "line" else 0
                arcs[name].add((previous, line))
                previous = line
            return trace_line

        return trace_line

    before = sys.gettrace()
    sys.settrace(trace)
    try:
        yield arcs
    finally:
        sys.settrace(before)
