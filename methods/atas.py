"""ATAS: Huang et al., "Fast Adversarial Training with Adaptive Step Size", IEEE Transactions on Image Processing, 2023.

This follows the official code. As there, the gradient is that of the batch's mean loss, so `gradient_scale` (the
paper's c) suits batches of 128.
"""

from pydantic import NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt
from torch import Tensor

from methods import Method, Setup, Step, register, to_pixel_range
from methods.core.method import Share
from methods.core.threat import per_image


@register(
    "atas",
    title="ATAS",
    source="Huang et al., IEEE TIP 2023",
    qub_is_extension=True,
    graphs=True,
    # The authors keep the step sizes fixed in pixel units. At radii like MNIST's they would be too short to attack.
    defaults={
        "eps=1/255..32/255": lambda eps: {
            "step_scale": round(16 / 255 / eps, 4),
            "min_step": round(4 / 255 / eps, 4),
            "max_step": round(14 / 255 / eps, 4),
        },
        "data=imagenet100,eps=1/255..32/255": lambda eps: {"gradient_scale": 0.1, "max_step": round(8 / 255 / eps, 4)},
    },
    search={"step_scale": (0.5, 4), "max_step": (0.75, 2.5)},
)
class ATAS(Method):
    """Continue each image's attack from the last epoch, with a shorter step where its gradient has been large."""

    step_scale: NonNegativeFloat = 2.0
    min_step: NonNegativeFloat = 0.5
    max_step: NonNegativeFloat = 1.75
    gradient_scale: PositiveFloat = 0.01
    decay: Share = 0.5
    warmup_step: NonNegativeFloat = 1.0
    warmup_epochs: NonNegativeInt = 5
    reset_period: PositiveInt = 10

    def prepare(self, setup: Setup) -> None:
        self.perturbations = setup.noise.uniform(setup.eps, (setup.samples, *setup.frame_shape))
        self.squared_norms = setup.zeros(setup.samples)

    def perturb(self, step: Step) -> Tensor:
        ordinal = step.epoch + 1
        if step.batch_index == 0 and ordinal % self.reset_period == 0 and ordinal < step.epochs:
            self.perturbations = step.noise.uniform(step.eps, self.perturbations.shape)

        start = to_pixel_range(step.images + step.crops.read(self.perturbations))
        gradient = step.input_gradient(start, "eval")
        size = self.warmup_step if step.epoch < self.warmup_epochs else self.adapted_sizes(step, gradient)
        step.log(step_size=size)
        adversarial = step.project(start + size * step.eps * gradient.sign())
        step.crops.write(self.perturbations, adversarial - step.images)
        return adversarial

    def adapted_sizes(self, step: Step, gradient: Tensor) -> Tensor:
        """Add the gradient to each image's running mean of squared norms, and return the size of its step."""
        latest = gradient.flatten(1).square().sum(1)
        squared_norms = self.decay * self.squared_norms[step.indices] + (1 - self.decay) * latest
        self.squared_norms[step.indices] = squared_norms
        sizes = self.step_scale / (1 + squared_norms.sqrt() / self.gradient_scale)
        return per_image(sizes.clamp(self.min_step, self.max_step))
