"""PGD-AT with AWP: Wu, Xia and Wang, "Adversarial Weight Perturbation Helps Robust Generalization", NeurIPS 2020.

This follows the official code, which clips the start where `pgd-at` does not. It leaves out a train-mode forward pass
that is only for logging, and a slip by which the first attack after each evaluation runs in eval mode.
"""

from torch import Tensor

from methods import AWP, Step, register, to_pixel_range
from methods.pgd_at import PGDAT, ascend


@register("pgd-at-awp", title="PGD-AT-AWP", source="Wu et al., NeurIPS 2020", qub_is_extension=True, graphs=True)
class PGDATAWP(AWP, PGDAT):
    """PGD-AT at adversarially shifted weights."""

    def perturb(self, step: Step) -> Tensor:
        start = to_pixel_range(step.images + step.ball.draw(step.noise))
        return ascend(step, start, self.steps, self.step_size)
