"""The learning rate and the momentum as functions of the update alone, so that they have no state."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from bench.core.config import Train

# The defaults of torch's OneCycleLR.
ONE_CYCLE_START = 1 / 25
ONE_CYCLE_END = 1 / 250_000


@dataclass(frozen=True)
class Schedule:
    """The schedule of a run whose passes over the data have `batches` batches, each with `replays` updates."""

    train: Train
    batches: int
    replays: int = 1

    def rate(self, update: int) -> float:
        """Return the learning rate for `update`, which counts from 0."""
        step, steps = self._place(update)
        if self.train.schedule == "step":
            passed = sum(step * self._stride >= drop for drop in self._drops)
            return self.train.lr * 0.1**passed
        return self.train.lr * SHAPES[self.train.schedule](self.train, step, steps)

    def momentum(self, update: int) -> float:
        """Return SGD's momentum for `update`. If it cycles, it is `train.peak_momentum` where the rate peaks."""
        train = self.train
        if not train.cycles_momentum:
            return train.momentum
        assert train.peak_momentum is not None
        step, steps = self._place(update)
        if train.schedule == "cyclic":
            return train.momentum + (train.peak_momentum - train.momentum) * _cyclic(train, step, steps)
        return _cycle(train.momentum, train.peak_momentum, train.momentum, train.peak, step, steps)

    @property
    def lr_drops(self) -> tuple[int, ...]:
        """The passes that begin at a lower learning rate."""
        return tuple(math.ceil(update / (self.batches * self.replays)) for update in self._drops)

    @property
    def _drops(self) -> list[int]:
        # At the nominal updates, even for a method whose replays do not divide the epochs.
        shares = self.train.milestones if self.train.schedule == "step" else ()
        return sorted(round(share * self.train.epochs * self.batches) for share in shares)

    @property
    def _stride(self) -> int:
        """The updates in one step of the schedule."""
        return self.batches * self.replays if self.train.schedule_every == "epoch" else 1

    def _place(self, update: int) -> tuple[int, int]:
        """Return the step of the schedule that has `update`, and the number of its steps."""
        updates = self.train.passes(self.replays) * self.batches * self.replays
        return update // self._stride, updates // self._stride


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


# Each gives the share of `train.lr` at a step, from 0, of so many steps.
SHAPES: dict[str, Callable[[Train, int, int], float]] = {
    "triangular": _triangular,
    "cyclic": _cyclic,
    "one-cycle": _one_cycle,
    "cosine": _cosine_decay,
}


def _cycle(start: float, middle: float, end: float, peak: float, step: int, steps: int) -> float:
    top = max(peak * steps - 1, 0)
    if step < top:
        return _cosine(start, middle, step / top)
    return _cosine(middle, end, (step - top) / max(steps - 1 - top, 1))


def _cosine(start: float, end: float, position: float) -> float:
    return end + (start - end) * (1 + math.cos(math.pi * position)) / 2
