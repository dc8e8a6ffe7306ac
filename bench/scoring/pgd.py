"""Projected gradient descent (Madry et al., ICLR 2018). Images are in [0, 1]."""

from collections.abc import Iterator
from itertools import islice

import torch
from torch import Tensor

from bench.scoring.target import Loss, Target, cross_entropy
from methods.core.threat import to_pixel_range

# An image that is back where it was this many steps ago has a cycle of 1, 2 or 4 steps, which nearly all cycles have.
PERIOD = 4
# Each new batch size costs a GPU new kernel plans, so images are dropped only this share at a time or more.
MIN_DROPPED_SHARE = 1 / 16


def ascend(
    target: Target,
    images: Tensor,
    labels: Tensor,
    eps: float | Tensor,
    start: Tensor,
    steps: int,
    step: float,
    loss: Loss = cross_entropy,
) -> Tensor:
    """Return the last iterate of projected sign steps up the loss, shaped as `images`.

    An image in a cycle takes no more steps once those that are left would only bring it back to where it is
    (arXiv 2503.19347).

    Args:
        target: The model.
        images: The centres of the balls, shaped (n, channels, height, width), in [0, 1].
        labels: Their true classes, shaped (n,).
        eps: The radius, for all pixels or shaped as `images`.
        start: The first iterate, shaped as `images`. It is projected first.
        steps: How many steps to take.
        step: The length of each, in units of eps.
        loss: What the steps raise.
    """
    lowest = to_pixel_range(images - eps)
    highest = to_pixel_range(images + eps)
    stride = step * eps
    current = start.clamp(lowest, highest)
    found = torch.empty_like(current)
    active = torch.arange(len(images), device=images.device)
    earlier = None
    for left in range(steps, 0, -1):
        if left % PERIOD == 0:
            moving = None if earlier is None else (current != earlier).flatten(1).any(1)
            if moving is not None and int((~moving).sum()) >= MIN_DROPPED_SHARE * len(active):
                found[active] = current
                active, current, labels, lowest, highest = (
                    tensor[moving] for tensor in (active, current, labels, lowest, highest)
                )
                stride = stride[moving] if isinstance(stride, Tensor) else stride
                if not len(active):
                    break
            earlier = current.clone()
        ascent = target.loss_gradient(current, labels, loss).sign_().nan_to_num_()
        current.add_(ascent.mul_(stride)).clamp_(lowest, highest)
    found[active] = current
    return found


def random_starts(images: Tensor, eps: float, seed: int) -> Iterator[Tensor]:
    """Yield one uniform point in each image's ball after another, shaped as `images` and not clipped.

    They are drawn for all images and on the CPU, so that an image's start depends on neither the model nor the device.
    """
    generator = torch.Generator().manual_seed(seed)
    while True:
        unit = torch.rand(images.shape, generator=generator).to(images)
        yield images + eps * (2 * unit - 1)


def pgd(
    target: Target,
    images: Tensor,
    labels: Tensor,
    eps: float,
    seed: int,
    *,
    steps: int,
    restarts: int,
    step: float,
    loss: Loss = cross_entropy,
) -> Tensor:
    """Return, for each image, the end of the first restart that fools the model, or else of the last one.

    A broken image is not attacked again, and one that is wrong when clean is returned as it is. `seed` fixes the
    random starts, and the other arguments are those of `ascend`.
    """
    found = images.clone()
    standing = target.judge(images) == labels
    for start in islice(random_starts(images, eps, seed), restarts):
        if not standing.any():
            break
        found[standing] = ascend(target, images[standing], labels[standing], eps, start[standing], steps, step, loss)
        standing[standing.clone()] = target.judge(found[standing]) == labels[standing]
    return found


def bim(target: Target, images: Tensor, labels: Tensor, eps: float, _seed: int, *, steps: int, step: float) -> Tensor:
    """Return the end of PGD with no random start (Kurakin et al., 2017). Small steps get further this way."""
    return ascend(target, images, labels, eps, images, steps, step)


def one_step(images: Tensor, gradient: Tensor, eps: float) -> Tensor:
    """Return FGSM's images (Goodfellow et al., ICLR 2015), given the gradient of the loss at the clean ones."""
    return to_pixel_range(images + eps * gradient.sign().nan_to_num())
