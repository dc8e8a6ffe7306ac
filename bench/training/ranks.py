"""Keeping the ranks of one run in step. Rank 0 broadcasts commands, and only rank 0 keeps time and writes files."""

import io
from collections.abc import Callable
from typing import Literal

import torch

from bench.core.distributed import DistributedContext, is_lost_connection, with_deadline
from bench.core.precision import Precision
from bench.core.worker_context import WorkerContext
from bench.training.build import training_kernels, warm_up
from bench.training.randomness import generator_states, restore_generators
from bench.training.trainer import Trainer
from methods.core.registry import Entry

Command = Literal["advance", "drain", "leave"]


class RankZero:
    """Steps a trainer, and has the other ranks step theirs if there is a process group."""

    def __init__(self, trainer: Trainer, group: DistributedContext | None) -> None:
        self._trainer = trainer
        self._group = group

    def broadcast_state(self, precision: Precision) -> None:
        """Send the trainer's state to the other ranks. Call `warm_up` next, since they do."""
        if self._group:
            self._group.broadcast_object((precision, torch.get_num_threads()))
            saved = io.BytesIO()
            torch.save((self._trainer.state(), generator_states(self._trainer.noise)), saved)
            self._group.broadcast_object(saved.getvalue())

    def advance(self) -> None:
        self._send("advance")
        self._trainer.advance()

    def drain(self) -> tuple[list[float], list[tuple[str, float]]]:
        self._send("drain")
        return self._trainer.drain()

    def release(self) -> None:
        """Tell the other ranks to leave. All is saved by now, so a dead rank must not fail or delay the run."""
        if self._group:
            with_deadline(self._send_leave)

    def _send_leave(self) -> None:
        try:
            self._send("leave")
        except RuntimeError as error:
            if not is_lost_connection(error):
                raise

    def _send(self, command: Command) -> None:
        if self._group:
            self._group.broadcast_object(command)


def follow(build: Callable[[Precision], Trainer], entry: Entry, worker: WorkerContext) -> None:
    """Build a trainer with rank 0's state, and run rank 0's commands until it says to leave."""
    group = worker.process_group
    assert group
    precision, threads = group.broadcast_object()
    torch.set_num_threads(threads)
    trainer = build(precision)
    state, generators = torch.load(io.BytesIO(group.broadcast_object()), "cpu", weights_only=True)
    trainer.restore(state)
    restore_generators(generators, trainer.noise)
    del state
    with training_kernels(worker.execution):
        warm_up(trainer, entry, graphs=False)
        while (command := group.broadcast_object()) != "leave":
            if command == "advance":
                trainer.advance()
            else:
                trainer.drain()
