"""ELLE-A: Abad Rocamora et al., "Efficient local linearity regularization to overcome catastrophic overfitting",
ICLR 2024.

This follows the official code, since the code behind Table 1's row is not public, but for two things: that code
steps the optimiser twice on each gradient, and makes a train-mode forward pass only for logging. Like that code it
leaves images unclipped, unless `clip` is set.
"""

import torch
from pydantic import NonNegativeFloat
from torch import Tensor
from torch.nn import functional

from methods import Method, Setup, Step, register, to_pixel_range


@register(
    "elle-a",
    title="ELLE-A",
    source="Abad Rocamora et al., ICLR 2024",
    graphs=True,
    defaults={"data=imagenet100": {"max_weight": 20000.0}},
    search={"max_weight": (10, 20000)},
)
class ELLEA(Method):
    """FGSM, with a penalty on the loss's non-linearity that switches on whenever the non-linearity jumps."""

    max_weight: NonNegativeFloat = 4000.0
    decay: NonNegativeFloat = 0.99
    sensitivity: NonNegativeFloat = 2.0  # a jump is this many standard deviations above the mean
    clip: bool = False

    def prepare(self, setup: Setup) -> None:
        self.weight = setup.zeros()
        self.count = setup.zeros().long()
        self.mean = setup.zeros()
        self.squared_deviations = setup.zeros()

    def perturb(self, step: Step) -> Tensor:
        return self.clipped(step.images + step.eps * step.input_gradient(step.images, "train").sign())

    def loss(self, step: Step) -> Tensor:
        objective = super().loss(step)
        error = self.linearity_error(step)
        step.log(linearity_error=error, weight=self.weight)
        loss = objective + self.weight * error
        self.adapt(error.detach())
        return loss

    def linearity_error(self, step: Step) -> Tensor:
        """Return the mean squared gap between the loss and its linear interpolation, on random lines in the ball."""
        first = self.clipped(step.images + step.noise.uniform(step.eps))
        second = self.clipped(step.images + step.noise.uniform(step.eps))
        share = step.noise.unit(step.labels.shape)
        between = first.lerp(second, share.view(-1, 1, 1, 1))
        logits = step.logits(torch.cat([first, second, between]), exact=True)
        losses = functional.cross_entropy(logits, step.labels.repeat(3), reduction="none")
        at_first, at_second, at_between = losses.chunk(3)
        return (at_between - at_first.lerp(at_second, share)).square().mean()

    def adapt(self, error: Tensor) -> None:
        """Set the weight to its maximum if `error` has jumped, or else decay it. Then add `error` to the statistics."""
        usual = self.mean + self.sensitivity * (self.squared_deviations / self.count).sqrt()
        jumped = (self.count > 2) & (error > usual)
        self.weight = (self.decay * self.weight).masked_fill(jumped, self.max_weight)
        # Welford's update.
        self.count = self.count + 1
        deviation = error - self.mean
        self.mean = self.mean + deviation / self.count
        self.squared_deviations = self.squared_deviations + deviation * (error - self.mean)

    def clipped(self, images: Tensor) -> Tensor:
        return to_pixel_range(images) if self.clip else images
