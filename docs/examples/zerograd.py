"""ZeroGrad: Golgooni et al., "ZeroGrad: Mitigating and Explaining Catastrophic Overfitting in FGSM Adversarial
Training", 2021.

fatbench has this method too, in methods/zerograd.py. This plug-in has the same name on purpose: given with --plugin,
it takes that name, and its runs are kept apart from the packaged method's.
"""

from torch import Tensor

from methods import Method, Step, register, to_pixel_range


@register("zerograd", title="ZeroGrad", source="Golgooni et al., 2021")
class ZeroGrad(Method):
    """FGSM from a random start that ignores each image's smallest gradient entries."""

    quantile: float = 0.35
    step_size: float = 2.0

    def perturb(self, step: Step) -> Tensor:
        start = to_pixel_range(step.images + step.noise.uniform(step.eps))
        gradient = step.input_gradient(start, mode="train")
        threshold = gradient.abs().flatten(1).quantile(self.quantile, dim=1).view(-1, 1, 1, 1)
        ascent = gradient.sign() * (gradient.abs() >= threshold)
        return step.project(start + self.step_size * step.eps * ascent)
