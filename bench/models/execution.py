"""Running any network fast without changing what it computes: memory layout, precision and BatchNorm folding."""

import copy
import gc
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx.experimental.optimization import fuse
from torch.nn import functional
from torch.utils.flop_counter import FlopCounterMode

from bench.schema.settings import Layout
from bench.system.precision import tf32


def at_least_fp32(tensor: Tensor) -> Tensor:
    """Return the tensor in fp32, or as it is if it is more precise than that."""
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def autocast(device: torch.device, enabled: bool) -> AbstractContextManager[Any]:
    """Return a context that runs the device's work in bf16 if `enabled`, and otherwise changes nothing."""
    return torch.autocast(device.type, torch.bfloat16) if enabled else nullcontext()


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Put the model in eval mode within this, and back in its earlier mode afterwards."""
    was_training = model.training
    try:
        model.eval()
        yield
    finally:
        model.train(was_training)


def resolve_layout(layout: Layout, device_type: str, *, reduced: bool) -> Layout:
    """Return what `auto` means. Channels-last is made for tensor cores, so a GPU has it only at `reduced` precision."""
    if layout != "auto":
        return layout
    return "contiguous" if device_type == "cuda" and not reduced else "channels-last"


def use_layout(model: nn.Module, example: Tensor, layout: Layout, *, reduced: bool) -> torch.memory_format:
    """Put the model's weights in a memory layout, and return the one that its inputs should have."""
    if resolve_layout(layout, example.device.type, reduced=reduced) == "contiguous":
        model.to(memory_format=torch.contiguous_format)
        return torch.contiguous_format
    return _try_channels_last(model, example)


def _try_channels_last(model: nn.Module, example: Tensor) -> torch.memory_format:
    """Return channels-last if the model runs in it. One that calls `.view` on a feature map stays contiguous."""
    pair = example[:1].expand(2, -1, -1, -1).contiguous(memory_format=torch.channels_last)
    try:
        with torch.no_grad(), evaluating(model):
            model.to(memory_format=torch.channels_last)(pair)
    except RuntimeError:
        model.to(memory_format=torch.contiguous_format)
        return torch.contiguous_format
    return torch.channels_last


def output_layer(model: nn.Module, example: Tensor) -> nn.Linear | None:
    """Return the linear layer from whose output alone the logits are made, or None if there is none.

    The one that runs last need not be it: that may be a gate, or a head whose output is not used.
    """
    called: list[tuple[nn.Module, torch.Size]] = []
    with ExitStack() as hooks, torch.no_grad(), evaluating(model):
        for module in model.modules():
            if isinstance(module, nn.Linear):
                hooks.enter_context(
                    module.register_forward_hook(lambda layer, _, out: called.append((layer, out.shape)))
                )
        logits = model(example[:1])
    for layer, shape in reversed(called):
        is_used, is_bypassed = _paths(model, layer, example)
        if is_used:
            is_classifier = shape.numel() == logits.numel() and not is_bypassed
            return layer if is_classifier and isinstance(layer, nn.Linear) else None
    return None


def _paths(model: nn.Module, layer: nn.Module, example: Tensor) -> tuple[bool, bool]:
    """Return whether the logits depend on the output of `layer`, and whether the images reach them around it."""
    images = example[:1].detach().clone().requires_grad_()
    cuts: list[Tensor] = []

    def cut(_: nn.Module, __: object, output: Tensor) -> Tensor:
        cuts.append(output.detach().requires_grad_())
        return cuts[-1].clone()

    with layer.register_forward_hook(cut), torch.enable_grad(), evaluating(model):
        logits = model(images.clone())
    sources = {id(node.variable) for node in graph_nodes(logits) if hasattr(node, "variable")}
    return id(cuts[-1]) in sources, id(images) in sources


def graph_nodes(result: Tensor) -> set[Any]:
    """Return every node of the autograd graph behind `result`."""
    found = set()
    waiting = [result.grad_fn]
    while waiting:
        node = waiting.pop()
        if node is not None and node not in found:
            found.add(node)
            waiting += [earlier for earlier, _ in node.next_functions]
    return found


def keep_logits_exact(layer: nn.Linear | None) -> None:
    """Exempt the output layer from autocast. QUB and ELLE subtract logits that bf16 would round to 3 digits."""
    if type(layer) is nn.Linear:
        layer.forward = MethodType(_exact_linear, layer)  # type: ignore[method-assign]


def _exact_linear(layer: nn.Linear, features: Tensor) -> Tensor:
    with torch.autocast(features.device.type, enabled=False):
        return functional.linear(features.to(layer.weight.dtype), layer.weight, layer.bias)


def forward_flops(model: nn.Module, shape: tuple[int, ...]) -> int:
    """Return the FLOPs of a model on the CPU for one image, whose `shape` is (channels, height, width)."""
    with FlopCounterMode(display=False) as counter, torch.no_grad(), evaluating(model):
        model(torch.zeros(1, *shape))
    return counter.get_total_flops()


def frozen_copy(model: nn.Module) -> nn.Module:
    """Return a copy of the model in eval mode, whose weights take no gradients."""
    return copy.deepcopy(model).eval().requires_grad_(False)


@tf32(False)
def folded(model: nn.Module, example: Tensor) -> nn.Module:
    """Return a frozen copy, with BatchNorm folded into the convolutions if it can be traced and stays the same."""
    if example.is_cuda:
        gc.collect()  # earlier traced copies are cycles, and a GPU that runs short does not collect them
    plain = frozen_copy(model)
    try:
        fused = frozen_copy(fuse(plain))
        same = torch.allclose(fused(example), plain(example), rtol=1e-3, atol=1e-3)
    except Exception:  # tracing runs the model's own code on stand-ins for tensors
        return plain
    return fused if same else plain


def in_bf16(network: nn.Module, exact: nn.Linear | None) -> nn.Module:
    """Return a frozen network under autocast, with its weights cast once rather than on every call.

    The weights are cast in place, but for those of the layer `exact`, which is kept out of bf16.
    """
    keep_logits_exact(exact)
    for module in network.modules():
        if type(module) in (nn.Conv2d, nn.Linear) and module is not exact:
            module.bfloat16()
    return _Autocast(network).eval()


class _Autocast(nn.Module):
    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network

    def forward(self, images: Tensor) -> Tensor:
        with autocast(images.device, True):
            return self.network(images)
