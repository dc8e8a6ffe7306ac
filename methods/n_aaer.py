"""N-AAER: Lin, Yu and Liu, "Eliminating Catastrophic Overfitting Via Abnormal Adversarial Examples Regularization",
NeurIPS 2023. This follows the official code.
"""

from pydantic import NonNegativeFloat
from torch import Tensor

from methods import Step, register, to_pixel_range
from methods.rs_aaer import RSAAER


@register(
    "n-aaer",
    title="N-AAER",
    source="Lin et al., NeurIPS 2023",
    qub_is_extension=True,
    graphs=True,
    # The authors tuned these at 8, 12, 16 and 32/255. A radius in between takes the nearest one's.
    defaults={
        "eps=10/255..14/255": {"drop_weight": 5.0, "variation_weight": 0.55},
        "eps=14/255..24/255": {"drop_weight": 8.5, "variation_weight": 1.5},
        "eps=24/255..32/255": {"drop_weight": 2.75, "variation_weight": 0.75},
        "data=cifar100,eps=10/255..14/255": {"drop_weight": 3.5, "variation_weight": 0.3},
        "data=cifar100,eps=14/255..24/255": {"drop_weight": 6.0, "variation_weight": 0.5},
        "data=cifar100,eps=24/255..32/255": {"drop_weight": 3.5, "variation_weight": 0.5},
    },
    search={"noise": (0.5, 4), "weight": (0.1, 3)},
)
class NAAER(RSAAER):
    """RS-AAER's penalty on N-FGSM's attack: strong noise, and no projection back onto the ball."""

    noise: NonNegativeFloat = 2.0
    step_size: NonNegativeFloat = 1.0
    drop_weight: NonNegativeFloat = 1.5
    variation_weight: NonNegativeFloat = 0.15

    def confined(self, step: Step, images: Tensor) -> Tensor:
        return to_pixel_range(images)
