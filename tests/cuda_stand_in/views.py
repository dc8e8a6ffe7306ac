"""Device memory as the CPU's kernels see it. A value here is an operator's argument or result, or a list of them."""

from contextlib import contextmanager

import torch
from torch import Tensor

CPU = torch.device("cpu")
SEQUENCES = list, tuple


@contextmanager
def unobserved():
    """Hide the stand-in's own operators from autograd and from the modes of the code under test."""
    with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch(), torch._C._AutoDispatchBelowAutograd():
        yield


def on_host(value):
    """Return the value as a CPU's kernel takes it."""
    if isinstance(value, Tensor):
        return _view_of_address(value) if value.is_cuda else value.detach()
    if isinstance(value, SEQUENCES):
        return [on_host(each) for each in value]
    if isinstance(value, torch.Generator):
        return None
    return CPU if isinstance(value, torch.device) else value


def _view_of_address(tensor):
    """As with a pointer in a graph, the view does not keep the memory alive."""
    shape, strides = tensor.shape, tensor.stride()
    if not tensor.numel():
        return torch.empty(shape, dtype=tensor.dtype, device=CPU)
    size = tensor.untyped_storage().nbytes() - tensor.storage_offset() * tensor.itemsize
    memory = torch._C._construct_storage_from_data_pointer(tensor.data_ptr(), CPU, size)
    return torch.empty(0, dtype=tensor.dtype, device=CPU).set_(memory, 0, shape, strides)


def tensors_in(value):
    if isinstance(value, SEQUENCES):
        return [tensor for each in value for tensor in tensors_in(each)]
    return [value] if isinstance(value, Tensor) else []


def empty_like(value, device):
    if isinstance(value, SEQUENCES):
        return type(value)(empty_like(each, device) for each in value)
    if isinstance(value, Tensor):
        return torch.empty_strided(value.shape, value.stride(), dtype=value.dtype, device=device)
    return value


def fill(outputs, values):
    """Copy a CPU kernel's results to a CUDA kernel's. The two differ in what they save for their backward passes."""
    if isinstance(outputs, list):
        for output, value in zip(outputs, values, strict=False):
            fill(output, value)
        return
    is_shared_result = isinstance(outputs, Tensor) and isinstance(values, Tensor) and outputs.shape == values.shape
    if is_shared_result and outputs.data_ptr() != values.data_ptr():
        outputs.copy_(values)
