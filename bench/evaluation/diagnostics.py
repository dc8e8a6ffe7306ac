"""Per-image diagnostics, which measure.py lists by column. Both use plain cross-entropy.

The dominant eigenvalue is that of the Hessian in the input, and lower is flatter. Adversarial sparsity (Olivier and
Raj, ICML 2023) is for L-infinity, and higher is more robust.
"""

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from bench.evaluation.attacks.pgd import ascend, pgd
from bench.evaluation.target import Target
from methods.core.threat import LinfBall, to_pixel_range

MAX_ITERATIONS = 200
TOLERANCE = 1e-5
# A graph that is differentiated twice holds about this many times the activations.
SECOND_ORDER_MEMORY = 4
TRIALS = 64  # random corners of the ball for each image
ROUNDS = 12  # of the binary search
STEPS = 20  # of each PGD
STEP = 0.25  # in units of eps


def eigenvalue(target: Target, images: Tensor, labels: Tensor, _eps: float, _seed: int) -> tuple[Tensor, Tensor]:
    """Return which images are classified correctly, and each image's dominant eigenvalue, both shaped (n,)."""
    return target.judge(images) == labels, dominant_eigenvalues(target, images, labels)


def dominant_eigenvalues(target: Target, images: Tensor, labels: Tensor) -> Tensor:
    """Return the largest absolute eigenvalue of each image's Hessian, shaped (n,)."""
    size = max(1, target.call_size // SECOND_ORDER_MEMORY)
    parts = zip(images.split(size), labels.split(size), strict=True)
    with sdpa_kernel(SDPBackend.MATH):  # fused attention has no second derivative
        return torch.cat([_power_iteration(target, *part) for part in parts])


@torch.enable_grad()
def _power_iteration(target: Target, images: Tensor, labels: Tensor) -> Tensor:
    """Return the eigenvalues. In eval mode images do not interact, so one Hessian-vector product serves them all."""
    images = images.detach().requires_grad_()
    loss = functional.cross_entropy(target.model(images), labels, reduction="sum")
    (gradient,) = torch.autograd.grad(loss, images, create_graph=True)
    target.counter.passes += 2 * len(images)
    # One start for all, so that an image's value does not depend on its position in the batch.
    direction = torch.randn(images.shape[1:], generator=torch.Generator().manual_seed(0)).to(images)
    direction = (direction / direction.norm()).expand_as(images)
    value = images.new_zeros(len(images))
    for _ in range(MAX_ITERATIONS):
        target.worker.check_stop()
        target.counter.passes += 2 * len(images)  # back through the backward pass, then through the forward pass
        (product,) = torch.autograd.grad(gradient, images, direction, retain_graph=True)
        previous = value
        value = product.flatten(1).norm(dim=1)
        direction = product / value.clamp_min(torch.finfo(value.dtype).tiny).view(-1, 1, 1, 1)
        if not ((value - previous).abs() > TOLERANCE * value).any():
            break
    return value


def adversarial_sparsity(
    target: Target, images: Tensor, labels: Tensor, eps: float, seed: int, trials: int = TRIALS
) -> tuple[Tensor, Tensor]:
    """Return which images resist unrestricted PGD, and each image's sparsity, both shaped (n,).

    The sparsity is the mean of `fewest_free_pixels` over `trials` random corners. It is NaN for an image that
    resists, or that is wrong when clean.
    """
    correct = target.judge(images) == labels
    attacked = pgd(target, images, labels, LinfBall(eps), seed, steps=STEPS, restarts=1, step=STEP)
    robust = correct & (target.judge(attacked) == labels)
    values = images.new_full((len(images),), torch.nan)
    for index in (correct & ~robust).nonzero().flatten().tolist():
        # The same corners and orders for an image, whatever the model.
        generator = torch.Generator().manual_seed(seed * 2**16 + index)
        signs, order = torch.rand(2, trials, images[index].numel(), generator=generator).to(images)
        corners = (signs >= 0.5).to(images).mul(2).sub(1).view(trials, *images.shape[1:])
        ranks = order.argsort(1).view_as(corners)
        values[index] = fewest_free_pixels(target, images[index], labels[index], eps, corners, ranks).to(images).mean()
    return robust, values


def fewest_free_pixels(
    target: Target, image: Tensor, label: Tensor, eps: float, corners: Tensor, ranks: Tensor
) -> Tensor:
    """Return, for each corner of the ball, how many coordinates PGD must be free to move to fool the model.

    Args:
        target: The model.
        image: One image, shaped (channels, height, width), in [0, 1].
        label: Its true class, a scalar.
        eps: The radius in pixel units.
        corners: Signs, -1 or 1, shaped (trials, channels, height, width).
        ranks: The order in which coordinates are freed, from 0, shaped as `corners`.
    """
    images = image.expand_as(corners)
    labels = label.expand(len(corners))
    start = to_pixel_range(image + eps * corners)
    low = torch.zeros_like(labels)
    high = torch.full_like(labels, image.numel())
    for _ in range(ROUNDS):
        if (low >= high).all():
            break
        middle = (low + high) // 2
        free = ranks < middle.view(-1, 1, 1, 1)
        found = ascend(target, images, labels, LinfBall(eps), start, STEPS, STEP, free=free)
        broken = target.judge(found) != labels
        low = low.where(broken, middle + 1)
        high = middle.where(broken, high)
    return high
