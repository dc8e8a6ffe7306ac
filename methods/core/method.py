"""The plug-in contract."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, Literal, get_origin, get_type_hints

import torch
from pydantic import Field
from torch import Tensor, nn

from methods.core.noise import Noise
from methods.core.step import Step
from methods.core.threat import BALLS, Ball, Norm

# The type of a setting from 0 to 1.
Share = Annotated[float, Field(ge=0, le=1)]


@dataclass(frozen=True, kw_only=True)
class Setup:
    """What a method needs in order to make its state. `Method.prepare` is given one.

    Attributes:
        samples: The number of training images. `Step.indices` are below it.
        batch_size: The number of images in a full batch. An epoch's last batch may have fewer.
        image_shape: The (channels, height, width) of one image.
        classes: The number of classes, and so of logits for each image.
        features: The width of `Step.features`, or None if the network does not end in a linear layer.
        eps: The threat's radius in pixel units.
        noise: The method's random numbers. A draw is shaped as a full batch unless it is given a shape.
        device: The device that the batches are on.
        dtype: The floating-point type of the images.
        padding: The pixels that are added on each side of an image before it is cropped.
        lr_drops: The epochs that begin at a lower learning rate. Only a step schedule has any.
    """

    samples: int
    batch_size: int
    image_shape: tuple[int, ...]
    classes: int
    features: int | None
    eps: float
    noise: Noise
    device: torch.device
    dtype: torch.dtype
    padding: int = 0
    lr_drops: tuple[int, ...] = ()
    _norm: Norm = "linf"
    _own_result: Callable[[], nn.Module] | None = None

    @property
    def ball(self) -> Ball:
        """The threat, as in `Step.ball`."""
        return BALLS[self._norm](self.eps)

    @property
    def frame_shape(self) -> tuple[int, ...]:
        """The (channels, height, width) of an image with its padding. See `Step.crops`."""
        channels, height, width = self.image_shape
        return channels, height + 2 * self.padding, width + 2 * self.padding

    def own_result(self) -> nn.Module:
        """Return a copy of the network, which is validated, selected and scored in place of the trained one.

        The method keeps it up to date, as with `Step.blend`. The protocol's weight averaging is then left out.
        """
        assert self._own_result is not None
        return self._own_result()

    def zeros(self, *shape: int) -> Tensor:
        """Return a tensor of zeros on the run's device, of the images' floating-point type.

        Args:
            *shape: The size of each dimension. With none, the tensor is a scalar.
        """
        return torch.zeros(shape, device=self.device, dtype=self.dtype)


class Method:
    """A training algorithm.

    A subclass overrides at least one of three hooks. By default `update` calls `loss`, and `loss` calls `perturb`.
    Override `perturb` to choose the attack, `loss` to choose the loss too, or `update` to control the whole update.

    Annotated class attributes are the method's settings, with sizes in units of eps. Whatever else it assigns to
    `self` is its state, which is saved and restored with the run.

    Args:
        **settings: Values for any of the settings, by name. The others keep their defaults.
    """

    # Where a QUB row's clean forward pass goes. It moves BatchNorm's statistics, so its place matters.
    clean_forward: ClassVar[Literal["first", "last"]] = "first"
    # The accuracy that picks the best checkpoint.
    selects_on: ClassVar[Literal["robust", "clean"]] = "robust"
    # Whether an epoch's last batch is left out if it has fewer images than the others.
    skips_short_batch: ClassVar[bool] = False
    # Whether its first epochs do less work than the rest. It is then timed and checked in the middle of a run.
    starts_lighter: ClassVar[bool] = False
    # Whether a method with `replays` stops part of the way through its last pass over the data, so that it makes
    # exactly `train.epochs` epochs' worth of updates. Otherwise the number of passes is rounded down.
    ends_with_partial_pass: ClassVar[bool] = False
    # A method turns either of these into a setting by annotating it.
    steps = 1  # of the attack: the table's Step column
    replays = 1  # updates on each batch; the passes over the data are divided by it

    def __init__(self, **settings: Any) -> None:
        if unknown := settings.keys() - setting_types(type(self)).keys():
            raise TypeError(f"{type(self).__name__} has no setting {min(unknown)!r}")
        vars(self).update(settings)

    def prepare(self, setup: Setup) -> None:
        """Make the method's state and assign it to `self`, before the first step.

        A resumed run calls this too, and then puts the saved state in place of the new one.

        Args:
            setup: The run's sizes, eps, device and random numbers.
        """

    def perturb(self, step: Step) -> Tensor:
        """Return the adversarial images to train on, shaped as `step.images`.

        They are used as they are. To keep them within eps and in [0, 1], pass them through `step.project`.

        Args:
            step: The batch, and the network to attack.
        """
        raise NotImplementedError(f"{type(self).__name__} must define perturb, loss or update")

    def loss(self, step: Step) -> Tensor:
        """Return the scalar to minimise. By default it is the row's objective on the images from `perturb`.

        Args:
            step: The batch, and the network to train.
        """
        adversarial = self.perturb(step).detach()
        return step.objective(step.logits(adversarial))

    def update(self, step: Step) -> None:
        """Update the weights and the method's state, once. An override must call `step.descend`.

        Args:
            step: The batch, and the network to train.
        """
        step.descend(self.loss(step))

    def caveat(self, eps: float) -> str | None:
        """Return a warning about these settings at this eps, or None. It is shown at launch and under the table.

        Args:
            eps: The protocol's radius in pixel units.
        """
        return None


def setting_types(method: type[Method]) -> dict[str, Any]:
    """Return the names and types of a method's settings."""
    hints = get_type_hints(method, include_extras=True)
    return {name: hint for name, hint in hints.items() if ClassVar not in (hint, get_origin(hint))}
