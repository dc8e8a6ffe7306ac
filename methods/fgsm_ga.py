"""FGSM-GA: Andriushchenko and Flammarion, "Understanding and Improving Fast Adversarial Training", NeurIPS 2020.

Table 1's version attacks in eval mode, clips the random point, and differentiates through both gradients, where the
official code detaches the clean one. Images with a zero gradient are left out of the mean, as in the official code.
"""

import math

import torch
from pydantic import NonNegativeFloat
from torch import Tensor

from methods import Method, Step, register, to_pixel_range


def misalignment(first: Tensor, second: Tensor) -> Tensor:
    """Return one minus the cosine of each pair of rows, averaged over the pairs that have one; 0 if none has."""
    lengths = first.norm(dim=1) * second.norm(dim=1)
    # Lengths whose square underflows would overflow in the backward pass.
    defined = lengths > math.sqrt(torch.finfo(lengths.dtype).tiny)
    cosine = (first * second).sum(1) / lengths.where(defined, 1)
    return ((1 - cosine) * defined).sum() / defined.sum().clamp_min(1)


def loss_gradient(step: Step, images: Tensor) -> Tensor:
    """Return the attack loss's gradient in `images`, shaped (batch, pixels). It can be differentiated again."""
    images = images.detach().requires_grad_()
    return step.gradient(step.attack_loss(step.logits(images)), images, differentiable=True).flatten(1)


@register("fgsm-ga", title="FGSM-GA", source="Andriushchenko and Flammarion, NeurIPS 2020", graphs=True)
class FGSMGA(Method):
    """FGSM, with a penalty on input gradients that turn within the ball (GradAlign)."""

    weight: NonNegativeFloat = 0.2

    def perturb(self, step: Step) -> Tensor:
        return step.project(step.images + step.eps * step.input_gradient(step.images, "eval").sign())

    def loss(self, step: Step) -> Tensor:
        objective = super().loss(step)
        nearby = to_pixel_range(step.images + step.noise.uniform(step.eps))
        penalty = misalignment(loss_gradient(step, step.images), loss_gradient(step, nearby))
        step.log(misalignment=penalty)
        return objective + self.weight * penalty

    def caveat(self, eps: float) -> str | None:
        if self.weight != FGSMGA.weight or math.isclose(eps, 8 / 255, rel_tol=0.05):
            return None
        return (
            "FGSM-GA's weight was tuned for eps 8/255 and does not carry over: on CIFAR-10 its authors use 0.063 "
            "at 4/255 and 0.632 at 12/255. Set methods.fgsm-ga.weight."
        )
