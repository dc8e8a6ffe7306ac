"""N-AAER: Lin, Yu and Liu, "Eliminating Catastrophic Overfitting Via Abnormal Adversarial Examples Regularization",
NeurIPS 2023. This follows the official code.
"""

from pydantic import NonNegativeFloat
from torch import Tensor

from methods import Step, register, to_pixel_range
from methods.rs_aaer import RSAAER


@register("n-aaer", title="N-AAER", source="Lin et al., NeurIPS 2023", qub_is_extension=True, graphs=True)
class NAAER(RSAAER):
    """RS-AAER's penalty on N-FGSM's attack: strong noise, and no projection back onto the ball."""

    noise: NonNegativeFloat = 2.0
    step_size: NonNegativeFloat = 1.0
    drop_weight: NonNegativeFloat = 1.5
    variation_weight: NonNegativeFloat = 0.15

    def confined(self, step: Step, images: Tensor) -> Tensor:
        return to_pixel_range(images)
