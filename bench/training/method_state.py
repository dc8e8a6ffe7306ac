"""Saving whatever a method has assigned to `self`, so that no plug-in has to write code for resuming."""

from typing import Any

import torch
from torch import Tensor

from bench.core.errors import BadInput
from bench.training.optim import load_optimizer
from methods import Method, Noise, Setup
from methods.core.threat import Ball

PLAIN_TYPES = (type(None), bool, int, float, str)


def modules_of(method: Method) -> set[str]:
    """Return the names of the method's attributes that have a `state_dict`, such as networks and optimisers."""
    return {name for name, value in vars(method).items() if hasattr(value, "state_dict")}


def optimizers_of(method: Method) -> list[torch.optim.Optimizer]:
    """Return the optimisers that a method has made for weights of its own."""
    return [value for value in vars(method).values() if isinstance(value, torch.optim.Optimizer)]


def differentiable_state(method: Method) -> set[str]:
    """Return the names of the method's tensors that require a gradient."""
    return {name for name, value in vars(method).items() if isinstance(value, Tensor) and value.requires_grad}


def detach_state(method: Method, keep: set[str]) -> None:
    """Detach the method's tensors, except those in `keep`, so that they do not hold on to autograd graphs."""
    for name, value in vars(method).items():
        if isinstance(value, Tensor) and value.grad_fn is not None and name not in keep:
            setattr(method, name, value.detach())


def method_state(method: Method, prepared: set[str]) -> dict[str, Any]:
    """Return the method's state. `prepared` names the modules that `prepare` made: no others can be restored."""
    return {
        name: {"state_dict": value.state_dict()} if name in prepared else _saved(value, name)
        for name, value in vars(method).items()
        if not _is_constant(value)
    }


def restore_method(method: Method, state: dict[str, Any], device: torch.device) -> None:
    """Load a saved state into a method, after its `prepare`."""
    groups = [group for optimizer in optimizers_of(method) for group in optimizer.param_groups]
    optimized = {tensor for group in groups for tensor in group["params"]}
    for name, saved in state.items():
        setattr(method, name, _restored(saved, getattr(method, name, None), device, optimized))


def _is_constant(value: Any) -> bool:
    """Return whether the value need not be saved, since `prepare` makes it again."""
    is_function = callable(value) and not hasattr(value, "state_dict")
    return is_function or isinstance(value, Setup | Ball | Noise | torch.device | torch.dtype)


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


def _restored(saved: Any, current: Any, device: torch.device, optimized: set[Tensor]) -> Any:
    if isinstance(saved, dict) and saved.keys() == {"state_dict"} and hasattr(current, "load_state_dict"):
        if isinstance(current, torch.optim.Optimizer):
            load_optimizer(current, saved["state_dict"])
        else:
            current.load_state_dict(saved["state_dict"])
        return current
    if isinstance(saved, Tensor):
        if isinstance(current, Tensor) and (current.requires_grad or current in optimized):
            current.data = saved.to(current.device)  # an optimiser may hold this very tensor
            return current
        return saved.to(current.device if isinstance(current, Tensor) else device)
    if isinstance(current, Tensor) and type(saved) in (int, float):
        return current.new_tensor(saved)
    if isinstance(saved, list | tuple):
        known = dict(enumerate(current)) if isinstance(current, list | tuple) else {}
        return type(saved)(_restored(item, known.get(index), device, optimized) for index, item in enumerate(saved))
    if isinstance(saved, dict):
        known = current if isinstance(current, dict) else {}
        return {key: _restored(item, known.get(key), device, optimized) for key, item in saved.items()}
    return saved
