"""Copying a network, and keeping or averaging its state."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager

from torch import Tensor, nn


def copy_of(model: nn.Module) -> nn.Module:
    """Return a deep copy, even if a layer holds a computed tensor, as one with weight normalisation does."""
    held = [value for module in model.modules() for value in vars(module).values()]
    computed = [value for value in held if isinstance(value, Tensor) and not value.is_leaf]
    return copy.deepcopy(model, {id(tensor): tensor.detach().clone() for tensor in computed})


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
