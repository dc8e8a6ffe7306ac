"""FGSM-GA as in Table 1 of You & Lee, ICML 2025."""

from torch import Tensor

from methods import Step, register, to_pixel_range
from methods.fgsm_ga import FGSMGA, fgsm, loss_gradient, misalignment


@register(
    "fgsm-ga", variant="table1", title="FGSM-GA", source="Andriushchenko and Flammarion, NeurIPS 2020", graphs=True
)
class Table1FGSMGA(FGSMGA):
    """FGSM-GA that attacks in eval mode, clips the random point, and differentiates through both gradients."""

    def perturb(self, step: Step) -> Tensor:
        return fgsm(step, step.input_gradient(step.images, "eval"))

    def loss(self, step: Step) -> Tensor:
        objective = step.objective(step.logits(self.perturb(step).detach()))
        nearby = to_pixel_range(step.images + step.noise.uniform(step.eps))
        penalty = misalignment(loss_gradient(step, step.images), loss_gradient(step, nearby))
        step.log(misalignment=penalty)
        return objective + self.weight * penalty
