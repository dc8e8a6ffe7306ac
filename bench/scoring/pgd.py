"""Projected gradient descent on cross-entropy (Madry et al., ICLR 2018). Images are in [0, 1]."""

from collections.abc import Iterator
from itertools import islice

import torch
from torch import Tensor

from bench.scoring.target import Target
from methods.core.threat import to_pixel_range


def ascend(
    target: Target, images: Tensor, labels: Tensor, eps: float | Tensor, start: Tensor, steps: int, step: float
) -> Tensor:
    """The last iterate of `steps` projected sign steps of `step` times eps."""
    lowest, highest = to_pixel_range(images - eps), to_pixel_range(images + eps)
    current = start.clamp(lowest, highest)
    for _ in range(steps):
        ascent = target.loss_gradient(current, labels).sign_().nan_to_num_()
        current = current.add_(ascent.mul_(step * eps)).clamp_(lowest, highest)
    return current


def random_starts(images: Tensor, eps: float, seed: int) -> Iterator[Tensor]:
    """Drawn for all images and on the CPU, so that an image's start depends on neither the model nor the device."""
    generator = torch.Generator().manual_seed(seed)
    while True:
        yield images + eps * (2 * torch.rand(images.shape, generator=generator).to(images) - 1)


def pgd(
    target: Target, images: Tensor, labels: Tensor, eps: float, seed: int, *, steps: int, restarts: int, step: float
) -> Tensor:
    """For each image, the end of the first restart that fools the model. A broken image is not attacked again."""
    found, standing = images.clone(), target.judge(images) == labels
    for start in islice(random_starts(images, eps, seed), restarts):
        if not standing.any():
            break
        found[standing] = ascend(target, images[standing], labels[standing], eps, start[standing], steps, step)
        standing[standing.clone()] = target.judge(found[standing]) == labels[standing]
    return found


def bim(target: Target, images: Tensor, labels: Tensor, eps: float, _seed: int, *, steps: int, step: float) -> Tensor:
    """With no random start (Kurakin et al., 2017). Small steps get further this way."""
    return ascend(target, images, labels, eps, images, steps, step)
