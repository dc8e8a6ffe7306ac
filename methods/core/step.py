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

# The network's mode in a forward pass. In "train", dropout is on and BatchNorm uses the batch's own statistics.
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
    """A batch, and all that a method can do with it.

    Attributes:
        images: The clean images after augmentation, shaped (batch, channels, height, width), in [0, 1].
        labels: Their true classes, shaped (batch,), from 0 to classes - 1.
        indices: Their places in the training set, shaped (batch,), from 0 to `Setup.samples` - 1.
        eps: The L-infinity radius in pixel units, between 0 and 1.
        epoch: The current pass over the data, from 0 to `epochs` - 1.
        epochs: The number of passes in the run. A method that replays its batches makes fewer than `train.epochs`.
        batch_index: The place of the batch in its epoch, from 0.
        noise: The method's random numbers. A draw is shaped as `images` unless it is given a shape.
    """

    images: Tensor
    labels: Tensor
    indices: Tensor
    eps: float
    epoch: int
    epochs: int
    batch_index: int
    noise: Noise
    _learner: Learner
    _smoothing: float
    _qub_share: float | None  # None in a plain row
    _clean_logits: Tensor | None = field(default=None, init=False)
    _used_objective: bool = field(default=False, init=False)

    def logits(self, images: Tensor, mode: Mode = "train", *, exact: bool = False) -> Tensor:
        """Run the network, and return its logits, shaped (n, classes).

        Args:
            images: Any number of images, shaped (n, channels, height, width), on the scale of [0, 1], taken unclipped.
            mode: "train" or "eval". In train mode the pass moves BatchNorm's statistics, with or without gradient.
            exact: Whether to keep the pass out of bf16, whose rounding would swamp a difference of nearly equal losses.
        """
        return self._learner.logits(images, mode, exact=exact)

    def features(self, images: Tensor, mode: Mode = "train") -> Tensor:
        """Run the network, and return the input of its last linear layer, shaped (n, features), without gradient.

        The network must have such a layer: `Setup.features` is its width, or None if there is none.

        Args:
            images: Any number of images, shaped (n, channels, height, width), on the scale of [0, 1].
            mode: "train" or "eval", as for `logits`.
        """
        return self._learner.features(images, mode)

    def project(self, images: Tensor) -> Tensor:
        """Return the nearest images in [0, 1] that are within eps of the clean ones in every pixel.

        Args:
            images: One for each clean image, shaped as `self.images`, with any values.
        """
        return project(images, self.images, self.eps)

    def attack_loss(self, logits: Tensor) -> Tensor:
        """Return the mean cross-entropy against the true labels, never smoothed. Attacks maximise this scalar.

        Args:
            logits: A row for each image of the batch, shaped (batch, classes).
        """
        return functional.cross_entropy(logits, self.labels)

    def cross_entropy(self, logits: Tensor) -> Tensor:
        """Return the mean cross-entropy with the protocol's label smoothing. Training minimises this scalar.

        Args:
            logits: A row for each image of the batch, shaped (batch, classes).
        """
        return functional.cross_entropy(logits, self.labels, label_smoothing=self._smoothing)

    def input_gradient(self, images: Tensor, mode: Mode, loss: Callable[[Tensor], Tensor] | None = None) -> Tensor:
        """Run the network, and return the gradient of a loss in `images`, shaped as them. The weights get none.

        The result has no graph behind it. This also works under `torch.no_grad`.

        Args:
            images: Where to take the gradient, shaped as `self.images`, on the scale of [0, 1].
            mode: "train" or "eval", as for `logits`.
            loss: A function from the logits, shaped (batch, classes), to a scalar. The default is `attack_loss`.
        """
        with torch.enable_grad():
            images = images.detach().requires_grad_()
            logits = self._learner.logits(images, mode, frozen=True)
            loss_of = loss or self.attack_loss
            value = loss_of(logits)
            return self._learner.gradient(value, images, keep_graph=False, differentiable=False)

    def gradient(self, loss: Tensor, images: Tensor, *, differentiable: bool = False) -> Tensor:
        """Return the gradient in `images`, shaped as them, of a loss that is already computed.

        The graph is kept, so that the training loss can use it again.

        Args:
            loss: A scalar that was computed from `images`.
            images: The input of that computation, shaped (n, channels, height, width). It must require a gradient.
            differentiable: Whether the result gets a graph of its own, so that the training loss can depend on it.
        """
        return self._learner.gradient(loss, images, keep_graph=True, differentiable=differentiable)

    def objective(self, adversarial_logits: Tensor) -> Tensor:
        """Return the row's scalar loss on adversarial images: cross-entropy, the quadratic upper bound (QUB) or a mix.

        QUB needs the clean logits too. They come from one pass in train mode, which `Method.clean_forward` places.

        Args:
            adversarial_logits: The logits of the batch's adversarial images, shaped (batch, classes).
        """
        self._used_objective = True
        plain = self.cross_entropy(adversarial_logits)
        if self._qub_share is None:
            return plain
        targets = smoothed_targets(self.labels, adversarial_logits, self._smoothing)
        bound = quadratic_upper_bound(self._clean_forward(), adversarial_logits, targets).mean()
        return self._qub_share * bound + (1 - self._qub_share) * plain

    def descend(self, loss: Tensor, images: Tensor | None = None) -> None:
        """Update the weights with one backward pass and one step of the optimiser.

        Args:
            loss: The scalar to minimise. In a QUB row it must be built from `objective`.
            images: An input of `loss` that requires a gradient. If it is given, the same backward pass leaves the
                gradient of `loss` in `images.grad`.
        """
        if self._qub_share is not None and not self._used_objective:
            raise RuntimeError(
                "this QUB row would train without QUB: build the loss from step.objective(logits), "
                "or register the method with qub=False"
            )
        self._learner.descend(loss, images)
        self._clean_logits = None

    def log(self, **values: Tensor | float) -> None:
        """Add each value's mean over the epoch to the run's history.

        Args:
            **values: Numbers, or tensors of any shape, by the name to record. A tensor counts as its mean.
        """
        for name, value in values.items():
            self._learner.log(name, value)

    def _clean_forward(self) -> Tensor:
        """Return the logits of the clean images, computed at most once for each update of the weights."""
        if self._clean_logits is None:
            self._clean_logits = self.logits(self.images)
        return self._clean_logits
