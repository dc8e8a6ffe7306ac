"""FGSM-GA: Andriushchenko and Flammarion, "Understanding and Improving Fast Adversarial Training", NeurIPS 2020.

This follows the official code. One constant gradient at the clean images serves both the attack and the penalty, the
random point is not clipped, and images with a zero gradient are left out of the mean. Pixels of exactly 0 or 1 keep
their whole gradient, as in the README's form of the penalty.
"""

import math
from types import MethodType

import torch
from pydantic import NonNegativeFloat
from torch import Tensor

from methods import Method, Step, register


def misalignment(first: Tensor, second: Tensor) -> Tensor:
    """Return one minus the cosine of each pair of rows, averaged over the pairs in which neither is zero, or else 0."""
    lengths = first.norm(dim=1) * second.norm(dim=1)
    # Lengths whose square underflows would overflow in the backward pass.
    defined = lengths > math.sqrt(torch.finfo(lengths.dtype).tiny)
    cosine = (first * second).sum(1) / lengths.where(defined, 1)
    return ((1 - cosine) * defined).sum() / defined.sum().clamp_min(1)


def loss_gradient(step: Step, images: Tensor) -> Tensor:
    """Return the attack loss's gradient in `images`, shaped (batch, pixels). It can be differentiated again."""
    images = images.detach().requires_grad_()
    return step.gradient(step.attack_loss(step.logits(images)), images, differentiable=True).flatten(1)


def fgsm(step: Step, gradient: Tensor) -> Tensor:
    """Return the clean images, moved by eps along the gradient's sign."""
    return step.project(step.images + step.eps * gradient.sign())


@register(
    "fgsm-ga",
    title="FGSM-GA",
    source="Andriushchenko and Flammarion, NeurIPS 2020",
    graphs=True,
    # The authors' weights grow exponentially up to eps 16/255. Beyond that they are held, as in ELLE's scripts.
    defaults={
        "norm=linf": lambda eps: {"weight": round(0.02 * 10 ** (min(255 * eps, 16) / 8), 3)},
        "data=svhn": lambda eps: {"weight": round(1.5625 * 1.6 ** (min(255 * eps, 16) / 8), 3)},
    },
    search={"weight": (0.02, 10)},
)
class FGSMGA(Method):
    """FGSM, with a penalty on the angle between the input gradients at an image and at a random point (GradAlign)."""

    weight: NonNegativeFloat = 0.2

    def perturb(self, step: Step) -> Tensor:
        return fgsm(step, step.input_gradient(step.images, "train"))

    def loss(self, step: Step) -> Tensor:
        gradient = step.input_gradient(step.images, "train")
        # The attack reuses this gradient, unless a subclass or AWP has replaced `perturb`.
        is_fgsm = self.perturb == MethodType(FGSMGA.perturb, self)
        adversarial = fgsm(step, gradient) if is_fgsm else self.perturb(step).detach()
        objective = step.objective(step.logits(adversarial))
        nearby = step.images + step.noise.uniform(step.eps)
        penalty = misalignment(gradient.flatten(1), loss_gradient(step, nearby))
        step.log(misalignment=penalty)
        return objective + self.weight * penalty
