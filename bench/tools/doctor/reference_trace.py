"""Replaying a device's computation in float64 on the CPU.

Two independent runs of a sign-gradient attack diverge at the first gradient that rounds to the other sign, so their
results cannot be compared. Here the device runs first, and a trace records the inputs and outputs of its network. The
float64 run then computes each of those values itself, notes the device's error, and goes on from the device's value.
"""

import math
from collections import defaultdict, deque
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

DRAWS = {
    *(torch.rand, torch.randn, torch.randint, torch.randperm, torch.normal, torch.bernoulli, torch.multinomial),
    *(torch.rand_like, torch.randn_like, torch.randint_like),
    *(Tensor.uniform_, Tensor.normal_, Tensor.bernoulli_, Tensor.random_),
    *(nn.init.uniform_, nn.init.normal_, nn.init.kaiming_uniform_),
}
DROPOUTS = {functional.dropout, functional.dropout1d, functional.dropout2d, functional.dropout3d}
RELUS = {functional.relu, functional.leaky_relu, torch.relu, torch.relu_, Tensor.relu, Tensor.relu_}
TINY = 1e-30

# These kinds of value are taken over without being compared.
DRAW = "random numbers"
RELU_MASK = "a ReLU"
POOL_INDICES = "a max-pool"
LOSS_DERIVATIVES = "derivatives of the loss"
# Those can be a difference of nearly equal numbers, as where TRADES starts, so their norm counts as at least this.
MIN_DERIVATIVE_NORM = 0.01
# A saturated softmax gives gradients that are too small for fp32.
UNDERFLOW = 1e-20


class TraceMismatch(Exception):
    """The float64 run has taken another path than the device."""


class ReferenceTrace:
    def __init__(self) -> None:
        self.errors: dict[str, float] = {}  # the largest relative error of each kind of value
        # Each call's gradients have a queue of their own, since a GPU's autograd visits calls in another order.
        self._queues: dict[object, deque[tuple[str, Tensor]]] = defaultdict(deque)
        self._calls = 0
        self._is_replaying = False
        self._is_in_network = False

    @contextmanager
    def recording(self) -> Iterator[None]:
        """Record the code that runs on the device in this context."""
        with _SameChoices(self):
            yield

    @contextmanager
    def replaying(self) -> Iterator[None]:
        """Replay the same code on the CPU in this context, where new tensors are float64."""
        self._is_replaying = True
        self._calls = 0
        torch.set_default_dtype(torch.float64)
        try:
            with _SameChoices(self):
                yield
        finally:
            torch.set_default_dtype(torch.float32)
        if left := next(filter(None, self._queues.values()), None):
            raise TraceMismatch(f"the device went on to {left[0][0]} where float64 stopped")

    def sync(self, kind: str, value: Tensor, queue: object = None) -> Tensor:
        """Record `value`. In the replay, note the device's error and return its value, with the graph of `value`."""
        values = self._queues[queue]
        if not self._is_replaying:
            values.append((kind, value.detach().to("cpu", copy=True)))
            return value
        recorded_kind, recorded = values.popleft() if values else ("its end", value)
        if (recorded_kind, recorded.shape) != (kind, value.shape):
            raise TraceMismatch(f"the device came to {recorded_kind} where float64 came to {kind}")
        if kind in (DRAW, RELU_MASK, POOL_INDICES):
            return recorded
        recorded = recorded.double()
        own = value.detach()
        error = relative_error(recorded, own, MIN_DERIVATIVE_NORM if kind == LOSS_DERIVATIVES else UNDERFLOW)
        self.errors[kind] = max(self.errors.get(kind, 0), error)
        return recorded + (value - own)

    def watch(self, network: nn.Module) -> None:
        """Trace the network's images, its logits and the gradients in both."""

        def enter(_: nn.Module, inputs: tuple[Tensor]) -> Tensor:
            self._is_in_network = True
            self._calls += 1
            images = self.sync("images", inputs[0])
            if images.requires_grad and torch.is_grad_enabled():
                images = images.view_as(images)  # so that each call has a hook of its own
                images.register_hook(partial(self.sync, "input gradients", queue=(self._calls, "in")))
            return images

        def leave(_: nn.Module, __: object, logits: Tensor) -> Tensor:
            self._is_in_network = False
            logits = self.sync("logits", logits)
            if logits.requires_grad:
                logits.register_hook(partial(self.sync, LOSS_DERIVATIVES, queue=(self._calls, "out")))
            return logits

        network.register_forward_pre_hook(enter)
        network.register_forward_hook(leave)

    def align_relu(self, inputs: Tensor) -> None:
        """Activate the same ReLUs as the device did. Rounding flips a few, which moves a bf16 gradient by a third."""
        if self._is_in_network:
            is_active = self.sync(RELU_MASK, inputs > 0)
            if self._is_replaying:
                inputs.data[is_active & (inputs <= 0)] = TINY
                inputs.data[~is_active & (inputs > 0)] = -TINY

    def align_max_pool(self, inputs: Tensor, pooled: Tensor, indices: Tensor) -> Tensor:
        """Return what a max-pool gives if it picks the same pixels as on the device."""
        if not self._is_in_network:
            return pooled
        indices = self.sync(POOL_INDICES, indices)
        return inputs.flatten(-2).gather(-1, indices.flatten(-2)).view_as(indices) if self._is_replaying else pooled

    @torch.no_grad()
    def sync_in_place(self, kind: str, tensors: list[Tensor]) -> None:
        """Trace all of `tensors` as one value, and overwrite them with the device's."""
        synced = self.sync(kind, torch.cat([tensor.flatten() for tensor in tensors]))
        for tensor, part in zip(tensors, synced.split([tensor.numel() for tensor in tensors]), strict=True):
            tensor.copy_(part.view(tensor.shape))


def relative_error(found: Tensor, expected: Tensor, min_norm: float) -> float:
    """Return the Euclidean distance relative to the larger norm, or infinity if either holds NaN."""
    if found.equal(expected):
        return 0
    length = torch.maximum(found.norm(), expected.norm()).clamp(min=min_norm)
    error = float((found - expected).norm() / length)
    return error if math.isfinite(error) else math.inf


class _SameChoices(TorchFunctionMode):
    """Gives the float64 run the device's random numbers, ReLU masks and max-pool indices. Dropout is skipped."""

    def __init__(self, trace: ReferenceTrace) -> None:
        super().__init__()
        self._trace = trace

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in DROPOUTS:
            return args[0]
        if func in RELUS:
            self._trace.align_relu(args[0])
        if func is Tensor.float:  # as FAB calls it
            return args[0].to(torch.get_default_dtype())
        result = func(*args, **(kwargs or {}))
        if func is functional.max_pool2d:
            _, indices = func(*args, **kwargs | {"return_indices": True})
            return self._trace.align_max_pool(args[0], result, indices)
        if func in DRAWS:
            result.data.copy_(self._trace.sync(DRAW, result))
        return result
