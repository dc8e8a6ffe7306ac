"""The plug-in contract."""

from dataclasses import dataclass
from typing import Any, ClassVar, Literal, get_origin, get_type_hints

import torch
from torch import Tensor

from methods.core.noise import Noise
from methods.core.step import Step


@dataclass(frozen=True, kw_only=True)
class Setup:
    """What a method needs in order to make its state."""

    samples: int
    batch_size: int
    image_shape: tuple[int, ...]
    classes: int
    features: int | None  # the width of `Step.features`; None if the network does not end in a linear layer
    eps: float
    noise: Noise
    device: torch.device
    dtype: torch.dtype

    def zeros(self, *shape: int) -> Tensor:
        return torch.zeros(shape, device=self.device, dtype=self.dtype)


class Method:
    """A training algorithm. Override `perturb`; for more control `loss`; for all of it `update`.

    Annotated class attributes are the method's settings, with sizes in units of eps. Whatever else it assigns to
    `self` is its state, which is saved and restored with the run.
    """

    # Where a QUB row's clean forward pass goes. It moves BatchNorm's statistics, so its place matters.
    clean_forward: ClassVar[Literal["first", "last"]] = "first"
    # The accuracy that picks the best checkpoint.
    selects_on: ClassVar[Literal["robust", "clean"]] = "robust"
    # A method turns either of these into a setting by annotating it.
    steps = 1  # of the attack: the table's Step column
    replays = 1  # updates on each batch; the passes over the data are divided by it

    def __init__(self, **settings: Any) -> None:
        if unknown := settings.keys() - setting_types(type(self)).keys():
            raise TypeError(f"{type(self).__name__} has no setting {min(unknown)!r}")
        vars(self).update(settings)

    def prepare(self, setup: Setup) -> None:
        """Make the method's state, before the first step."""

    def perturb(self, step: Step) -> Tensor:
        """The adversarial images to train on."""
        raise NotImplementedError(f"{type(self).__name__} must define perturb, loss or update")

    def loss(self, step: Step) -> Tensor:
        """The scalar to minimise."""
        return step.objective(step.logits(self.perturb(step).detach()))

    def update(self, step: Step) -> None:
        """One update of the weights, and of the method's state."""
        step.descend(self.loss(step))

    def caveat(self, eps: float) -> str | None:
        """A reason to doubt these settings at this eps. It is shown at launch and under the table."""
        return None


def setting_types(method: type[Method]) -> dict[str, Any]:
    """The names and types of a method's settings."""
    hints = get_type_hints(method, include_extras=True)
    return {name: hint for name, hint in hints.items() if ClassVar not in (hint, get_origin(hint))}
