"""NuAT: Sriramanan et al., "Towards Efficient and Effective Adversarial Training", NeurIPS 2021.

This follows the official code. The weight rises linearly from 0, so the first epoch is standard training. That code
ends the ramp ten epochs before the last of its 100, which here is a share of the run.
"""

import torch
from pydantic import NonNegativeFloat
from torch import Tensor

from methods import Method, Setup, Step, register, to_pixel_range
from methods.core.method import Share


def nuclear_norm(matrix: Tensor) -> Tensor:
    """Return the sum of a matrix's singular values."""
    # The SVD raises on NaN. The last term passes a NaN on to the loss, so that the run is reported as diverged.
    return torch.linalg.svdvals(matrix.nan_to_num(0, 0, 0)).sum() + 0 * matrix.sum()


@register(
    "nuat",
    title="NuAT",
    source="Sriramanan et al., NeurIPS 2021",
    qub=False,
    search={"weight": (0.5, 10), "noise": (0.25, 1.5)},
)
class NuAT(Method):
    """Clean cross-entropy plus the nuclear norm of the change in the logits, which also guides every other attack."""

    noise: NonNegativeFloat = 0.5
    weight: NonNegativeFloat = 4.5
    project: bool = True  # onto the ball; without it, perturbations reach (1 + noise) eps
    ramp: Share = 0.9  # the share of the epochs over which the weight rises from 0

    def prepare(self, setup: Setup) -> None:
        self.batch_size = setup.batch_size

    def perturb(self, step: Step) -> Tensor:
        with torch.no_grad():
            reference = step.logits(step.images)

        def guided(logits: Tensor) -> Tensor:
            return step.attack_loss(logits) + self.current_weight(step) * self.penalty(reference - logits)

        start = to_pixel_range(step.images + step.noise.signs(self.noise * step.eps))
        ascent = step.input_gradient(start, "eval", guided if step.batch_index % 2 else None).sign()
        adversarial = start + step.eps * ascent
        return step.project(adversarial) if self.project else to_pixel_range(adversarial)

    def loss(self, step: Step) -> Tensor:
        adversarial = step.logits(self.perturb(step))
        clean = step.logits(step.images)
        return step.cross_entropy(clean) + self.current_weight(step) * self.penalty(clean - adversarial)

    def penalty(self, difference: Tensor) -> Tensor:
        """Return the nuclear norm of a (batch, classes) matrix, divided by the size of a full batch."""
        return nuclear_norm(difference) / self.batch_size

    def current_weight(self, step: Step) -> float:
        ramp_epochs = self.ramp * step.epochs
        return self.weight * step.epoch / ramp_epochs if step.epoch < ramp_epochs else self.weight
