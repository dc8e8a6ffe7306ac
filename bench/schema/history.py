"""What a run records of each epoch, and when that amounts to a collapse."""

from collections.abc import Sequence
from typing import Annotated, Literal, NamedTuple

from bench.schema.storage import Later, Part, Record

# A run collapses when its PGD10 probe falls below this share of its peak, or of its FGSM probe, by this many points.
COLLAPSED_SHARE = 1 / 3
POINTS_BELOW_PEAK = 10
POINTS_BELOW_FGSM = 30
# It has recovered only above this share of both, so that a wobble around the first line does not move the epoch.
RECOVERED_SHARE = 1 / 2


class Probe(NamedTuple):
    """What a probe finds. Accuracies are in percent, and the rest are means over images."""

    clean: float
    fgsm: float
    robust: float  # under PGD10
    gradient_norm: float | None  # L2, of the cross-entropy's gradient in the clean image
    gradient_alignment: float | None  # its cosine with the gradient at a random point of the ball


class Epoch(Part):
    """One epoch of training. The fields of a `Probe` are None if there was none after it."""

    epoch: int
    loss: float
    lr: float
    train_seconds: float  # so far
    clean: float | None = None
    robust: float | None = None
    logged: dict[str, float | None] = {}
    fgsm: Annotated[float | None, Later()] = None
    gradient_norm: Annotated[float | None, Later()] = None
    gradient_alignment: Annotated[float | None, Later()] = None
    # Where the network and its average compete: the one that did better, and that the probe's numbers are of.
    probed: Annotated[Literal["network", "average"] | None, Later()] = None

    @property
    def values(self) -> dict[str, float | None]:
        """All its numbers by name. A logged value that has the name of another number is called logged.NAME."""
        own = {name: getattr(self, name) for name in ("epoch", "loss", "lr", "train_seconds", *Probe._fields)}
        return own | {f"logged.{name}" if name in own else name: value for name, value in self.logged.items()}

    @property
    def accuracies(self) -> str:
        """The probe's accuracies in words, or nothing if there was no probe."""
        named = {"clean": self.clean, "FGSM": self.fgsm, "PGD10": self.robust}
        return ", ".join(f"{name} {value:.1f}" for name, value in named.items() if value is not None)


class History(Record):
    """The epochs so far of a run that has not ended. Afterwards they are in its `Training`."""

    epochs: list[Epoch]


def probes_since_collapse(history: Sequence[Epoch]) -> list[Epoch]:
    """Return the probed epochs from the one at which the run fell and did not recover, or none if there is none."""
    peak = 0.0
    fallen: list[Epoch] = []
    for epoch in history:
        if epoch.robust is None:
            continue
        peak = max(peak, epoch.robust)
        fgsm = epoch.fgsm or 0
        if epoch.robust > RECOVERED_SHARE * max(peak, fgsm):
            fallen = []
        elif (
            fallen
            or _is_far_below(epoch.robust, peak, POINTS_BELOW_PEAK)
            or _is_far_below(epoch.robust, fgsm, POINTS_BELOW_FGSM)
        ):
            fallen.append(epoch)
    return fallen


def _is_far_below(accuracy: float, level: float, points: float) -> bool:
    return accuracy < COLLAPSED_SHARE * level and level - accuracy >= points
