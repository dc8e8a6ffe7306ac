"""NuAT: Sriramanan et al., "Towards Efficient and Effective Adversarial Training", NeurIPS 2021.

Table 1's version keeps the weight constant, where the official code ramps it up, and leaves out the projection, so
that its perturbations reach 1.5 eps. `project` restores the projection.
"""

import torch
from pydantic import NonNegativeFloat
from torch import Tensor

from methods import Method, Step, register, to_pixel_range


def nuclear_norm(difference: Tensor) -> Tensor:
    """Return the sum of the singular values of the whole (batch, classes) matrix, divided by the batch size."""
    # The SVD raises on NaN. The last term hands a NaN on to the loss, so that divergence is reported as such.
    return torch.linalg.svdvals(difference.nan_to_num(0, 0, 0)).sum() / len(difference) + 0 * difference.sum()


@register("nuat", title="NuAT", source="Sriramanan et al., NeurIPS 2021", qub=False)
class NuAT(Method):
    """Clean cross-entropy plus the nuclear norm of the change in the logits."""

    noise: NonNegativeFloat = 0.5
    weight: NonNegativeFloat = 2.5
    project: bool = False

    def perturb(self, step: Step) -> Tensor:
        with torch.no_grad():
            reference = step.logits(step.images)

        def guided(logits: Tensor) -> Tensor:
            return step.attack_loss(logits) + self.weight * nuclear_norm(reference - logits)

        start = to_pixel_range(step.images + step.noise.signs(self.noise * step.eps))
        ascent = step.input_gradient(start, "eval", guided if step.batch_index % 2 else None).sign()
        adversarial = start + step.eps * ascent
        return step.project(adversarial) if self.project else to_pixel_range(adversarial)

    def loss(self, step: Step) -> Tensor:
        clean = step.logits(step.images)
        adversarial = step.logits(self.perturb(step))
        return step.cross_entropy(clean) + self.weight * nuclear_norm(clean - adversarial)
