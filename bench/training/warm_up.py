"""Getting a trainer ready, so that its timed steps hold no compilation and no choice of kernels."""

from bench.training.graphs.verification import try_graphs
from bench.training.trainer import Trainer
from bench.training.trainer_copy import TrainerCopy
from methods.core.registry import Entry


def warm_up(trainer: Trainer, entry: Entry, *, graphs: bool) -> str | None:
    """Leave the trainer's state as it is. If `graphs` are wanted, turn them on, or return why it stays eager."""
    # A CPU has no kernels to choose, and its steps are too slow to spare.
    if trainer.train.compile or trainer.example.is_cuda:
        rehearse(trainer)
    return try_graphs(trainer, allowed=entry.graphs) if graphs else None


def rehearse(trainer: Trainer) -> None:
    """Compile and pick kernels for every shape of batch."""
    bookmark = TrainerCopy(trainer)
    for index in (0, 1, -1):
        trainer.position = index % len(trainer.batches)
        trainer.advance()
    bookmark.restore()
