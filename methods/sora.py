"""SORA: Teymourian et al., "SORA: Free Second-Order Attacks in Fast Adversarial Training", ICML 2026.

This follows the official code, which takes its second gradient from the training backward pass. With QUB or label
smoothing that pass gives another gradient, so the cross-entropy's then costs one more.
"""

from pydantic import NonNegativeFloat, PositiveFloat
from torch import Tensor
from torch.nn import functional

from methods import Method, Setup, Step, register, to_pixel_range
from methods.core.method import Share

NORM_GUARD = 1e-12


@register(
    "sora",
    title="SORA",
    source="Teymourian et al., ICML 2026",
    qub_is_extension=True,
    graphs=True,
    search={"max_step": (0.75, 3), "tolerance": (0.005, 0.1)},
)
class SORA(Method):
    """A sign step of random length in each pixel, which is shortened as the loss becomes less linear."""

    max_step: NonNegativeFloat = 2.0
    tolerance: PositiveFloat = 0.02  # the step is `max_step` while the linearity is this near to 1
    rate: Share = 0.05  # of the linearity's running mean
    initial_linearity: Share = 0.99

    def prepare(self, setup: Setup) -> None:
        self.linearity = setup.zeros() + self.initial_linearity

    def update(self, step: Step) -> None:
        size = self.max_step * self.tolerance / (1 - self.linearity).clamp_min(self.tolerance)
        step.log(step_size=size, linearity=self.linearity)
        start = to_pixel_range(step.images + step.noise.uniform(step.eps))
        first = step.input_gradient(start, "train")
        adversarial = to_pixel_range(start + size * step.eps * step.noise.unit() * first.sign())
        second = self.train_on(step, adversarial)
        self.follow(step, first.flatten(1), second.flatten(1))

    def train_on(self, step: Step, images: Tensor) -> Tensor:
        """Update the weights, and return the attack loss's gradient in `images` from before that."""
        logits = step.logits(images.requires_grad_())
        if step.objective_is_attack_loss:
            step.descend(step.objective(logits), images)
            assert images.grad is not None
            return images.grad
        gradient = step.gradient(step.attack_loss(logits), images)
        step.descend(step.objective(logits))
        return gradient

    def follow(self, step: Step, first: Tensor, second: Tensor) -> None:
        """Update the running mean of the linearity: the ratio of the loss's slopes after and before the step."""
        left = (first.sign() * second).sum(1) / first.abs().sum(1).clamp_min(NORM_GUARD)
        self.linearity = (1 - self.rate) * self.linearity + self.rate * left.mean().clamp(-1, 1)
        # The authors' early warning of catastrophic overfitting.
        step.log(pertalign=functional.cosine_similarity(first, second, eps=NORM_GUARD))
