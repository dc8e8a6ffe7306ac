"""The L-infinity threat model on images in [0, 1]."""

from torch import Tensor


def to_pixel_range(images: Tensor) -> Tensor:
    """Return a copy of the images with every value clipped to [0, 1].

    Args:
        images: A floating-point tensor of any shape, in pixel units.
    """
    return images.clamp(0, 1)


def project(images: Tensor, centre: Tensor, eps: float) -> Tensor:
    """Return the nearest images in [0, 1] that are within `eps` of `centre` in every pixel."""
    return to_pixel_range(images.clamp(centre - eps, centre + eps))
