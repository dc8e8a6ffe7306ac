"""Counting a row's passes and the size of its state, by running its method on tensors that hold no values."""

import itertools
import math
import sys
from collections.abc import Callable, Iterable
from contextlib import redirect_stdout
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor, nn

from bench.core.errors import error_summary
from bench.core.failures import log_fallback, raise_if_device_failure
from bench.core.progress import show_progress
from bench.data.dataset import training_size
from bench.planning.planner import Plan
from bench.records.specs import Spec
from bench.training.learner import Counters
from bench.training.loader import Batch
from bench.training.randomness import NoiseSource
from bench.training.trainer import Trainer
from methods import Method
from methods.core.objectives import PLAIN

T = TypeVar("T")

META = torch.device("meta")
COUNTED_IMAGES = 2
# Counting runs every pass, so a row with more than this many for a batch is estimated by a rule of thumb.
MAX_COUNTED_CALLS = 200


class BatchCounts(NamedTuple):
    passes: float  # for each image of a usual batch
    exact_passes: float  # those of them that run in fp32 whatever the precision
    state_bytes: int  # of the method


# By the method's class, which is a new one after an edit, and by all else that `_count_batch` reads.
_counted: dict[tuple[type[Method], str], BatchCounts | None] = {}


def count_rows(count: Callable[[Plan, Spec], T], plan: Plan, specs: Iterable[Spec]) -> dict[str, T]:
    """Return `count(plan, spec)` for one run of each row, by the row's name."""
    rows = {spec.row.name: spec for spec in specs}
    counts = {}
    with show_progress("Counting the cost of each row") as set_step:
        for number, (name, spec) in enumerate(rows.items(), 1):
            set_step(f"Counting the cost of row {number}/{len(rows)}, {name}")
            counts[name] = count(plan, spec)
    return counts


def state_bytes(plan: Plan, spec: Spec) -> int:
    """Return the size of the state of a run's method, or 0 if it cannot be counted."""
    # Only `prepare` is told the number of images, and only it may make networks.
    if plan.registry[spec.row.key].method.prepare is Method.prepare:
        return 0
    # It is not told the objective, so one count serves a method with and without QUB.
    plain = spec.row.model_copy(update={"objective": PLAIN})
    counts = count_batch(plan, spec.model_copy(update={"row": plain}))
    return counts.state_bytes if counts else 0


def count_batch(plan: Plan, spec: Spec) -> BatchCounts | None:
    """Return the counts for a usual batch, or None if the method cannot run without values. No row is run twice."""
    row = spec.row
    key = plan.registry[row.key].method, repr([row.objective, row.settings, spec.recipe, spec.data, spec.extra])
    if key not in _counted:
        _counted[key] = _count_batch(plan, spec)
    return _counted[key]


def _count_batch(plan: Plan, spec: Spec) -> BatchCounts | None:
    data = spec.data
    network = nn.Sequential(nn.Flatten(), nn.Linear(math.prod(data.shape), data.classes, device=META))
    calls = itertools.count(1)

    def count_call(*_: object) -> None:
        if next(calls) > 2 * MAX_COUNTED_CALLS:
            raise ValueError(f"a batch takes over {MAX_COUNTED_CALLS} passes")

    network.register_forward_pre_hook(count_call)
    try:
        trainer = Trainer(
            network,
            plan.method(spec),
            _EmptyBatches(training_size(data, spec.recipe), (COUNTED_IMAGES, *data.shape)),
            NoiseSource(torch.Generator(), META),
            objective=spec.row.objective,
            train=spec.recipe.train.model_copy(update={"compile": False}),
            eps=spec.recipe.threat.eps,
            norm=spec.recipe.threat.norm,
            classes=data.classes,
            extra_samples=spec.extra.images if spec.extra else 0,
        )
        with redirect_stdout(sys.stderr):
            trainer.position = trainer.typical_position
            trainer.advance()  # not counted, since an epoch's first batch may do more than the others
            trainer.learner.counters = Counters()
            trainer.advance()
        state = size_in_bytes(trainer.state()["method"])
    except Exception as error:  # a plug-in may need real values
        raise_if_device_failure(error)
        log_fallback(f"the cost of {spec.row.method} is estimated, not counted", error_summary(error))
        return None
    # A method's own networks are left out: against this tiny network, their share would be far too large.
    counters = trainer.learner.counters
    return BatchCounts(counters.passes / COUNTED_IMAGES, counters.exact_passes / COUNTED_IMAGES, state)


def size_in_bytes(state: object) -> int:
    """Return the size of all tensors in nested lists and dicts."""
    if isinstance(state, dict | list | tuple):
        return sum(map(size_in_bytes, state.values() if isinstance(state, dict) else state))
    return state.nbytes if isinstance(state, Tensor) else 0


@dataclass
class _EmptyBatches:
    samples: int
    shape: tuple[int, ...]

    def __len__(self) -> int:
        return 2

    def get(self, epoch: int, index: int) -> Batch:
        labels = torch.zeros(self.shape[0], dtype=torch.long, device=META)
        rows, columns = (labels.new_zeros(len(labels), side) for side in self.shape[2:])
        return Batch(torch.zeros(self.shape, device=META), labels, labels, rows, columns)
