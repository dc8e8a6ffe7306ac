"""What a run has measured about itself so far. It is saved with the weights, so lost work never enters it."""

import math
from typing import Literal

from pydantic import BaseModel

from bench.core.precision import Precision
from bench.records.history import Epoch, Probe
from bench.records.specs import Slice

Probed = Literal["network", "average"]


class Ledger(BaseModel):
    code: str
    precision: Precision
    threads: int
    slices: list[Slice] = []
    history: list[Epoch] = []
    validation_seconds: float = 0
    warmup_seconds: float = 0
    best_epoch: int = 0
    best_accuracy: float = -1
    best_clean: float = -1
    losses: list[float] = []  # of the current epoch, like the next
    logged: dict[str, list[float]] = {}

    @property
    def train_seconds(self) -> float:
        return sum(part.train_seconds for part in self.slices)

    def add_steps(self, losses: list[float], logged: list[tuple[str, float]], seconds: float) -> None:
        self.losses += losses
        for name, value in logged:
            self.logged.setdefault(name, []).append(value)
        current = self.slices[-1]
        self.slices[-1] = current.model_copy(update={"train_seconds": current.train_seconds + seconds})

    def close_epoch(self, epoch: int, lr: float, probe: Probe | None, probed: Probed | None = None) -> None:
        means = {name: sum(values) / len(values) for name, values in self.logged.items()}
        self.history.append(
            Epoch(
                epoch=epoch,
                loss=sum(self.losses) / len(self.losses),
                lr=lr,
                train_seconds=round(self.train_seconds, 3),
                logged={name: mean if math.isfinite(mean) else None for name, mean in means.items()},
                probed=probed,
                **(probe._asdict() if probe else {}),
            )
        )
        self.losses = []
        self.logged = {}
