"""FGSM-CKPT as in Table 1 of You & Lee, ICML 2025."""

import torch
from torch import Tensor

from methods import Step, register
from methods.fgsm_ckpt import FGSMCKPT
from methods.fgsm_rs import FGSMRS


@register("fgsm-ckpt", variant="table1", title="FGSM-CKPT", source="Kim et al., AAAI 2021", graphs=True)
class Table1FGSMCKPT(FGSMCKPT):
    """FGSM-CKPT that tests the first checkpoint at the clean image, which takes one more forward pass."""

    @torch.no_grad()
    def perturb(self, step: Step) -> Tensor:
        adversarial = FGSMRS.perturb(self, step)
        return self.shorten(step, adversarial, step.logits(step.images, "eval"))
