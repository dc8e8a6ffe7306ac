"""Arithmetic on gradients that several methods share."""

import torch
from torch import Tensor


def unit_l1(gradient: Tensor) -> Tensor:
    """Return the gradient divided by one L1 norm over the whole batch. A zero gradient stays zero."""
    norm = gradient.abs().sum()
    return gradient / norm.clamp_min(torch.finfo(gradient.dtype).tiny)
