"""Adversarial weight perturbation (AWP): Wu, Xia and Wang, "Adversarial Weight Perturbation Helps Robust
Generalization", NeurIPS 2020. It is a mixin that adds AWP to a method: `class WithAWP(AWP, Mine)`.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from pydantic import NonNegativeFloat, NonNegativeInt
from torch import Tensor

from methods.core.method import Method
from methods.core.step import Step

GRADIENT_GUARD = 1e-20


class AWP(Method):
    """Attack the images, then the weights, and take the update's gradient at the attacked weights.

    The method's `perturb` runs once for each update. Its `loss` runs twice on those images: without QUB to find the
    weights' shift, and then under that shift.
    """

    awp_size: NonNegativeFloat = 0.01  # the norm of a shift, relative to that of its weight tensor
    awp_warmup: NonNegativeInt = 0  # epochs without a shift

    clean_forward = "last"  # `Step.shifted_weights` makes that pass
    starts_lighter = True

    def __init_subclass__(cls) -> None:
        for ancestor in cls.__mro__:
            if "update" in vars(ancestor) and ancestor not in (AWP, Method):
                raise TypeError(f"AWP takes the place of {ancestor.__name__}.update: define only perturb and loss")
        if cls.perturb is Method.perturb:
            raise TypeError(f"AWP needs the attack apart from the loss: define {cls.__name__}.perturb")

    def update(self, step: Step) -> None:
        with self._attacked_once(step):
            shifts = self._shifts(step) if step.epoch >= self.awp_warmup else {}
            with step.shifted_weights(shifts):
                step.descend(self.loss(step))

    @contextmanager
    def _attacked_once(self, step: Step) -> Iterator[None]:
        """Run the attack once, and make `perturb` return its images until the context ends."""
        adversarial = self.perturb(step).detach()
        vars(self)["perturb"] = lambda _: adversarial
        try:
            yield
        finally:
            del vars(self)["perturb"]

    def _shifts(self, step: Step) -> dict[str, Tensor]:
        """Return a gradient ascent step for each weight with two or more axes, so not for biases or BatchNorm."""
        before = self._state()
        gradients = step.weight_gradient(self.loss)
        for name, (value, version) in self._state().items():
            if name not in before or before[name][0] is not value or before[name][1] != version:
                raise RuntimeError(f"AWP computes the loss twice, so it must not change self.{name}: do so in perturb")
        return {
            name: self.awp_size * weight.norm() / (gradients[name].norm() + GRADIENT_GUARD) * gradients[name]
            for name, weight in step.weights().items()
            if weight.dim() > 1
        }

    def _state(self) -> dict[str, tuple[Any, int]]:
        """Return each attribute, with the number of times that it has been changed in place if it is a tensor."""
        return {name: (value, getattr(value, "_version", 0)) for name, value in vars(self).items()}
