"""Projected gradient descent on cross-entropy (Madry et al., ICLR 2018). Images are in [0, 1]."""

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


def pgd(
    target: Target, images: Tensor, labels: Tensor, eps: float, seed: int, *, steps: int, restarts: int, step: float
) -> Tensor:
    """Each image's first last iterate that fools the model. A broken image is not attacked again."""
    generator = torch.Generator().manual_seed(seed)
    found, standing = images.clone(), target.judge(images) == labels
    for _ in range(restarts):
        # Drawn for all images and on the CPU, so that an image's start depends on neither its neighbours nor the device.
        noise = torch.rand(images.shape, generator=generator).to(images)
        if not standing.any():
            break
        clean, truth = images[standing], labels[standing]
        found[standing] = ascend(target, clean, truth, eps, clean + eps * (2 * noise[standing] - 1), steps, step)
        standing[standing.clone()] = target.judge(found[standing]) == truth
    return found
