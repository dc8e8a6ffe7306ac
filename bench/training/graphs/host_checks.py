"""Detecting what a CUDA graph cannot replay: host synchronisations, and changes to Python's state."""

import operator
import random
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_leaves_with_path

from methods import Method

aten = torch.ops.aten
# These synchronise with the device, although no tag says so.
SYNCING_OPERATORS = {aten._linalg_svd, aten._linalg_eigh, aten._linalg_check_errors, aten.lift_fresh}
INDEXING_OPERATORS = {aten.index, aten.index_put, aten.index_put_}
SYNCING_TAGS = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


class HostSyncDetector(TorchDispatchMode):
    """Records the first operator that needs the host. On a GPU, it would make a capture fail."""

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self.device = device
        self.found: str | None = None

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if not self.found and self._needs_host(func, args, result):
            self.found = f"it needs the host, in {func.overloadpacket}"
        return result

    def _needs_host(self, func: Any, args: Any, result: Any) -> bool:
        if func.overloadpacket in INDEXING_OPERATORS:
            return any(index is not None and index.dtype == torch.bool for index in args[1])
        if func.overloadpacket in SYNCING_OPERATORS or SYNCING_TAGS & set(func.tags):
            return True
        if func._schema.is_mutable or func.overloadpacket is aten._to_copy:
            tensors = [leaf for leaf in tree_leaves((args[:1], result)) if isinstance(leaf, Tensor)]
            return any(tensor.device.type != self.device.type for tensor in tensors)
        return False


def host_state(method: Method, model: nn.Module, device: torch.device) -> dict[str, Any]:
    """Return the Python-side state of a method and its model, keyed by description. Tensors count by address."""
    state: dict[str, Any] = {f"self.{name}": _described(value) for name, value in vars(method).items()}
    algorithm, keys, *position = np.random.get_state()
    state["an attribute of the model"] = _described(model)
    state["Python's random generator"] = random.getstate()
    state["NumPy's random generator"] = algorithm, np.asarray(keys).tobytes(), position
    if device.type != "cpu":
        state["the CPU's random generator"] = torch.get_rng_state().tolist()
    return state


def _described(value: Any) -> list[Any]:
    if isinstance(value, nn.Module):
        # The mode is left out, since every forward pass sets it.
        value = [vars(module) | {"training": None} for module in value.modules()]
    elif hasattr(value, "state_dict"):
        value = value.state_dict()
    return [(path, _token(leaf)) for path, leaf in tree_leaves_with_path(value)]


def _token(leaf: Any) -> Any:
    if isinstance(leaf, Tensor):
        return leaf.data_ptr(), leaf.shape
    return repr(leaf) if isinstance(leaf, int | float | str | set) else id(leaf)


class WatchedIndex:
    """A proxy for `step.batch_index` that records whether its parity or its value is read. It is never 0."""

    def __init__(self, index: int) -> None:
        self._index = index
        self.parity_was_read = False
        self.value_was_read = False

    def value(self) -> int:
        self.value_was_read = True
        return self._index

    def __mod__(self, divisor: Any) -> Any:
        if divisor != 2:
            return self.value() % divisor
        self.parity_was_read = True
        return self._index % 2

    def __eq__(self, other: object) -> bool:
        return other != 0 and self.value() == other

    def __bool__(self) -> bool:
        return True

    def __hash__(self) -> int:
        return self.value()

    def __format__(self, style: str) -> str:
        return format(self.value(), style)

    __index__ = value


def _forward_to_value(name: str, operation: Callable[[Any, Any], Any]) -> None:
    setattr(WatchedIndex, f"__{name}__", lambda self, other: operation(self.value(), other))
    setattr(WatchedIndex, f"__r{name}__", lambda self, other: operation(other, self.value()))


for _name in ("add", "sub", "mul", "truediv", "floordiv", "pow", "and", "lt", "le", "gt", "ge"):
    _forward_to_value(_name, getattr(operator, f"__{_name}__"))
