"""ATAS: Huang et al., "Fast Adversarial Training with Adaptive Step Size", IEEE Transactions on Image Processing, 2023.

This follows the official code, but that code keeps its three step sizes at 16/255, 4/255 and 14/255 whatever eps is.
As there, the gradient is that of the batch's mean loss, so `gradient_scale` (the paper's c) suits batches of 128.
"""

from pydantic import NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt
from torch import Tensor

from methods import Method, Setup, Step, register, to_pixel_range
from methods.core.method import Share
from methods.core.threat import per_image


@register("atas", title="ATAS", source="Huang et al., IEEE TIP 2023", qub_is_extension=True, graphs=True)
class ATAS(Method):
    """Go on with each image's attack from the last epoch, with a shorter step where its gradient has been large."""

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
