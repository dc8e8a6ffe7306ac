"""The learning rate as a function of the update alone, so that it has no state and suits a run of any length."""

import math

from bench.schema.settings import Train

# The defaults of torch's OneCycleLR.
ONE_CYCLE_START = 1 / 25
ONE_CYCLE_END = 1 / 250_000


def learning_rate(train: Train, update: int, updates: int, batches: int) -> float:
    """Return the learning rate for `update` (from 0) of `updates`, with `batches` in an epoch."""
    if train.schedule == "step":
        passed = sum(update >= drop for drop in drops(train, batches))
        return train.lr * 0.1**passed
    if train.schedule == "triangular":
        position = (update + 1) / (updates + 1)
        return train.lr * min(position / train.peak, (1 - position) / (1 - train.peak))
    top = max(train.peak * updates - 1, 0)
    if update < top:
        return train.lr * _cosine(ONE_CYCLE_START, 1, update / top)
    return train.lr * _cosine(1, ONE_CYCLE_END, (update - top) / max(updates - 1 - top, 1))


def drops(train: Train, batches: int) -> list[int]:
    """Return the updates at which the learning rate drops, with `batches` in an epoch."""
    # At the nominal updates, even for a method whose replays do not divide the epochs.
    shares = train.milestones if train.schedule == "step" else ()
    return sorted(round(share * train.epochs * batches) for share in shares)


def _cosine(start: float, end: float, position: float) -> float:
    return end + (start - end) * (1 + math.cos(math.pi * position)) / 2
