"""FGSM-PCO: Wang et al., "Preventing Catastrophic Overfitting in Fast Adversarial Training: A Bi-level Optimization
Perspective", ECCV 2024.

This follows the official code. As there, the fused images may leave the ball and [0, 1], the loss is differentiated
through them, and the stored perturbations do not move with the crop and the flip.
"""

from pydantic import NonNegativeFloat
from torch import Tensor
from torch.nn import functional

from methods import Method, Setup, Step, register
from methods.core.method import Share
from methods.core.threat import per_image


@register(
    "fgsm-pco",
    title="FGSM-PCO",
    source="Wang et al., ECCV 2024",
    qub_is_extension=True,
    graphs=True,
    search={"weight": (1, 30), "step_size": (0.5, 1.5)},
)
class FGSMPCO(Method):
    """Train on a mix of each image's last and new adversarial examples, with more of the new if the last is weak."""

    step_size: NonNegativeFloat = 1.0
    amplify: NonNegativeFloat = 1.5
    weight: NonNegativeFloat = 10.0
    label_weight: Share = 0.6

    def prepare(self, setup: Setup) -> None:
        size = min(self.step_size, 1) * setup.eps
        self.perturbations = setup.noise.signs(size, (setup.samples, *setup.image_shape))

    def loss(self, step: Step) -> Tensor:
        start = step.images + self.perturbations[step.indices]
        probe = start.detach().requires_grad_()
        start_logits = step.logits(probe)
        targets = step.soft_targets(start_logits, self.label_weight)
        ascent = step.gradient(functional.cross_entropy(start_logits, targets), probe).sign()
        attacked = step.project(start + self.step_size * step.eps * ascent)
        perturbation = attacked - step.images
        self.perturbations[step.indices] = perturbation

        confidence = per_image(start_logits.softmax(1).gather(1, step.labels[:, None]))
        fused_logits = step.logits(start.lerp(step.images + self.amplify * perturbation, confidence))
        attacked_logits = step.logits(attacked)
        gap = functional.mse_loss(attacked_logits, start_logits) - functional.mse_loss(attacked_logits, fused_logits)
        step.log(gap=gap)
        return step.objective(fused_logits, targets) + self.weight * gap.abs()
