"""The L-infinity threat model on images in [0, 1]."""

from torch import Tensor


def to_pixel_range(images: Tensor) -> Tensor:
    """Clip to [0, 1]."""
    return images.clamp(0, 1)


def project(images: Tensor, centre: Tensor, eps: float) -> Tensor:
    """The nearest valid images within `eps` of `centre`."""
    return to_pixel_range(images.clamp(centre - eps, centre + eps))
