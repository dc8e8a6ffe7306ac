"""Making optimisers, and moving their state between the usual kernels and the fused ones that graphs need."""

from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from bench.core.config import Train

# They say how an optimiser runs, so a saved state has no say in them.
KERNEL_KEYS = ("foreach", "fused", "capturable")


def make_optimizer(parameters: list[Tensor], train: Train) -> Optimizer:
    """Return the recipe's optimiser for `parameters`."""
    return OPTIMIZERS[train.optimizer](parameters, train)


def _sgd(parameters: list[Tensor], train: Train) -> Optimizer:
    return torch.optim.SGD(
        parameters, train.lr, train.momentum, weight_decay=train.weight_decay, nesterov=train.nesterov
    )


def _adam(parameters: list[Tensor], train: Train) -> Optimizer:
    return torch.optim.Adam(parameters, train.lr, weight_decay=train.weight_decay)


def _adamw(parameters: list[Tensor], train: Train) -> Optimizer:
    """Biases and the scales of normalisation layers, which are known by their single axis, do not decay."""
    groups: list[dict[str, Any]] = [
        {"params": [weight for weight in parameters if weight.dim() > 1], "weight_decay": train.weight_decay},
        {"params": [weight for weight in parameters if weight.dim() <= 1], "weight_decay": 0.0},
    ]
    return torch.optim.AdamW([group for group in groups if group["params"]], train.lr)


OPTIMIZERS = {"sgd": _sgd, "adam": _adam, "adamw": _adamw}


def set_fused(optimizer: Optimizer, fused: bool) -> None:
    """Switch to kernels that never read a value on the host, where the optimiser has them, or back to its own."""
    for group in optimizer.param_groups:
        wanted = {"foreach": False, "fused": True, "capturable": all(each.is_cuda for each in group["params"])}
        if "fused" not in group:
            del wanted["foreach"]
        for key in wanted.keys() & group.keys():
            group[key] = wanted[key] if fused else optimizer.defaults[key]
    load_optimizer(optimizer, optimizer.state_dict())


def load_optimizer(optimizer: Optimizer, state: dict[str, Any]) -> None:
    """Load a state that may have been saved under other kernels or another memory layout."""
    groups = [
        saved | {key: live[key] for key in KERNEL_KEYS if key in live}
        for saved, live in zip(state["param_groups"], optimizer.param_groups, strict=True)
    ]
    optimizer.load_state_dict(state | {"param_groups": groups})
    # Fused kernels take a weight and its momentum to be laid out alike.
    for parameter, moments in optimizer.state.items():
        for name, value in moments.items():
            if isinstance(value, Tensor) and value.shape == parameter.shape and value.stride() != parameter.stride():
                moments[name] = torch.empty_like(parameter).copy_(value)
