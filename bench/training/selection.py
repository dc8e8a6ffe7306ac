"""Choosing the checkpoint to keep, from the probes after each epoch."""

from collections.abc import Callable
from dataclasses import dataclass

from torch import nn

from bench.core.config import Select
from bench.records.history import Validation
from bench.training.train_state import Probed, TrainState
from bench.training.trainer import Trainer


@dataclass(frozen=True)
class Candidate:
    name: Probed | None  # None if it has no rival
    model: nn.Module
    probe: Validation
    accuracy: float  # the one that its method selects on

    def beats(self, ledger: TrainState, select: Select) -> bool:
        """Return whether it replaces the best checkpoint so far."""
        if self.accuracy == ledger.best_accuracy:
            return select.ties == "clean" and self.probe.clean > ledger.best_clean
        return self.accuracy > ledger.best_accuracy


def best_candidate(trainer: Trainer, select: Select, probe: Callable[[nn.Module], Validation]) -> Candidate:
    """Probe the trainer's result. If the network competes with its average, return the better, or on a tie itself."""

    def probed(name: Probed | None, model: nn.Module) -> Candidate:
        found = probe(model)
        return Candidate(name, model, found, found.clean if trainer.method.selects_on == "clean" else found.robust)

    if not (select.network_competes and trainer.has_average and select.rule != "last"):
        return probed(None, trainer.result)
    network = probed("network", trainer.learner.model)
    average = probed("average", trainer.result)
    return average if average.accuracy > network.accuracy else network
