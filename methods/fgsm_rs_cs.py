"""FGSM-RS with ConvergeSmooth: Zhao et al., "Fast Adversarial Training with Smooth Convergence", ICCV 2023.

This follows the official code, whose settings are for eps 16/255 and which has none for 8/255. Its script leaves the
margin undefined, so that comes from their other script. Nothing is projected, and perturbations reach 2 eps.
"""

from itertools import pairwise

import torch
from pydantic import NonNegativeFloat, NonNegativeInt
from torch import Tensor
from torch.nn import functional

from methods import Method, Setup, Step, register, to_pixel_range
from methods.core.method import Share


@register(
    "fgsm-rs-cs",
    title="FGSM-RS-CS",
    source="Zhao et al., ICCV 2023",
    qub_is_extension=True,
    graphs=True,
    search={"step_size": (0.5, 2), "weight": (0.1, 3)},
)
class FGSMRSCS(Method):
    """Penalise a batch's loss on its noisy images when it differs from the last epoch's mean by over a threshold."""

    step_size: NonNegativeFloat = 1.0
    label_weight: Share = 0.6
    weight: NonNegativeFloat = 1.0
    gamma_min: NonNegativeFloat = 0.03  # the threshold is the mean's last increase, clamped between these
    gamma_max: NonNegativeFloat = 0.03
    margin: NonNegativeInt = 1  # the penalty is off within this many epochs of the start, the end or a drop of the rate

    starts_lighter = True

    def prepare(self, setup: Setup) -> None:
        self.lr_drops = setup.lr_drops
        self.mean = setup.zeros()
        self.rise = setup.zeros()
        self.total = setup.zeros()  # of this epoch's losses, over `seen` images
        self.seen = setup.zeros().long()

    def loss(self, step: Step) -> Tensor:
        if step.batch_index == 0:
            self.begin_epoch()
        start = to_pixel_range(step.images + step.noise.uniform(step.eps))
        ascent = step.input_gradient(start, "train").sign()
        logits = step.logits(to_pixel_range(start + self.step_size * step.eps * ascent))
        targets = step.soft_targets(logits, self.label_weight)
        start_loss = functional.cross_entropy(step.logits(start), targets)
        step.log(start_loss=start_loss)
        self.total = self.total + len(start) * start_loss.detach()
        self.seen = self.seen + len(start)

        objective = step.objective(logits, targets)
        if not self.is_active(step):
            return objective
        deviation = start_loss.detach() - self.mean
        strays = deviation.abs() > self.rise.clamp(self.gamma_min, self.gamma_max)
        return objective + self.weight * torch.where(strays, deviation.sign(), 0) * start_loss

    def begin_epoch(self) -> None:
        mean = self.total / self.seen.clamp_min(1)
        self.rise = mean - self.mean
        self.mean = mean
        self.total = torch.zeros_like(self.total)
        self.seen = torch.zeros_like(self.seen)

    def is_active(self, step: Step) -> bool:
        stages = pairwise([0, *self.lr_drops, step.epochs])
        return any(first + self.margin < step.epoch < end - self.margin for first, end in stages)
