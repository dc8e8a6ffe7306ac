"""Arithmetic on gradients that several methods share."""

import torch
from torch import Tensor


def unit_l1(gradient: Tensor) -> Tensor:
    """Divide by one L1 norm over the whole batch. A zero gradient stays zero."""
    return gradient / gradient.abs().sum().clamp_min(torch.finfo(gradient.dtype).tiny)
