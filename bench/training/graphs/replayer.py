"""Doing a trainer's updates by replaying graphs.

Graphs are captured again in every epoch, so whatever depends on the epoch stays a constant within one. An epoch's
first batch and its short last one are trained eagerly, which covers what methods do once an epoch.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from bench.core.errors import summary
from bench.core.failures import raise_if_device_failure
from bench.training.graphs.host_checks import WatchedIndex, host_state
from bench.training.graphs.recorder import Recorder, Work
from bench.training.learner import Counters
from bench.training.loader import Batch
from bench.training.trainer import Trainer


class CaptureFailed(RuntimeError):
    """It may have left the process unable to use its GPU."""


@dataclass(frozen=True)
class _Graph:
    replay: Work
    counters: Counters  # of one update. Each replay overwrites its tensors


class Replayer:
    """Takes the place of `Trainer.update`. Once it has a `refusal`, it trains eagerly for good."""

    def __init__(self, trainer: Trainer, record: Recorder) -> None:
        self.refusal: str | None = None
        self._trainer = trainer
        self._record = record
        self._inputs = Batch(*(tensor.clone() for tensor in trainer.batches.get(0, 0)))
        self._loaded: Batch | None = None
        self._graphs: dict[tuple[int, int], _Graph] = {}  # by epoch and parity

    def can_replay(self, batch: Batch, index: int) -> bool:
        return not self.refusal and index > 0 and len(batch.labels) == len(self._inputs.labels)

    def forget(self) -> None:
        """Drop the graphs. They hold the addresses of the method's tensors, which any other work may rebind."""
        self._graphs.clear()

    def update(self, batch: Batch, epoch: int, index: int) -> None:
        if not self.can_replay(batch, index):
            self.forget()
            self._trainer.update(batch, epoch, index)
            return
        if batch is not self._loaded:
            for fixed, tensor in zip(self._inputs, batch, strict=True):
                fixed.copy_(tensor)
            self._loaded = batch
        # A graph that is refused is still right for the update that it was captured in.
        graph = self._graphs.get((epoch, index % 2)) or self._capture(epoch, index)
        graph.replay()
        self._trainer.learner.counters.add_copy(graph.counters)

    def _capture(self, epoch: int, index: int) -> _Graph:
        trainer = self._trainer
        learner = trainer.learner
        before = host_state(trainer.method, learner.model, trainer.example.device)
        watched: Any = WatchedIndex(index)

        def work() -> None:
            attributes = dict(vars(trainer.method))
            trainer.update(self._inputs, epoch, watched)
            _copy_back(vars(trainer.method), attributes)

        kept = learner.counters
        learner.counters = Counters()
        try:
            graph = _Graph(self._record(work), learner.counters)
        except Exception as error:
            # CUDA reports what a capture does not allow as it does a fault of the device, but always names the capture.
            if "captur" not in summary(error):
                raise_if_device_failure(error)
            raise CaptureFailed(summary(error.__context__ or error)) from error
        finally:
            learner.counters = kept

        after = host_state(trainer.method, learner.model, trainer.example.device)
        if changed := [name for name in before | after if before.get(name) != after.get(name)]:
            self.refusal = f"an update changes {changed[0]} in a way that a graph cannot repeat"
        elif watched.value_was_read:
            self.refusal = "it reads more of step.batch_index than its parity and whether it is 0"
        parities = [index % 2] if watched.parity_was_read else [0, 1]
        for parity in parities:
            self._graphs[epoch, parity] = graph
        return graph


@torch.no_grad()
def _copy_back(attributes: dict[str, Any], before: dict[str, Any]) -> None:
    """Move each tensor that an update has rebound into the old one, where the next replay will look for it."""
    rebound = [name for name, old in before.items() if attributes.get(name) is not old]
    movable = [name for name in rebound if _can_move(attributes.get(name), before[name], before)]
    # All are read before any is written, since one's new value may be another's old tensor.
    values = {name: attributes[name].clone() for name in movable}
    for name, value in values.items():
        attributes[name] = before[name].copy_(value)


def _can_move(new: object, old: object, before: dict[str, Any]) -> bool:
    if not (isinstance(new, Tensor) and isinstance(old, Tensor)):
        return False
    if (new.shape, new.dtype, new.device) != (old.shape, old.dtype, old.device) or old.requires_grad:
        return False
    storages = [value.untyped_storage().data_ptr() for value in before.values() if isinstance(value, Tensor)]
    return storages.count(old.untyped_storage().data_ptr()) == 1
