"""FGSM-LAW: Jia et al., "Revisiting and Exploring Efficient Fast Adversarial Training via LAW: Lipschitz Regularization
and Auto Weight Averaging", IEEE TIFS 2024.

This follows the official code for CIFAR-10, without its Cutout. As there, the attack takes probabilities for logits.
The moving average of the weights is validated and scored.
"""

import torch
from pydantic import NonNegativeFloat
from torch import Tensor
from torch.nn import functional

from methods import Method, Setup, Step, register, to_pixel_range
from methods.core.method import Share

DISTANCE_OFFSET = 0.125


def softmax_error(first: Tensor, second: Tensor) -> Tensor:
    """Return the mean squared difference between the softmaxes of two matrices' rows."""
    return functional.mse_loss(first.softmax(1), second.softmax(1))


@register(
    "fgsm-law",
    title="FGSM-LAW",
    source="Jia et al., IEEE TIFS 2024",
    qub_is_extension=True,
    graphs=True,
    defaults={
        "data=cifar100": {"weight": 42.0, "label_weight": 0.5, "average_gate": 0.55},
        "data=tiny-imagenet": {"weight": 38.0, "label_weight": 0.3, "average_gate": 0.55},
    },
    search={"weight": (1, 50), "step_size": (0.5, 1.5)},
)
class FGSMLAW(Method):
    """FGSM with a Lipschitz penalty, and an average of the weights over the updates in which the attack worked."""

    step_size: NonNegativeFloat = 1.0
    noise: NonNegativeFloat = 0.5
    weight: NonNegativeFloat = 12.0
    label_weight: Share = 0.7
    average_gate: NonNegativeFloat = 0.82  # the attack has worked if it leaves less than this share of the accuracy
    average_decay: Share = 0.999

    clean_forward = "last"  # QUB shares the method's own

    def prepare(self, setup: Setup) -> None:
        if setup.features is None:
            raise ValueError("FGSM-LAW needs a model whose logits come from a torch.nn.Linear layer")
        self.average = setup.own_result()
        self.count = setup.zeros()

    def update(self, step: Step) -> None:
        start = to_pixel_range(step.images + step.noise.signs(self.noise * step.eps))
        ascent = step.input_gradient(start, "train", lambda logits: step.attack_loss(logits.softmax(1))).sign()
        adversarial = step.project(start + self.step_size * step.eps * ascent)
        clean_logits, clean_features = step.logits_and_features(step.images)
        logits, features = step.logits_and_features(adversarial)

        change = softmax_error(logits, clean_logits) + softmax_error(features, clean_features)
        penalty = change / (functional.mse_loss(adversarial, step.images) + DISTANCE_OFFSET)
        targets = step.soft_targets(logits, self.label_weight)
        step.descend(step.objective(logits, targets, clean_logits=clean_logits) + self.weight * penalty)
        self.move_average(step, clean_logits, logits)

    def move_average(self, step: Step, clean_logits: Tensor, logits: Tensor) -> None:
        right_before = (clean_logits.argmax(1) == step.labels).sum()
        right_after = (logits.argmax(1) == step.labels).sum()
        has_worked = (right_before > 0) & (right_after / right_before < self.average_gate)
        step.log(averaged=has_worked)
        decay = ((self.count + 1) / (self.count + 10)).clamp_max(self.average_decay)
        step.blend(self.average, torch.where(has_worked, 1 - decay, 0))
        self.count = self.count + has_worked
