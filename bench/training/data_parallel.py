"""Data parallelism: splitting each pass through the network among the ranks of a process group.

Every rank runs the whole method on the whole batch, with the same noise and state. Only the network's passes are
split: each rank takes its share of the images, and all ranks get every logit and input gradient back. So a method sees
what it would see in one process, even if it couples the images or keeps state for each.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from bench.core.config import MIN_BATCH_PER_RANK
from bench.core.distributed import DistributedContext
from bench.training.learner import NetworkLearner
from bench.training.randomness import stream_seed
from methods import Mode


class SplitLearner(NetworkLearner):
    """BatchNorm normalises each share by its own statistics, and all ranks keep rank 0's running statistics."""

    def __init__(self, group: DistributedContext, model: nn.Module, example: Tensor, *arguments: Any) -> None:
        super().__init__(model, example, *arguments)
        self._group = group
        self._batch_size = len(example)
        self._checksum = torch.zeros((), dtype=torch.float64, device=example.device)

    @contextmanager
    def updating(self, batch_size: int) -> Iterator[None]:
        self._batch_size = batch_size
        yield
        self._group.broadcast(list(self.model.buffers()))

    def ranks_agree(self) -> bool:
        checksum = repr(float(self._checksum))
        self._checksum.zero_()
        return self._group.agrees_on(checksum)

    def gradient(self, loss: Tensor, images: Tensor, *, keep_graph: bool, differentiable: bool) -> Tensor:
        self._checksum += loss.detach().sum()
        return super().gradient(loss, images, keep_graph=keep_graph, differentiable=differentiable)

    def descend(self, loss: Tensor, images: Tensor | None) -> None:
        self._checksum += loss.detach().sum()
        super().descend(loss, images)

    def weight_gradient(self, loss: Callable[[], Tensor]) -> dict[str, Tensor]:
        # Copied, since autograd may return one tensor for two weights, or one whose elements share their memory.
        gradients = {name: gradient.clone() for name, gradient in super().weight_gradient(loss).items()}
        self._group.all_reduce(list(gradients.values()))
        return gradients

    def blend(self, copy: nn.Module, share: Tensor | float) -> None:
        self._group.broadcast(list(self.model.buffers()))
        super().blend(copy, share)

    def _finish_gradients(self) -> None:
        weights = list(self._parameters.values())
        # A network may skip a layer in one process and not in another.
        used = self._group.any_of([weight.grad is not None for weight in weights])
        for weight, is_used in zip(weights, used, strict=True):
            if is_used and weight.grad is None:
                weight.grad = torch.zeros_like(weight)
        self._group.all_reduce([weight.grad for weight in weights if weight.grad is not None])
        super()._finish_gradients()

    def _forward(self, network: Callable[[Tensor], Tensor], images: Tensor, mode: Mode, exact: bool = False) -> Tensor:
        totals = images.detach().flatten(1).sum(1).double()
        self._checksum += totals.cumsum(0).sum()  # which depends on their order too
        with self._own_dropout(images.device):
            return super()._forward(network, images, mode, exact)

    def _network_input(self, images: Tensor) -> Tensor:
        replica = _Replicate.apply(images, self._group)
        indices = self._own_indices(images)
        return super()._network_input(replica.clone()) if indices is None else replica[indices]

    def _network_output(self, images: Tensor, rows: Tensor) -> Tensor:
        rows = super()._network_output(images, rows)
        indices = self._own_indices(images)
        if indices is None:
            own = rows if self._group.rank == 0 else 0 * rows
        else:
            own = rows.new_zeros(len(images), *rows.shape[1:]).index_copy(0, indices, rows)
        return _AllReduce.apply(own, self._group)

    def _own_indices(self, images: Tensor) -> Tensor | None:
        """Return the indices of this process's images, or None if there are too few to split.

        Where a method stacks several versions of the batch, all versions of an image go to one process, and so are
        normalised alike.
        """
        period = self._batch_size if len(images) % self._batch_size == 0 else len(images)
        if period < MIN_BATCH_PER_RANK * self._group.size:
            return None
        stacked = torch.arange(len(images), device=images.device).view(-1, period)
        return stacked[:, self._group.rank :: self._group.size].flatten()

    @contextmanager
    def _own_dropout(self, device: torch.device) -> Iterator[None]:
        """Seed the network's dropout differently on each rank, and keep the method's random stream shared."""
        on_gpu = device.type == "cuda"
        generator = torch.cuda.default_generators[device.index] if on_gpu else torch.default_generator
        shared = generator.get_state()
        # Seeded from the pass count, so that there is no further state to save.
        generator.manual_seed(stream_seed(generator.initial_seed(), self.counters.passes, self._group.rank))
        try:
            yield
        finally:
            generator.set_state(shared)


# Each of these two is the other's derivative, so a pass can be differentiated any number of times.
class _AllReduce(torch.autograd.Function):
    """All-reduce in the forward pass, and the identity in the backward pass."""

    @staticmethod
    def forward(ctx: Any, own: Tensor, group: DistributedContext) -> Tensor:
        ctx.group = group
        total = own.clone(memory_format=torch.contiguous_format)
        group.all_reduce([total])
        return total

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return _Replicate.apply(gradient, ctx.group), None


class _Replicate(torch.autograd.Function):
    """The identity in the forward pass, and all-reduce in the backward pass."""

    @staticmethod
    def forward(ctx: Any, shared: Tensor, group: DistributedContext) -> Tensor:
        ctx.group = group
        return shared.view_as(shared)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return _AllReduce.apply(gradient, ctx.group), None
