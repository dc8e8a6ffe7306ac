from starts import random_start

from methods import Method, register


@register("half-step")
class HalfStep(Method):
    """Its code hash covers starts.py too."""

    noise: float = 0.5

    def perturb(self, step):
        start = random_start(step, self.noise)
        return step.project(start + 0.5 * step.eps * step.input_gradient(start, mode="train").sign())
