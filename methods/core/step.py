"""One optimiser update, as a method sees it."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field, replace
from typing import Literal, Protocol

import torch
from torch import Tensor, nn
from torch.nn import functional

from methods.core.crops import Crops
from methods.core.noise import Noise
from methods.core.objectives import quadratic_upper_bound, smoothed_targets
from methods.core.threat import BALLS, Ball, Norm

# The network's mode in a forward pass. In "train", dropout is on and BatchNorm uses the batch's own statistics.
Mode = Literal["train", "eval"]


class Learner(Protocol):
    """The network and its optimiser, which the harness supplies."""

    def logits(self, images: Tensor, mode: Mode, *, frozen: bool = False, exact: bool = False) -> Tensor: ...

    def logits_and_features(self, images: Tensor, mode: Mode) -> tuple[Tensor, Tensor]: ...

    def gradient(self, loss: Tensor, images: Tensor, *, keep_graph: bool, differentiable: bool) -> Tensor: ...

    def descend(self, loss: Tensor, images: Tensor | None) -> None: ...

    def weights(self) -> dict[str, Tensor]: ...

    def weight_gradient(self, loss: Callable[[], Tensor]) -> dict[str, Tensor]: ...

    def shifted(self, shifts: Mapping[str, Tensor]) -> AbstractContextManager[None]: ...

    def blend(self, copy: nn.Module, share: Tensor | float) -> None: ...

    def log(self, name: str, value: Tensor | float) -> None: ...


@dataclass(kw_only=True)
class Step:
    """A batch, and the operations on the network that a method can use.

    Attributes:
        images: The clean images after augmentation, shaped (batch, channels, height, width), in [0, 1].
        labels: Their true classes, shaped (batch,), from 0 to classes - 1.
        indices: Their indices in the training set, shaped (batch,), from 0 to `Setup.samples` - 1.
        crops: Their crops and flips. It reads and writes what a method keeps for each image, in step with them.
        eps: The threat's radius in pixel units.
        epoch: The current pass over the data, from 0 to `epochs` - 1.
        epochs: The number of passes in the run. A method that replays its batches makes fewer than `train.epochs`.
        batch_index: The index of the batch in its epoch, from 0.
        noise: The method's random numbers. A draw is shaped as `images` unless it is given a shape.
    """

    images: Tensor
    labels: Tensor
    indices: Tensor
    crops: Crops
    eps: float
    epoch: int
    epochs: int
    batch_index: int
    noise: Noise
    _norm: Norm
    _learner: Learner
    _smoothing: float
    _attack_smoothing: float = 0.0
    _qub_share: float | None  # None in a plain row
    _clean_logits: Tensor | None = field(default=None, init=False)
    _used_objective: bool = field(default=False, init=False)

    @property
    def ball(self) -> Ball:
        """The threat. It can draw a start, find the steepest step, project and measure."""
        return BALLS[self._norm](self.eps)

    @property
    def objective_is_attack_loss(self) -> bool:
        """Whether `objective` is `attack_loss`, as it is without QUB if both are smoothed alike."""
        return self._qub_share is None and self._smoothing == self._attack_smoothing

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
        with torch.no_grad():
            return self.logits_and_features(images, mode)[1]

    def logits_and_features(self, images: Tensor, mode: Mode = "train") -> tuple[Tensor, Tensor]:
        """Return what `logits` and `features` do, from one pass and both with gradient."""
        return self._learner.logits_and_features(images, mode)

    def project(self, images: Tensor) -> Tensor:
        """Return the images, moved to within eps of the clean ones and into [0, 1].

        Args:
            images: One for each clean image, shaped as `self.images`, with any values.
        """
        return self.ball.project(images, self.images)

    def attack_loss(self, logits: Tensor, targets: Tensor | None = None) -> Tensor:
        """Return the mean cross-entropy that attacks maximise. Only `train.attack_smoothing` smooths its labels.

        Args:
            logits: A row for each image of the batch, shaped (batch, classes).
            targets: Class probabilities of the same shape, in place of the labels and that smoothing.
        """
        if targets is not None:
            return functional.cross_entropy(logits, targets)
        return functional.cross_entropy(logits, self.labels, label_smoothing=self._attack_smoothing)

    def cross_entropy(self, logits: Tensor) -> Tensor:
        """Return the mean cross-entropy with the protocol's label smoothing. Training minimises this scalar.

        Args:
            logits: A row for each image of the batch, shaped (batch, classes).
        """
        return functional.cross_entropy(logits, self.labels, label_smoothing=self._smoothing)

    def soft_targets(self, logits: Tensor, label_weight: float) -> Tensor:
        """Return class probabilities shaped as `logits`: `label_weight` on each label, and the rest spread evenly."""
        elsewhere = (1 - label_weight) / (logits.shape[1] - 1)
        return torch.full_like(logits, elsewhere).scatter_(1, self.labels[:, None], label_weight)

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

    def objective(
        self, adversarial_logits: Tensor, targets: Tensor | None = None, *, clean_logits: Tensor | None = None
    ) -> Tensor:
        """Return the row's scalar loss on adversarial images: cross-entropy, the quadratic upper bound (QUB) or a mix.

        QUB needs the clean logits too. They come from one pass in train mode, which `Method.clean_forward` places.

        Args:
            adversarial_logits: The logits of the batch's adversarial images, shaped (batch, classes).
            targets: Class probabilities of the same shape, in place of the labels and the protocol's smoothing.
            clean_logits: The method's own logits of `self.images`, with gradient, in place of that pass. Set
                `clean_forward = "last"` too, or the pass has already been made.
        """
        self._used_objective = True
        if targets is None:
            plain = self.cross_entropy(adversarial_logits)
        else:
            plain = functional.cross_entropy(adversarial_logits, targets)
        if self._qub_share is None:
            return plain
        if targets is None:
            targets = smoothed_targets(self.labels, adversarial_logits, self._smoothing)
        if clean_logits is None:
            clean_logits = self._clean_forward()
        bound = quadratic_upper_bound(clean_logits, adversarial_logits, targets).mean()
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

    def weights(self) -> dict[str, Tensor]:
        """Return the network's trainable weights by name, without gradient. They are not copies: only read them."""
        return self._learner.weights()

    def weight_gradient(self, loss: Callable[["Step"], Tensor]) -> dict[str, Tensor]:
        """Return the gradient of a loss in each of `weights`. BatchNorm's statistics and the log stay as they are.

        Args:
            loss: A function from a step to a scalar, such as `Method.loss`. It is given this step without QUB.
        """
        plain = replace(self, _qub_share=None)
        return self._learner.weight_gradient(lambda: loss(plain))

    @contextmanager
    def shifted_weights(self, shifts: Mapping[str, Tensor]) -> Iterator[None]:
        """Add `shifts` to the weights of those names, and subtract them when the context ends, even after `descend`.

        A QUB row makes its clean pass on entry, so that all of its bound comes from one set of weights.
        """
        with self._learner.shifted(shifts):
            self._clean_logits = None
            if self._qub_share is not None:
                self._clean_forward()
            yield
        self._clean_logits = None

    def blend(self, copy: nn.Module, share: Tensor | float) -> None:
        """Move the weights and statistics of `copy`, from `Setup.own_result`, `share` of the way to the network's."""
        self._learner.blend(copy, share)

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
