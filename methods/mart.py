"""MART: Wang et al., "Improving Adversarial Robustness Requires Revisiting Misclassified Examples", ICLR 2020.

This follows the official code, down to its small constants. Its step is 0.007 at eps 0.031.
"""

from pydantic import NonNegativeFloat, PositiveInt
from torch import Tensor

from methods import Method, Step, register

START_STD = 0.001  # in pixel units
LOG_GUARD = 1e-12


@register(
    "mart", title="MART", source="Wang et al., ICLR 2020", qub_is_extension=True, graphs=True, search={"beta": (1, 10)}
)
class MART(Method):
    """PGD training with a margin term, and a divergence that counts most for images that are misclassified."""

    beta: NonNegativeFloat = 5.0
    steps: PositiveInt = 10
    step_size: NonNegativeFloat = 0.2258

    clean_forward = "last"  # QUB shares the method's own

    def perturb(self, step: Step) -> Tensor:
        images = step.images + step.noise.normal(START_STD)
        for _ in range(self.steps):
            ascent = step.input_gradient(images, "eval").sign()
            images = step.project(images + self.step_size * step.eps * ascent)
        return images

    def loss(self, step: Step) -> Tensor:
        adversarial = self.perturb(step)
        clean_logits = step.logits(step.images)
        logits = step.logits(adversarial)
        labels = step.labels[:, None]
        clean = clean_logits.softmax(1)
        attacked = logits.softmax(1)

        likeliest_wrong = attacked.scatter(1, labels, 0).amax(1)
        margin = -(1.0001 - likeliest_wrong + LOG_GUARD).log().mean()
        divergence = (clean * (clean_logits.log_softmax(1) - (attacked + LOG_GUARD).log())).sum(1)
        doubt = 1.0000001 - clean.gather(1, labels).squeeze(1)
        return step.objective(logits, clean_logits=clean_logits) + margin + self.beta * (divergence * doubt).mean()
