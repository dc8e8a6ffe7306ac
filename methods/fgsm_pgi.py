"""FGSM-PGI (MEP): Jia et al., "Prior-Guided Adversarial Initialization for Fast Adversarial Training", ECCV 2022.

This follows the official code. As there, the stored perturbations do not move with the crop and the flip.
"""

from pydantic import NonNegativeFloat, PositiveInt
from torch import Tensor
from torch.nn import functional

from methods import Method, Setup, Step, register
from methods.core.gradients import unit_l1
from methods.core.method import Share


@register(
    "fgsm-pgi",
    title="FGSM-PGI",
    source="Jia et al., ECCV 2022",
    graphs=True,
    defaults={"data=cifar100": {"reset_period": 10}, "data=tiny-imagenet": {"reset_period": 10}},
    search={"weight": (1, 30), "step_size": (0.5, 1.5)},
)
class FGSMPGI(Method):
    """Start each image's attack from the momentum of its earlier ones, and keep the logits close to the start's."""

    step_size: NonNegativeFloat = 1.0
    weight: NonNegativeFloat = 10.0
    decay: NonNegativeFloat = 0.3
    reset_period: PositiveInt = 40
    label_weight: Share = 0.6  # label smoothing in the attack and the loss; at 1, the protocol's applies

    clean_forward = "last"

    def prepare(self, setup: Setup) -> None:
        self.prior = setup.zeros(setup.samples, *setup.image_shape)
        self.momentum = setup.zeros(setup.samples, *setup.image_shape)

    def loss(self, step: Step) -> Tensor:
        if step.batch_index == 0 and step.epoch % self.reset_period == 0:
            self.prior = step.noise.signs(min(self.step_size, 1) * step.eps, self.prior.shape)
            self.momentum.zero_()

        start = step.images + self.prior[step.indices]
        inputs = start.detach().requires_grad_()
        start_logits = step.logits(inputs)
        targets = step.soft_targets(start_logits, self.label_weight) if self.label_weight < 1 else None
        gradient = step.gradient(step.attack_loss(start_logits, targets), inputs)

        stride = self.step_size * step.eps
        momentum = unit_l1(gradient) + self.decay * self.momentum[step.indices]
        self.momentum[step.indices] = momentum
        self.prior[step.indices] = step.project(start + stride * momentum.sign()) - step.images

        logits = step.logits(step.project(start + stride * gradient.sign()))
        return step.objective(logits, targets) + self.weight * functional.mse_loss(logits, start_logits)
