"""N-FGSM: de Jorge et al., "Make Some Noise: Reliable and Efficient Single-Step Adversarial Training", NeurIPS 2022.

This follows the official code, since the code behind Table 1's row is not public. That row may have attacked in eval
mode, which `attack_mode` offers.
"""

from pydantic import NonNegativeFloat
from torch import Tensor

from methods import Method, Mode, Step, register, to_pixel_range


@register("n-fgsm", title="N-FGSM", source="de Jorge et al., NeurIPS 2022", graphs=True)
class NFGSM(Method):
    """Strong noise, one sign step, and no projection back onto the ball."""

    noise: NonNegativeFloat = 2.0
    step_size: NonNegativeFloat = 1.0
    attack_mode: Mode = "train"

    def perturb(self, step: Step) -> Tensor:
        start = to_pixel_range(step.images + step.noise.uniform(self.noise * step.eps))
        ascent = step.input_gradient(start, self.attack_mode).sign()
        return to_pixel_range(start + self.step_size * step.eps * ascent)
