"""FGSM-CKPT: Kim, Lee and Lee, "Understanding Catastrophic Overfitting in Single-step Adversarial Training", AAAI 2021.

This follows the official code. It attacks in eval mode, and the attack's own logits at the random start stand for the
first checkpoint.
"""

import torch
from pydantic import PositiveInt
from torch import Tensor

from methods import Mode, Step, register
from methods.core.threat import per_image
from methods.fgsm_rs import FGSMRS


@register("fgsm-ckpt", title="FGSM-CKPT", source="Kim et al., AAAI 2021", graphs=True, search={"step_size": (0.5, 2)})
class FGSMCKPT(FGSMRS):
    """Shorten FGSM-RS's perturbation to the first of a few checkpoints at which the network is wrong."""

    attack_mode: Mode = "eval"
    checkpoints: PositiveInt = 3

    @torch.enable_grad()
    def perturb(self, step: Step) -> Tensor:
        start = self.random_start(step).requires_grad_()
        start_logits = step.logits(start, self.attack_mode)
        gradient = step.gradient(step.attack_loss(start_logits), start)
        return self.shorten(step, self.sign_step(step, start.detach(), gradient), start_logits)

    @torch.no_grad()
    def shorten(self, step: Step, adversarial: Tensor, first_logits: Tensor) -> Tensor:
        """Return each image's first misclassified checkpoint on the way to `adversarial`, or else `adversarial`."""
        stride = (adversarial - step.images) / self.checkpoints
        later_logits = [step.logits(step.images + k * stride, "eval") for k in range(1, self.checkpoints)]
        correct = torch.stack([first_logits, *later_logits]).argmax(2) == step.labels
        first_wrong = correct.cumprod(0).sum(0)
        return step.images + per_image(first_wrong) * stride
