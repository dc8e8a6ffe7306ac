"""Following a device's computation in float64 on the CPU.

Two free runs of a sign-gradient attack part ways at the first gradient that rounds to the other sign, so their ends
say little. Here the device runs first, and a tape keeps what passes in and out of its network. The float64 run then
computes each of those values itself, notes how far off the device was, and goes on from the device's value.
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
GATES = "a ReLU"
WINNERS = "a max-pool"
LOSS_SLOPES = "slopes of the loss"
# Those can be a difference of nearly equal numbers, as where TRADES starts. Shorter ones are held to this length.
SHORTEST_SLOPES = 0.01
# A saturated softmax gives gradients that are too small for fp32.
UNDERFLOW = 1e-20


class OutOfStep(Exception):
    """The float64 run has taken another path than the device."""


class ReferenceTrace:
    def __init__(self) -> None:
        self.errors: dict[str, float] = {}  # the largest relative error of each kind of value
        # Each call's gradients have a track of their own, since a GPU's autograd visits calls in another order.
        self._tracks: dict[object, deque[tuple[str, Tensor]]] = defaultdict(deque)
        self._calls = 0
        self._is_following = False
        self._is_in_network = False

    @contextmanager
    def recording(self) -> Iterator[None]:
        """Run on the device within this."""
        with _SameChoices(self):
            yield

    @contextmanager
    def following(self) -> Iterator[None]:
        """Then run the same code on the CPU within this, where new tensors are float64."""
        self._is_following = True
        self._calls = 0
        torch.set_default_dtype(torch.float64)
        try:
            with _SameChoices(self):
                yield
        finally:
            torch.set_default_dtype(torch.float32)
        if left := next(filter(None, self._tracks.values()), None):
            raise OutOfStep(f"the device went on to {left[0][0]} where float64 stopped")

    def meet(self, kind: str, value: Tensor, track: object = None) -> Tensor:
        """Return the device's value, with the graph of `value`."""
        values = self._tracks[track]
        if not self._is_following:
            values.append((kind, value.detach().to("cpu", copy=True)))
            return value
        kept_kind, kept = values.popleft() if values else ("its end", value)
        if (kept_kind, kept.shape) != (kind, value.shape):
            raise OutOfStep(f"the device came to {kept_kind} where float64 came to {kind}")
        if kind in (DRAW, GATES, WINNERS):
            return kept
        kept = kept.double()
        own = value.detach()
        error = relative_error(kept, own, SHORTEST_SLOPES if kind == LOSS_SLOPES else UNDERFLOW)
        self.errors[kind] = max(self.errors.get(kind, 0), error)
        return kept + (value - own)

    def watch(self, network: nn.Module) -> None:
        """Meet at the network's images, its logits and the gradients in both."""

        def enter(_: nn.Module, inputs: tuple[Tensor]) -> Tensor:
            self._is_in_network = True
            self._calls += 1
            images = self.meet("images", inputs[0])
            if images.requires_grad and torch.is_grad_enabled():
                images = images.view_as(images)  # so that each call has a hook of its own
                images.register_hook(partial(self.meet, "input gradients", track=(self._calls, "in")))
            return images

        def leave(_: nn.Module, __: object, logits: Tensor) -> Tensor:
            self._is_in_network = False
            logits = self.meet("logits", logits)
            if logits.requires_grad:
                logits.register_hook(partial(self.meet, LOSS_SLOPES, track=(self._calls, "out")))
            return logits

        network.register_forward_pre_hook(enter)
        network.register_forward_hook(leave)

    def align_gates(self, inputs: Tensor) -> None:
        """Open the same ReLUs as the device did. Rounding flips a few, which moves a bf16 gradient by a third."""
        if self._is_in_network:
            is_open = self.meet(GATES, inputs > 0)
            if self._is_following:
                inputs.data[is_open & (inputs <= 0)] = TINY
                inputs.data[~is_open & (inputs > 0)] = -TINY

    def align_winners(self, inputs: Tensor, pooled: Tensor, winners: Tensor) -> Tensor:
        """Return what a max-pool gives if the same pixels win as on the device."""
        if not self._is_in_network:
            return pooled
        winners = self.meet(WINNERS, winners)
        return inputs.flatten(-2).gather(-1, winners.flatten(-2)).view_as(winners) if self._is_following else pooled

    @torch.no_grad()
    def meet_in_place(self, kind: str, tensors: list[Tensor]) -> None:
        """Meet at all of `tensors` as one value, and overwrite them with the device's."""
        met = self.meet(kind, torch.cat([tensor.flatten() for tensor in tensors]))
        for tensor, part in zip(tensors, met.split([tensor.numel() for tensor in tensors]), strict=True):
            tensor.copy_(part.view(tensor.shape))


def relative_error(found: Tensor, expected: Tensor, shortest: float) -> float:
    """Return the Euclidean distance as a share of the larger length, or infinity if either holds NaN."""
    if found.equal(expected):
        return 0
    length = torch.maximum(found.norm(), expected.norm()).clamp(min=shortest)
    error = float((found - expected).norm() / length)
    return error if math.isfinite(error) else math.inf


class _SameChoices(TorchFunctionMode):
    """Gives the float64 run the device's random numbers and kinks. Dropout draws in its kernel, so it is left out."""

    def __init__(self, tape: ReferenceTrace) -> None:
        super().__init__()
        self._tape = tape

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in DROPOUTS:
            return args[0]
        if func in RELUS:
            self._tape.align_gates(args[0])
        if func is Tensor.float:  # as FAB calls it
            return args[0].to(torch.get_default_dtype())
        result = func(*args, **(kwargs or {}))
        if func is functional.max_pool2d:
            _, winners = func(*args, **kwargs | {"return_indices": True})
            return self._tape.align_winners(args[0], result, winners)
        if func in DRAWS:
            result.data.copy_(self._tape.meet(DRAW, result))
        return result
