"""Cheaper derivatives of an input gradient, for methods that train on one.

Torch differentiates a convolution's backward pass by convolving with whole feature maps as kernels, and BatchNorm's by
dozens of separate sums and products. Both have short closed forms in the kernels of ordinary training. The gradient's
value is torch's own: only the graph behind it is replaced, and any other layer keeps torch's.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.utils.checkpoint import CheckpointError

from bench.core.cli import print_stderr
from bench.core.failures import Unsupported, try_twice
from bench.models.execution import graph_nodes

aten = torch.ops.aten
Gradients = tuple[Tensor | None, ...]


@contextmanager
def closed_forms(loss: Tensor) -> Iterator[None]:
    """Within this, take the gradient of `loss` in the images, with `create_graph`."""
    with ExitStack() as hooks:
        for node in graph_nodes(loss):
            if node.name() == "ConvolutionBackward0":
                hooks.enter_context(node.register_hook(partial(_rewire, _Convolution, node)))
            elif node.name() in ("NativeBatchNormBackward0", "CudnnBatchNormBackward0") and node._saved_training:
                hooks.enter_context(node.register_hook(partial(_rewire, _BatchNorm, node)))
        yield


@cache
def closed_forms_work(device_type: str) -> bool:
    """Return whether they agree with autograd here, and warn if not. They read fields that torch keeps private."""
    stock = _trial_gradient(nullcontext, device_type)
    try:
        ours = try_twice(partial(_trial_gradient, closed_forms, device_type))
        if torch.allclose(ours, stock, rtol=1e-6, atol=1e-9):
            return True
        reason = "they give another result"
    except Unsupported as cause:
        reason = str(cause)
    print_stderr(
        f"warning: the closed forms for second derivatives fail under this torch ({reason}): plain autograd is used."
    )
    return False


@torch.enable_grad()
def _trial_gradient(way: Callable[[Tensor], AbstractContextManager[object]], device_type: str) -> Tensor:
    """Return the gradients of a penalty on a tiny network's input gradient. It draws no random numbers."""

    def fixed(*shape: int) -> Tensor:
        values = torch.arange(1, math.prod(shape) + 1, dtype=torch.float64, device=device_type).square().sin()
        return values.view(shape).requires_grad_()

    images = fixed(3, 2, 4, 4)
    kernel = fixed(2, 2, 3, 3)
    scale = fixed(2)
    shift = fixed(2)
    leaves = (images, kernel, scale, shift)
    hidden = functional.batch_norm(functional.conv2d(images, kernel), None, None, scale, shift, training=True)
    loss = hidden.tanh().sum()
    with way(loss):
        (gradient,) = torch.autograd.grad(loss, images, create_graph=True)
    return torch.cat([each.flatten() for each in torch.autograd.grad(gradient.norm(), leaves)])


def _rewire(form: Any, node: Any, results: Gradients, arrived: Gradients) -> Gradients | None:
    below, *others = results
    try:
        x = node._saved_input
        weight = node._saved_weight
    except CheckpointError:  # activation checkpointing hands each tensor out only once
        return None
    # A layer whose weights depend on the images, or that has none, is left to torch.
    if below is None or weight is None or any(other is not None for other in others):
        return None
    return form.apply(arrived[0], x, weight, below.detach(), node), *others


class _Convolution(torch.autograd.Function):
    """The gradient `below` a convolution is linear in the one `above` it and in the weight."""

    @staticmethod
    def forward(ctx: Any, above: Tensor, _input: Tensor, weight: Tensor, below: Tensor, node: Any) -> Tensor:
        ctx.save_for_backward(above, weight)
        names = "stride", "padding", "dilation", "transposed", "output_padding", "groups"
        ctx.geometry = [getattr(node, f"_saved_{name}") for name in names]
        return below

    @staticmethod
    def backward(ctx: Any, pull: Tensor) -> Gradients:
        above, weight = ctx.saved_tensors
        to_weight = aten.convolution_backward(above, pull, weight, None, *ctx.geometry, (False, True, False))[1]
        return aten.convolution(pull, weight, None, *ctx.geometry), None, to_weight, None, None


class _BatchNorm(torch.autograd.Function):
    """With z the normalised input, below = weight / sd * (above - mean(above) - z * mean(above * z)) in each channel.

    That map is symmetric, so BatchNorm's own backward kernel also takes the `pull` on `below` back to `above`.
    """

    @staticmethod
    def forward(ctx: Any, above: Tensor, x: Tensor, weight: Tensor, below: Tensor, node: Any) -> Tensor:
        ctx.save_for_backward(above, x, weight, node._saved_result1, node._saved_result2)
        return below

    @staticmethod
    def backward(ctx: Any, pull: Tensor) -> Gradients:
        if torch.is_grad_enabled():  # the batch's statistics are constants here; torch refuses this too
            raise RuntimeError('BatchNorm has no third derivative in train mode: use step.logits(images, "eval")')
        above, x, weight, mean, inverse_sd = ctx.saved_tensors
        size = x.numel() // len(weight)  # values in each channel
        shape = (-1, *[1] * (x.dim() - 2))  # spreads one value for each channel over x

        def through(v: Tensor, x: Tensor, mean: Tensor, scale: Tensor) -> tuple[Tensor, Tensor, Tensor]:
            """Return the kernel's gradient below, and its means of v * (x - mean) * scale and of v."""
            result, *sums = aten.native_batch_norm_backward(v, x, weight, None, None, mean, scale, True, 0, [True] * 3)
            return result, sums[0] / size, sums[1] / size

        below, above_z, above_mean = through(above, x, mean, inverse_sd)
        to_above, pull_z, _ = through(pull, x, mean, inverse_sd)
        covariance = through(pull, above, above_mean, torch.ones_like(mean))[1] - pull_z * above_z

        to_x = (x - mean.view(shape)).mul_((-weight * covariance * inverse_sd**3).view(shape))
        to_x.addcmul_(to_above, (-above_z * inverse_sd).view(shape))
        to_x.addcmul_(below, (-pull_z * inverse_sd).view(shape))
        return to_above, to_x, size * covariance * inverse_sd, None, None
