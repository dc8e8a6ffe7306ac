"""What a run records of each epoch, and how catastrophic overfitting is detected in it."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

from bench.records.storage import Record, RecordPart


class _Threshold(NamedTuple):
    """How far PGD10 validation accuracy must fall below a reference level to count as catastrophic overfitting.

    Recovery needs a higher share, so that noise around the threshold does not move the reported epoch.
    """

    fallen_share: float
    points: float
    recovered_share: float

    def has_fallen(self, accuracy: float, level: float) -> bool:
        return accuracy < self.fallen_share * level and level - accuracy >= self.points

    def has_recovered(self, accuracy: float, level: float) -> bool:
        return accuracy > self.recovered_share * level


BELOW_PEAK = _Threshold(fallen_share=1 / 3, points=10, recovered_share=1 / 2)
# For a run that overfits before it has a peak to fall from.
BELOW_FGSM = _Threshold(fallen_share=1 / 10, points=30, recovered_share=1 / 5)


class Validation(NamedTuple):
    """The result of a validation pass. Accuracies are in percent, and the rest are means over images."""

    clean: float
    fgsm: float
    robust: float  # under PGD10
    gradient_norm: float | None  # L2, of the cross-entropy's gradient in the clean image
    gradient_alignment: float | None  # its cosine with the gradient at a random point of the ball


class Epoch(RecordPart):
    """One epoch of training. The fields of a `Validation` are None if there was none after it."""

    epoch: int
    loss: float
    lr: float
    train_seconds: float  # so far
    clean: float | None = None
    robust: float | None = None
    logged: dict[str, float | None] = {}
    fgsm: float | None = None
    gradient_norm: float | None = None
    gradient_alignment: float | None = None
    # With select.network_competes: which of the two did better. The validation numbers are its own.
    probed: Literal["network", "average"] | None = None

    @property
    def values(self) -> dict[str, float | None]:
        """All its numbers by name. A logged value that has the name of another number is called logged.NAME."""
        own = {name: getattr(self, name) for name in ("epoch", "loss", "lr", "train_seconds", *Validation._fields)}
        return own | {f"logged.{name}" if name in own else name: value for name, value in self.logged.items()}

    @property
    def accuracies(self) -> str:
        """The validation accuracies as text, which is empty if there was no validation."""
        named = {"clean": self.clean, "FGSM": self.fgsm, "PGD10": self.robust}
        return ", ".join(f"{name} {value:.1f}" for name, value in named.items() if value is not None)


class History(Record):
    """The epochs so far of a run that has not ended. Afterwards they are in its `Training`."""

    epochs: list[Epoch]


def validations_since_overfitting(history: Sequence[Epoch]) -> list[Epoch]:
    """Return the validated epochs since the run overfit catastrophically, or none if it has not or has recovered."""
    peak = 0.0
    fallen: list[Epoch] = []
    for epoch in history:
        if epoch.robust is None:
            continue
        peak = max(peak, epoch.robust)
        levels = {BELOW_PEAK: peak, BELOW_FGSM: epoch.fgsm or 0}
        if all(threshold.has_recovered(epoch.robust, level) for threshold, level in levels.items()):
            fallen = []
        elif fallen or any(threshold.has_fallen(epoch.robust, level) for threshold, level in levels.items()):
            fallen.append(epoch)
    return fallen
