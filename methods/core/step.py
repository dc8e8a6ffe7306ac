"""One optimiser update, as a method sees it."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal, Protocol

import torch
from torch import Tensor
from torch.nn import functional

from methods.core.noise import Noise
from methods.core.objectives import quadratic_upper_bound, smoothed_targets
from methods.core.threat import project

Mode = Literal["train", "eval"]


class Learner(Protocol):
    """The network and its optimiser, which the harness supplies."""

    def logits(self, images: Tensor, mode: Mode, *, frozen: bool = False, exact: bool = False) -> Tensor: ...

    def features(self, images: Tensor, mode: Mode) -> Tensor: ...

    def gradient(self, loss: Tensor, images: Tensor, *, keep_graph: bool, differentiable: bool) -> Tensor: ...

    def descend(self, loss: Tensor, images: Tensor | None) -> None: ...

    def log(self, name: str, value: Tensor | float) -> None: ...


@dataclass(kw_only=True)
class Step:
    """A batch, and all that a method can do with it. Images are (batch, channels, height, width) in [0, 1]."""

    images: Tensor
    labels: Tensor
    indices: Tensor  # of the images in the training set
    eps: float
    epoch: int  # from 0
    epochs: int
    batch_index: int  # from 0 in every epoch
    noise: Noise
    _learner: Learner
    _smoothing: float
    _qub_share: float | None  # None in a plain row
    _clean_logits: Tensor | None = field(default=None, init=False)
    _used_objective: bool = field(default=False, init=False)

    def logits(self, images: Tensor, mode: Mode = "train", *, exact: bool = False) -> Tensor:
        """A forward pass. In train mode it moves BatchNorm's statistics, with or without gradient.

        An `exact` one never runs in bf16, whose rounding would swamp a difference of nearly equal losses.
        """
        return self._learner.logits(images, mode, exact=exact)

    def features(self, images: Tensor, mode: Mode = "train") -> Tensor:
        """The input of the network's last linear layer, without gradient."""
        return self._learner.features(images, mode)

    def project(self, images: Tensor) -> Tensor:
        """The nearest valid images within eps of the clean ones."""
        return project(images, self.images, self.eps)

    def attack_loss(self, logits: Tensor) -> Tensor:
        """Mean cross-entropy against the true labels, never smoothed: what attacks maximise."""
        return functional.cross_entropy(logits, self.labels)

    def cross_entropy(self, logits: Tensor) -> Tensor:
        """Mean cross-entropy with the protocol's label smoothing: what training minimises."""
        return functional.cross_entropy(logits, self.labels, label_smoothing=self._smoothing)

    def input_gradient(self, images: Tensor, mode: Mode, loss: Callable[[Tensor], Tensor] | None = None) -> Tensor:
        """The gradient at `images` of `loss(logits)`, by default `attack_loss`. The weights get none."""
        with torch.enable_grad():
            images = images.detach().requires_grad_()
            value = (loss or self.attack_loss)(self._learner.logits(images, mode, frozen=True))
            return self._learner.gradient(value, images, keep_graph=False, differentiable=False)

    def gradient(self, loss: Tensor, images: Tensor, *, differentiable: bool = False) -> Tensor:
        """The gradient of `loss` in `images`. The graph is kept, so that the training loss can use it again."""
        return self._learner.gradient(loss, images, keep_graph=True, differentiable=differentiable)

    def objective(self, adversarial_logits: Tensor) -> Tensor:
        """The row's loss on adversarial images: cross-entropy, QUB or their mix."""
        self._used_objective = True
        plain = self.cross_entropy(adversarial_logits)
        if self._qub_share is None:
            return plain
        targets = smoothed_targets(self.labels, adversarial_logits, self._smoothing)
        bound = quadratic_upper_bound(self._clean_forward(), adversarial_logits, targets).mean()
        return self._qub_share * bound + (1 - self._qub_share) * plain

    def descend(self, loss: Tensor, images: Tensor | None = None) -> None:
        """Update the weights. The same backward pass leaves the gradient of `loss` in `images.grad`."""
        if self._qub_share is not None and not self._used_objective:
            raise RuntimeError(
                "this QUB row would train without QUB: build the loss from step.objective(logits), "
                "or register the method with qub=False"
            )
        self._learner.descend(loss, images)
        self._clean_logits = None

    def log(self, **values: Tensor | float) -> None:
        """Add each value's mean over the epoch to the run's history."""
        for name, value in values.items():
            self._learner.log(name, value)

    def _clean_forward(self) -> Tensor:
        if self._clean_logits is None:
            self._clean_logits = self.logits(self.images)
        return self._clean_logits
