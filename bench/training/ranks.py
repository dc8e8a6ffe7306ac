"""How the leader of a team has the other processes train along with it. They keep no clock, and write nothing."""

from collections.abc import Callable
from typing import Literal

import torch
from torch.utils._pytree import tree_map_only

from bench.core.distributed import DistributedContext, is_lost_connection, with_deadline
from bench.core.precision import Precision
from bench.core.worker_context import WorkerContext
from bench.training.build import training_kernels
from bench.training.randomness import NoiseSource, generator_states, restore_generators
from bench.training.trainer import Trainer
from bench.training.warm_up import warm_up
from methods.core.registry import Entry

Order = Literal["advance", "drain", "leave"]


class Leader:
    """Steps a trainer, together with those of its team if it has one."""

    def __init__(self, trainer: Trainer, team: DistributedContext | None) -> None:
        self._trainer = trainer
        self._team = team

    def begin(self, precision: Precision) -> None:
        """Hand the others the trainer's state. The next thing to do is its warm-up, in which they take part."""
        if self._team:
            assert isinstance(self._trainer.noise, NoiseSource)
            self._team.broadcast_object((precision, torch.get_num_threads()))
            state = tree_map_only(torch.Tensor, torch.Tensor.cpu, self._trainer.state())
            self._team.broadcast_object((state, generator_states(self._trainer.noise)))

    def advance(self) -> None:
        self._tell("advance")
        self._trainer.advance()

    def drain(self) -> tuple[list[float], list[tuple[str, float]]]:
        self._tell("drain")
        return self._trainer.drain()

    def dismiss(self) -> None:
        """Let the others go. All is saved by now, so one that is gone neither fails the run nor delays a requeue."""
        if self._team:
            with_deadline(self._tell_to_leave)

    def _tell_to_leave(self) -> None:
        try:
            self._tell("leave")
        except RuntimeError as error:
            if not is_lost_connection(error):
                raise

    def _tell(self, order: Order) -> None:
        if self._team:
            self._team.broadcast_object(order)


def follow(build: Callable[[Precision], Trainer], entry: Entry, place: WorkerContext) -> None:
    """Do what the `Leader` of the place's team does, until it dismisses this process."""
    team = place.team
    assert team
    precision, threads = team.broadcast_object()
    torch.set_num_threads(threads)
    trainer = build(precision)
    assert isinstance(trainer.noise, NoiseSource)
    state, generators = team.broadcast_object()
    trainer.restore(state)
    restore_generators(generators, trainer.noise)
    del state
    with training_kernels(place.execution):
        warm_up(trainer, entry, graphs=False)
        while (order := team.broadcast_object()) != "leave":
            if order == "advance":
                trainer.advance()
            else:
                trainer.drain()
