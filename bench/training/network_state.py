"""The tensors of a network that are averaged, or kept from changing."""

from collections.abc import Iterator
from contextlib import contextmanager

from torch import Tensor, nn


def floating_state(model: nn.Module) -> list[Tensor]:
    """Return the weights and BatchNorm's statistics, without gradient. One that layers share is there once."""
    tensors = dict.fromkeys(model.state_dict(keep_vars=True).values())
    return [tensor.detach() for tensor in tensors if tensor.is_floating_point()]


@contextmanager
def keeping_buffers(model: nn.Module) -> Iterator[None]:
    """Put the model's buffers, such as BatchNorm's statistics, back afterwards."""
    kept = {name: buffer.clone() for name, buffer in model.named_buffers()}
    yield
    for name, buffer in model.named_buffers():
        # Unseen by autograd, as BatchNorm moved them, or the backward pass of an earlier forward would refuse to run.
        buffer.data.copy_(kept[name])
