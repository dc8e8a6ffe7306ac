"""FGSM-RS: Wong, Rice and Kolter, "Fast is better than free: Revisiting adversarial training", ICLR 2020.

Table 1's version attacks in eval mode. The official code attacks in train mode, which `attack_mode` restores.
With `clip_start` off, the gradient is taken at the unclipped start, which the published MNIST result needs.
"""

from pydantic import NonNegativeFloat
from torch import Tensor

from methods import Method, Mode, Step, register, to_pixel_range


@register("fgsm-rs", title="FGSM-RS", source="Wong et al., ICLR 2020", graphs=True)
class FGSMRS(Method):
    """One long sign step from a random start, projected back onto the ball."""

    step_size: NonNegativeFloat = 1.25
    attack_mode: Mode = "eval"
    clip_start: bool = True

    def perturb(self, step: Step) -> Tensor:
        start = step.images + step.noise.uniform(step.eps)
        if self.clip_start:
            start = to_pixel_range(start)
        ascent = step.input_gradient(start, self.attack_mode).sign()
        return step.project(start + self.step_size * step.eps * ascent)
