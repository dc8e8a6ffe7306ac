"""The threat: a ball of some norm around each image, within the pixel range [0, 1].

Every operation takes tensors shaped (batch, channels, height, width), and treats each image on its own.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar, Literal

import torch
from torch import Tensor

from methods.core.noise import Noise

Norm = Literal["linf", "l2"]

# Added to a length that is too long, so that rounding leaves the result inside the ball. `torch.renorm` does the same.
L2_MARGIN = 1e-7


def to_pixel_range(images: Tensor) -> Tensor:
    """Return a copy of the images with every value clipped to [0, 1].

    Args:
        images: A floating-point tensor of any shape, in pixel units.
    """
    return images.clamp(0, 1)


def per_image(values: Tensor) -> Tensor:
    """Return one value for each image, shaped (batch,), in a shape that spreads it over that image's pixels."""
    return values.view(-1, 1, 1, 1)


def project(images: Tensor, centre: Tensor, eps: float) -> Tensor:
    """Return the nearest images in [0, 1] that are within `eps` of `centre` in every pixel."""
    return to_pixel_range(images.clamp(centre - eps, centre + eps))


@dataclass(frozen=True)
class Ball(ABC):
    """The perturbations that an attacker may make.

    Attributes:
        eps: The radius, in pixel units.
        norm: "linf" or "l2".
    """

    eps: float
    norm: ClassVar[Norm]

    @abstractmethod
    def draw(self, noise: Noise) -> Tensor:
        """Return a random perturbation within the ball for each image, in the usual shape of `noise`."""

    @abstractmethod
    def steepest(self, gradient: Tensor) -> Tensor:
        """Return the step of size 1 that gains most along each image's gradient. A zero gradient gives no step."""

    @abstractmethod
    def project(self, images: Tensor, centre: Tensor) -> Tensor:
        """Return the images, moved to the nearest point of the ball around `centre` and then clipped to [0, 1]."""

    @abstractmethod
    def measure(self, perturbation: Tensor) -> Tensor:
        """Return the size of each image's perturbation in the ball's norm, shaped (batch,)."""


class LinfBall(Ball):
    """No pixel changes by more than eps."""

    norm = "linf"

    def draw(self, noise: Noise) -> Tensor:
        return noise.uniform(self.eps)

    def steepest(self, gradient: Tensor) -> Tensor:
        return gradient.sign()

    def project(self, images: Tensor, centre: Tensor) -> Tensor:
        return project(images, centre, self.eps)

    def measure(self, perturbation: Tensor) -> Tensor:
        return perturbation.flatten(1).abs().amax(1)


class L2Ball(Ball):
    """An image moves by at most eps in Euclidean distance."""

    norm = "l2"

    def draw(self, noise: Noise) -> Tensor:
        # The radius is uniform, as in Rice et al. (ICML 2020). A point uniform in volume would be near the surface.
        direction = self.steepest(noise.normal(1))
        radius = self.eps * noise.unit((len(direction),))
        return per_image(radius) * direction

    def steepest(self, gradient: Tensor) -> Tensor:
        tiny = torch.finfo(gradient.dtype).tiny
        # Scaled first, since the squares of a confident network's gradient underflow.
        largest = gradient.flatten(1).abs().amax(1)
        scaled = gradient / per_image(largest.clamp_min(tiny))
        return scaled / per_image(self.measure(scaled).clamp_min(tiny))

    def project(self, images: Tensor, centre: Tensor) -> Tensor:
        perturbation = images - centre
        length = per_image(self.measure(perturbation))
        shortened = centre + perturbation * (self.eps / (length + L2_MARGIN))
        return to_pixel_range(torch.where(length > self.eps, shortened, images))

    def measure(self, perturbation: Tensor) -> Tensor:
        return perturbation.flatten(1).norm(dim=1)


BALLS: dict[Norm, type[LinfBall | L2Ball]] = {"linf": LinfBall, "l2": L2Ball}
