"""FGSM: Goodfellow, Shlens and Szegedy, "Explaining and Harnessing Adversarial Examples", ICLR 2015.

This follows N-FGSM's official code with the noise turned off. It is the baseline that overfits catastrophically.
"""

from pydantic import NonNegativeFloat
from torch import Tensor

from methods import Method, Step, register, to_pixel_range


@register(
    "fgsm",
    title="FGSM",
    source="Goodfellow et al., ICLR 2015",
    qub_is_extension=True,
    graphs=True,
    search={"step_size": (0.25, 1.5)},
)
class FGSM(Method):
    """One sign step from the clean image."""

    step_size: NonNegativeFloat = 1.0

    def perturb(self, step: Step) -> Tensor:
        ascent = step.input_gradient(step.images, "train").sign()
        return to_pixel_range(step.images + self.step_size * step.eps * ascent)
