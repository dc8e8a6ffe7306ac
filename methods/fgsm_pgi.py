"""FGSM-PGI (MEP): Jia et al., "Prior-Guided Adversarial Initialization for Fast Adversarial Training", ECCV 2022.

Table 1's version has no label smoothing, and resets every 40 epochs on every data set. As in the official code, the
stored perturbations do not move with the crop and the flip.
"""

from pydantic import NonNegativeFloat, PositiveInt
from torch import Tensor
from torch.nn import functional

from methods import Method, Setup, Step, register
from methods.core.gradients import unit_l1


@register("fgsm-pgi", title="FGSM-PGI", source="Jia et al., ECCV 2022", graphs=True)
class FGSMPGI(Method):
    """Start each image's attack from the momentum of its earlier ones, and keep the logits close to the start's."""

    step_size: NonNegativeFloat = 1.0
    weight: NonNegativeFloat = 10.0
    decay: NonNegativeFloat = 0.3
    reset_period: PositiveInt = 40

    clean_forward = "last"

    def prepare(self, setup: Setup) -> None:
        self.prior = setup.zeros(setup.samples, *setup.image_shape)
        self.momentum = setup.zeros(setup.samples, *setup.image_shape)

    def loss(self, step: Step) -> Tensor:
        if step.batch_index == 0 and step.epoch % self.reset_period == 0:
            self.prior = step.noise.signs(min(self.step_size, 1) * step.eps, self.prior.shape)
            self.momentum.zero_()

        start = step.images + self.prior[step.indices]
        probe = start.detach().requires_grad_()
        start_logits = step.logits(probe)
        gradient = step.gradient(step.attack_loss(start_logits), probe)

        stride = self.step_size * step.eps
        momentum = unit_l1(gradient) + self.decay * self.momentum[step.indices]
        self.momentum[step.indices] = momentum
        self.prior[step.indices] = step.project(start + stride * momentum.sign()) - step.images

        logits = step.logits(step.project(start + stride * gradient.sign()))
        return step.objective(logits) + self.weight * functional.mse_loss(logits, start_logits)
