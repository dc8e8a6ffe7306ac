"""Capturing a trainer's updates as CUDA graphs, and replaying them.

Graphs are captured again in every epoch, so whatever depends on the epoch stays a constant within one. An epoch's
first batch and its short last one are trained eagerly, which covers what methods do once an epoch.
"""

import gc
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from bench.core.errors import error_summary
from bench.core.failures import raise_if_device_failure
from bench.training.graphs.host_checks import WatchedIndex, host_state
from bench.training.learner import Counters
from bench.training.loader import Batch
from bench.training.trainer import CaptureFailed, Trainer

# From this version on, a capture registers the generators that it draws from, and doing it by hand prints a notice.
FIRST_TO_FIND_GENERATORS = "2.14"

Work = Callable[[], None]


class CudaRecorder:
    """Its graphs share a memory pool, so one graph's outputs must be copied before another is replayed."""

    def __init__(self, generator: torch.Generator) -> None:
        self._generator = generator
        self._stream = torch.cuda.Stream(generator.device)
        self._latest: torch.cuda.CUDAGraph | None = None  # keeps the shared memory alive

    def __call__(self, work: Work) -> Work:
        """Run the Python code of `work` once, and return a function that replays its kernels."""
        graph = torch.cuda.CUDAGraph()
        if torch.__version__ < FIRST_TO_FIND_GENERATORS:
            graph.register_generator_state(self._generator)
        torch.cuda.synchronize()
        if self._latest is None:  # the graphs' memory is still to be allocated, and a capture cannot release the cache
            torch.cuda.empty_cache()
        # Not torch.cuda.graph, which empties the allocator's cache each time. Freeing a graph would end the capture.
        gc.disable()
        try:
            with torch.cuda.stream(self._stream):
                graph.capture_begin(pool=self._latest.pool() if self._latest else None)
                try:
                    work()
                finally:
                    graph.capture_end()
        finally:
            gc.enable()
        # A capture resets the generator's offset on its own stream, and that must end before a replay sets it.
        torch.cuda.current_stream().wait_stream(self._stream)
        self._latest = graph
        return graph.replay


@dataclass(frozen=True)
class _Graph:
    replay: Work
    counters: Counters  # of one update. Each replay overwrites its tensors


class Replayer:
    """Replaces `Trainer.update`. Once `refusal` is set, all later updates are eager."""

    def __init__(self, trainer: Trainer, record: CudaRecorder) -> None:
        self.refusal: str | None = None
        self._trainer = trainer
        self._record = record
        self._inputs = Batch(*(tensor.clone() for tensor in trainer.batches.get(0, 0)))
        self._loaded: Batch | None = None
        self._graphs: dict[tuple[int, int], _Graph] = {}  # by epoch and parity

    def reset(self) -> None:
        """Drop the graphs. They hold the addresses of the method's tensors, which any other work may rebind."""
        self._graphs.clear()

    def update(self, batch: Batch, epoch: int, index: int) -> None:
        if self.refusal or index == 0 or len(batch.labels) != len(self._inputs.labels):
            self.reset()
            self._trainer.update(batch, epoch, index)
            return
        if batch is not self._loaded:
            for fixed, tensor in zip(self._inputs, batch, strict=True):
                fixed.copy_(tensor)
            self._loaded = batch
        # Even if the capture sets a refusal, its graph is correct for this one update.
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
            # An operation that is illegal in a capture looks like a device fault, but its message says "capture".
            if "captur" not in error_summary(error):
                raise_if_device_failure(error)
            raise CaptureFailed(error_summary(error.__context__ or error)) from error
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
    """Copy each attribute that an update has reassigned into its old tensor, whose address the graph reads."""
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
