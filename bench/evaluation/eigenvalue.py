"""The dominant eigenvalue of the Hessian of cross-entropy in the input. Lower means a flatter loss."""

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from bench.evaluation.target import Target

MAX_ITERATIONS = 200
TOLERANCE = 1e-5
# A graph that is differentiated twice holds about this many times the activations.
SECOND_ORDER_MEMORY = 4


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
    target.tally.passes += 2 * len(images)
    # One start for all, so that an image's value does not depend on its place in the batch.
    direction = torch.randn(images.shape[1:], generator=torch.Generator().manual_seed(0)).to(images)
    direction = (direction / direction.norm()).expand_as(images)
    value = images.new_zeros(len(images))
    for _ in range(MAX_ITERATIONS):
        target.place.check_stop()
        target.tally.passes += 2 * len(images)  # back through the backward pass, then through the forward pass
        (product,) = torch.autograd.grad(gradient, images, direction, retain_graph=True)
        previous = value
        value = product.flatten(1).norm(dim=1)
        direction = product / value.clamp_min(torch.finfo(value.dtype).tiny).view(-1, 1, 1, 1)
        if not ((value - previous).abs() > TOLERANCE * value).any():
            break
    return value
