"""AdaStep, the tutorial's method: N-FGSM with a shorter step for the images whose gradients are large.

It is an example, not a published method. The step size follows the idea of ATAS (Huang et al., 2023).
"""

import torch
from pydantic import NonNegativeFloat, PositiveFloat
from torch import Tensor

from methods import Method, Setup, Step, register, to_pixel_range


@register("adastep", title="AdaStep", search={"noise": (0.5, 3), "step_size": (0.5, 1.5)})
class AdaStep(Method):
    noise: NonNegativeFloat = 1.0
    step_size: PositiveFloat = 1.0
    adaptive: bool = True

    def prepare(self, setup: Setup) -> None:
        self.norms = setup.zeros(setup.samples)

    def perturb(self, step: Step) -> Tensor:
        start = to_pixel_range(step.images + step.noise.uniform(self.noise * step.eps))
        gradient = step.input_gradient(start, "train")
        scale = self.scale(step, gradient) if self.adaptive else 1
        return to_pixel_range(start + scale * self.step_size * step.eps * gradient.sign())

    def scale(self, step: Step, gradient: Tensor) -> Tensor:
        """Return a factor from 0.75 to 1.25 for each image, from the running mean of its gradient's norm."""
        norms = (self.norms[step.indices] + gradient.flatten(1).norm(dim=1)) / 2
        self.norms[step.indices] = norms
        scale = (norms.mean() / norms.clamp_min(torch.finfo(norms.dtype).tiny)).clamp(0.75, 1.25)
        step.log(scale=scale)
        return scale.view(-1, 1, 1, 1)
