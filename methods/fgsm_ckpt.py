"""FGSM-CKPT: Kim, Lee and Lee, "Understanding Catastrophic Overfitting in Single-step Adversarial Training", AAAI 2021.

Table 1's version tests the first checkpoint at the clean image. The official code tests it at the noisy start.
"""

import torch
from pydantic import PositiveInt
from torch import Tensor

from methods import Step, register
from methods.fgsm_rs import FGSMRS


@register("fgsm-ckpt", title="FGSM-CKPT", source="Kim et al., AAAI 2021", graphs=True)
class FGSMCKPT(FGSMRS):
    """Shorten FGSM-RS's perturbation to the first of a few checkpoints at which the network is wrong."""

    checkpoints: PositiveInt = 3

    @torch.no_grad()
    def perturb(self, step: Step) -> Tensor:
        stride = (super().perturb(step) - step.images) / self.checkpoints
        right = torch.stack(
            [step.logits(step.images + k * stride, "eval").argmax(1) == step.labels for k in range(self.checkpoints)]
        )
        first_wrong = right.cumprod(0).sum(0)
        return step.images + first_wrong.view(-1, 1, 1, 1) * stride
