"""RS-AAER: Lin, Yu and Liu, "Eliminating Catastrophic Overfitting Via Abnormal Adversarial Examples Regularization",
NeurIPS 2023.

This follows the official code, in which the term of `drop_weight` has no gradient: it changes the reported loss, and
never the weights. The three weights are the paper's lambda 1, 2 and 3.
"""

import torch
from pydantic import NonNegativeFloat
from torch import Tensor
from torch.nn import functional

from methods import Method, Step, register, to_pixel_range


def mean_over(values: Tensor, chosen: Tensor) -> Tensor:
    """Return the mean of the `chosen` values, or 0 if there is none."""
    return values.where(chosen, 0).sum() / chosen.sum().clamp_min(1)


@register(
    "rs-aaer",
    title="RS-AAER",
    source="Lin et al., NeurIPS 2023",
    qub_is_extension=True,
    graphs=True,
    # The authors tuned these at 8, 12, 16 and 32/255. A radius in between takes the nearest one's.
    defaults={
        "eps=10/255..14/255": {"drop_weight": 5.0, "variation_weight": 2.75},
        "eps=14/255..24/255": {"drop_weight": 7.0, "variation_weight": 3.25},
        "eps=24/255..32/255": {"drop_weight": 5.75, "variation_weight": 1.5},
        "data=cifar100": {"drop_weight": 3.5, "variation_weight": 1.5},
        "data=cifar100,eps=10/255..14/255": {"drop_weight": 3.5, "variation_weight": 2.75},
        "data=cifar100,eps=14/255..24/255": {"drop_weight": 6.0, "variation_weight": 2.25},
        "data=cifar100,eps=24/255..32/255": {"drop_weight": 5.0, "variation_weight": 0.75},
    },
    search={"step_size": (0.5, 2), "weight": (0.1, 3)},
)
class RSAAER(Method):
    """FGSM-RS, with a penalty on abnormal examples: those whose loss the attack's step has lowered."""

    noise: NonNegativeFloat = 1.0
    step_size: NonNegativeFloat = 1.25
    weight: NonNegativeFloat = 1.0
    drop_weight: NonNegativeFloat = 2.5
    variation_weight: NonNegativeFloat = 1.5

    def loss(self, step: Step) -> Tensor:
        start = to_pixel_range(step.images + step.noise.uniform(self.noise * step.eps)).requires_grad_()
        start_logits = step.logits(start)
        ascent = step.gradient(step.attack_loss(start_logits), start).sign()
        start_logits = start_logits.detach()  # frees that pass's graph
        logits = step.logits(self.confined(step, start.detach() + self.step_size * step.eps * ascent))
        return step.objective(logits) + self.weight * self.penalty(step, start_logits, logits)

    def confined(self, step: Step, images: Tensor) -> Tensor:
        return step.project(images)

    def penalty(self, step: Step, start_logits: Tensor, logits: Tensor) -> Tensor:
        """Return the regulariser. It is 0 unless the batch has both normal and abnormal examples."""
        before = functional.cross_entropy(start_logits, step.labels, reduction="none")
        after = functional.cross_entropy(logits.detach(), step.labels, reduction="none")
        drop = before - after
        abnormal = drop > 0
        share = abnormal.to(logits.dtype).mean()
        step.log(abnormal=share)
        variation = (logits - start_logits).square().sum(1)
        excess = mean_over(variation, abnormal) - mean_over(variation.detach(), ~abnormal)
        penalty = self.drop_weight * mean_over(drop, abnormal) + self.variation_weight * excess.clamp_min(0)
        return torch.where(abnormal.all(), 0, share * penalty)
