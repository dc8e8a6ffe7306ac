"""N-FGSM: de Jorge et al., "Make Some Noise: Reliable and Efficient Single-Step Adversarial Training", NeurIPS 2022.

This follows the official code, since the code behind Table 1's rows is not public. Those rows may have attacked in eval
mode, which `attack_mode` offers, and may have expanded QUB around the noisy start, which `qub_anchor` offers.
"""

from types import MethodType
from typing import Literal

from pydantic import NonNegativeFloat
from torch import Tensor

from methods import Method, Mode, Step, register, to_pixel_range


@register(
    "n-fgsm",
    title="N-FGSM",
    source="de Jorge et al., NeurIPS 2022",
    graphs=True,
    defaults={
        "data=svhn,eps=12/255": {"noise": 3.0},
        "data=imagenet100": lambda eps: {"noise": 1.0, "step_size": round(4 / max(255 * eps, 4), 4)},  # at most 4/255
    },
    search={"noise": (0.5, 4), "step_size": (0.75, 1.5)},
)
class NFGSM(Method):
    """Strong noise, one sign step, and no projection back onto the ball."""

    noise: NonNegativeFloat = 2.0
    step_size: NonNegativeFloat = 1.0
    attack_mode: Mode = "train"
    qub_anchor: Literal["clean", "start"] = "clean"

    @property
    def clean_forward(self) -> Literal["first", "last"]:  # type: ignore[override]
        return super().clean_forward if self.qub_anchor == "clean" else "last"

    def perturb(self, step: Step) -> Tensor:
        start = self._noisy_start(step)
        return self._stepped(step, start, step.input_gradient(start, self.attack_mode))

    def loss(self, step: Step) -> Tensor:
        if self.qub_anchor == "clean":
            return super().loss(step)
        if self.perturb != MethodType(NFGSM.perturb, self):
            raise ValueError("qub_anchor=start would pass over this method's own perturb: leave it at clean")
        # The attack's own pass stands in for the clean one.
        start = self._noisy_start(step).requires_grad_()
        anchor = step.logits(start, self.attack_mode)
        adversarial = self._stepped(step, start.detach(), step.gradient(step.attack_loss(anchor), start))
        return step.objective(step.logits(adversarial), clean_logits=anchor)

    def _noisy_start(self, step: Step) -> Tensor:
        return to_pixel_range(step.images + step.noise.uniform(self.noise * step.eps))

    def _stepped(self, step: Step, start: Tensor, gradient: Tensor) -> Tensor:
        return to_pixel_range(start + self.step_size * step.eps * gradient.sign())
