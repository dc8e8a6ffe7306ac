"""Optimisers and learning-rate schedules. A schedule is a function of the update alone, so it has no state."""

import math
from bisect import bisect_right
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from bench.core.config import Train

# These select an optimiser's kernels, so they are not loaded from a saved state.
KERNEL_KEYS = ("foreach", "fused", "capturable")
# The defaults of torch's OneCycleLR.
ONE_CYCLE_START = 1 / 25
ONE_CYCLE_END = 1 / 250_000


def make_optimizer(parameters: list[Tensor], train: Train) -> Optimizer:
    """Return the recipe's optimiser for `parameters`."""
    return OPTIMIZERS[train.optimizer](parameters, train)


def _sgd(parameters: list[Tensor], train: Train) -> Optimizer:
    return torch.optim.SGD(
        parameters, train.lr, train.momentum, weight_decay=train.weight_decay, nesterov=train.nesterov
    )


def _adam(parameters: list[Tensor], train: Train) -> Optimizer:
    return torch.optim.Adam(parameters, train.lr, weight_decay=train.weight_decay)


def _adamw(parameters: list[Tensor], train: Train) -> Optimizer:
    """One-dimensional parameters, which are biases and normalisation scales, get no weight decay."""
    groups: list[dict[str, Any]] = [
        {"params": [weight for weight in parameters if weight.dim() > 1], "weight_decay": train.weight_decay},
        {"params": [weight for weight in parameters if weight.dim() <= 1], "weight_decay": 0.0},
    ]
    return torch.optim.AdamW([group for group in groups if group["params"]], train.lr)


OPTIMIZERS = {"sgd": _sgd, "adam": _adam, "adamw": _adamw}


def set_fused(optimizer: Optimizer, fused: bool) -> None:
    """Switch to fused, capturable kernels if the optimiser has them, or back to its defaults."""
    for group in optimizer.param_groups:
        wanted = {"foreach": False, "fused": True, "capturable": all(each.is_cuda for each in group["params"])}
        if "fused" not in group:
            del wanted["foreach"]
        for key in wanted.keys() & group.keys():
            group[key] = wanted[key] if fused else optimizer.defaults[key]
    load_optimizer(optimizer, optimizer.state_dict())


def load_optimizer(optimizer: Optimizer, state: dict[str, Any]) -> None:
    """Load a state that may have been saved under other kernels or another memory layout."""
    groups = [
        saved | {key: live[key] for key in KERNEL_KEYS if key in live}
        for saved, live in zip(state["param_groups"], optimizer.param_groups, strict=True)
    ]
    optimizer.load_state_dict(state | {"param_groups": groups})
    # Fused kernels need a weight and its momentum to have the same strides.
    for parameter, moments in optimizer.state.items():
        for name, value in moments.items():
            if isinstance(value, Tensor) and value.shape == parameter.shape and value.stride() != parameter.stride():
                moments[name] = torch.empty_like(parameter).copy_(value)


@dataclass(frozen=True)
class Schedule:
    """The learning rate and momentum of a run with `batches` batches an epoch and `replays` updates a batch."""

    train: Train
    batches: int
    replays: int = 1
    partial: bool = False  # whether the last pass over the data may be a partial one

    @property
    def length(self) -> int:
        """The number of batches in the whole run."""
        return max(1, round(self.train.passes(self.replays, self.partial) * self.batches))

    def rate(self, update: int) -> float:
        """Return the learning rate for `update`, which counts from 0."""
        step, steps = self._step_of(update)
        if self.train.schedule == "step":
            passed = sum(step * self._updates_per_step >= drop for drop in self._drops)
            return self.train.lr * 0.1**passed
        return self.train.lr * SHAPES[self.train.schedule](self.train, step, steps)

    def momentum(self, update: int) -> float:
        """Return SGD's momentum for `update`. If it cycles, it is `train.peak_momentum` where the rate peaks."""
        train = self.train
        if not train.cycles_momentum:
            return train.momentum
        assert train.peak_momentum is not None
        step, steps = self._step_of(update)
        if train.schedule == "one-cycle":
            return _cycle(train.momentum, train.peak_momentum, train.momentum, train.peak, step, steps)
        lowest = min(train.factors) if train.schedule == "piecewise" else 0
        height = (SHAPES[train.schedule](train, step, steps) - lowest) / (1 - lowest)
        return train.momentum + (train.peak_momentum - train.momentum) * height

    @property
    def lr_drops(self) -> tuple[int, ...]:
        """The passes over the data that begin with a lower learning rate."""
        return tuple(math.ceil(update / (self.batches * self.replays)) for update in self._drops)

    @property
    def _drops(self) -> list[int]:
        # Based on train.epochs, even if the method's replays do not divide it.
        shares = self.train.milestones if self.train.schedule == "step" else ()
        return sorted(round(share * self.train.epochs * self.batches) for share in shares)

    @property
    def _updates_per_step(self) -> int:
        return self.batches * self.replays if self.train.schedule_every == "epoch" else 1

    def _step_of(self, update: int) -> tuple[int, int]:
        """Return the schedule's step at `update`, and its total number of steps."""
        steps = math.ceil(self.length * self.replays / self._updates_per_step)
        # A warm-up may step past the end of a very short run.
        return min(update // self._updates_per_step, steps - 1), steps


def _triangular(train: Train, step: int, steps: int) -> float:
    """A triangle whose ends lie just outside the run, so that no update has a rate of 0."""
    return _cyclic(train, step + 1, steps + 1)


def _cyclic(train: Train, step: int, steps: int) -> float:
    """One cycle of torch's CyclicLR, from a base rate of 0."""
    position = step / steps
    return min(position / train.peak, (1 - position) / (1 - train.peak))


def _one_cycle(train: Train, step: int, steps: int) -> float:
    return _cycle(ONE_CYCLE_START, 1, ONE_CYCLE_END, train.peak, step, steps)


def _cosine_decay(train: Train, step: int, steps: int) -> float:
    rising = min(round(train.warmup * steps), steps - 1)
    if step < rising:
        return (step + 1) / (rising + 1)
    return _cosine(1, 0, (step - rising) / (steps - rising))


def _piecewise(train: Train, step: int, steps: int) -> float:
    """Straight lines between `train.factors`, each at its knot. A repeated knot makes a jump."""
    position = step / steps
    if position >= 1:
        return train.factors[-1]
    after = bisect_right(train.knots, position)
    start, end = train.knots[after - 1], train.knots[after]
    first, last = train.factors[after - 1], train.factors[after]
    return first + (last - first) * (position - start) / (end - start)


# Each maps (train, step, total steps) to a factor for `train.lr`.
SHAPES: dict[str, Callable[[Train, int, int], float]] = {
    "triangular": _triangular,
    "cyclic": _cyclic,
    "one-cycle": _one_cycle,
    "cosine": _cosine_decay,
    "piecewise": _piecewise,
}


def _cycle(start: float, middle: float, end: float, peak: float, step: int, steps: int) -> float:
    top = max(peak * steps - 1, 0)
    if step < top:
        return _cosine(start, middle, step / top)
    return _cosine(middle, end, (step - top) / max(steps - 1 - top, 1))


def _cosine(start: float, end: float, position: float) -> float:
    return end + (start - end) * (1 + math.cos(math.pi * position)) / 2
