"""FGSM-RS: Wong, Rice and Kolter, "Fast is better than free: Revisiting adversarial training", ICLR 2020.

This follows the official code. Its MNIST script does not clip the random start: most pixels are 0 there, so clipping
would remove half of the noise, and the method would overfit catastrophically.
"""

from pydantic import NonNegativeFloat
from torch import Tensor

from methods import Method, Mode, Step, register, to_pixel_range


@register(
    "fgsm-rs",
    title="FGSM-RS",
    source="Wong et al., ICLR 2020",
    graphs=True,
    defaults={"data=mnist": {"clip_start": False}},
    search={"step_size": (0.5, 2)},
)
class FGSMRS(Method):
    """One long sign step from a random start, projected back onto the ball."""

    step_size: NonNegativeFloat = 1.25
    attack_mode: Mode = "train"
    clip_start: bool = True

    def perturb(self, step: Step) -> Tensor:
        start = self.random_start(step)
        return self.sign_step(step, start, step.input_gradient(start, self.attack_mode))

    def random_start(self, step: Step) -> Tensor:
        start = step.images + step.noise.uniform(step.eps)
        return to_pixel_range(start) if self.clip_start else start

    def sign_step(self, step: Step, start: Tensor, gradient: Tensor) -> Tensor:
        return step.project(start + self.step_size * step.eps * gradient.sign())
