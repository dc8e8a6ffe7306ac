"""ZeroGrad: Golgooni et al., "ZeroGrad: Mitigating and Explaining Catastrophic Overfitting in FGSM Adversarial
Training", 2021.

This follows the official code.
"""

import math

from pydantic import NonNegativeFloat
from torch import Tensor

from methods import Method, Step, register, to_pixel_range
from methods.core.method import Share
from methods.core.threat import per_image


@register(
    "zerograd",
    title="ZeroGrad",
    source="Golgooni et al., 2021",
    qub_is_extension=True,
    graphs=True,
    defaults={"data=cifar100": {"quantile": 0.45}, "data=svhn": {"quantile": 0.7}},
    search={"step_size": (0.75, 2.5), "quantile": (0, 0.7)},
)
class ZeroGrad(Method):
    """FGSM from a random start that ignores each image's smallest gradient entries."""

    step_size: NonNegativeFloat = 2.0
    quantile: Share = 0.35

    def perturb(self, step: Step) -> Tensor:
        start = to_pixel_range(step.images + step.noise.uniform(step.eps))
        gradient = step.input_gradient(start, "train")
        sizes = gradient.abs().flatten(1).sort().values
        # The first size that is not below the interpolated quantile.
        threshold = sizes[:, math.ceil(self.quantile * (sizes.shape[1] - 1))]
        ascent = gradient.sign().masked_fill(gradient.abs() < per_image(threshold), 0)
        return step.project(start + self.step_size * step.eps * ascent)
