"""Saving whatever a method has assigned to `self`, so that no plug-in has to write code for resuming."""

from typing import Any

import torch
from torch import Tensor

from bench.common.errors import BadInput
from methods import Method, Noise, Setup

PLAIN_TYPES = (type(None), bool, int, float, str)


def modules_of(method: Method) -> set[str]:
    """Its attributes that save themselves, such as networks and optimisers."""
    return {name for name, value in vars(method).items() if hasattr(value, "state_dict")}


def method_state(method: Method, prepared: set[str]) -> dict[str, Any]:
    """Only the modules that `prepare` made, `prepared`, will be there to load into."""
    return {
        name: {"state_dict": value.state_dict()} if name in prepared else _saved(value, name)
        for name, value in vars(method).items()
        if not _is_constant(value)
    }


def restore_method(method: Method, state: dict[str, Any], device: torch.device) -> None:
    """Onto a method that has been prepared."""
    optimizers = [value for value in vars(method).values() if isinstance(value, torch.optim.Optimizer)]
    held = {tensor for optimizer in optimizers for group in optimizer.param_groups for tensor in group["params"]}
    for name, saved in state.items():
        setattr(method, name, _restored(saved, getattr(method, name, None), device, held))


def _is_constant(value: Any) -> bool:
    """`prepare` makes these again."""
    return isinstance(value, Setup | Noise | torch.device | torch.dtype) or (
        callable(value) and not hasattr(value, "state_dict")
    )


def _saved(value: Any, name: str) -> Any:
    if type(value) in PLAIN_TYPES:
        return value
    if isinstance(value, Tensor):
        return value.detach()
    if type(value) in (list, tuple):
        return type(value)(_saved(item, name) for item in value)
    if type(value) is dict:
        return {_saved(key, name): _saved(item, name) for key, item in value.items()}
    raise BadInput(
        f"self.{name} holds a {type(value).__name__}, which cannot be saved for resuming. State is tensors, numbers "
        "and text, alone or in lists, tuples and dicts, and modules or optimisers that prepare() assigns to self."
    )


def _restored(saved: Any, current: Any, device: torch.device, held: set[Tensor]) -> Any:
    if isinstance(saved, dict) and saved.keys() == {"state_dict"}:
        current.load_state_dict(saved["state_dict"])
        return current
    if isinstance(saved, Tensor):
        if isinstance(current, Tensor) and (current.requires_grad or current in held):
            current.data = saved.to(current.device)  # an optimiser may hold this very tensor
            return current
        return saved.to(current.device if isinstance(current, Tensor) else device)
    if isinstance(current, Tensor) and type(saved) in (int, float):  # a count that was once kept on the host
        return current.new_tensor(saved)
    if isinstance(saved, list | tuple):
        known = dict(enumerate(current)) if isinstance(current, list | tuple) else {}
        return type(saved)(_restored(item, known.get(index), device, held) for index, item in enumerate(saved))
    if isinstance(saved, dict):
        known = current if isinstance(current, dict) else {}
        return {key: _restored(item, known.get(key), device, held) for key, item in saved.items()}
    return saved
