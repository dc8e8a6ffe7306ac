"""Training on clean images, as a baseline."""

from torch import Tensor

from methods import Method, Step, register


@register("no-at", title="No AT", qub=False, graphs=True, norms=("linf", "l2"))
class NoAT(Method):
    selects_on = "clean"
    steps = 0

    def loss(self, step: Step) -> Tensor:
        return step.cross_entropy(step.logits(step.images))
