"""Running any network fast without changing what it computes: memory layout, precision and BatchNorm folding."""

import copy
import gc
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from bench.core.config import Layout
from bench.core.errors import BadInput
from bench.core.failures import Unsupported, log_fallback, try_twice
from bench.core.precision import tf32
from bench.plugins.importer import DEVICE_FIX, is_about_devices, with_location

# Rounding can flip a ReLU, so the gradients of equal networks may differ by this share of their length.
GRADIENT_TOLERANCE = 0.05


def at_least_fp32(tensor: Tensor) -> Tensor:
    """Return the tensor in fp32, or as it is if it is more precise than that."""
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def autocast(device: torch.device, enabled: bool) -> AbstractContextManager[Any]:
    """Return a context that runs the device's work in bf16 if `enabled`, and otherwise changes nothing."""
    return torch.autocast(device.type, torch.bfloat16) if enabled else nullcontext()


@contextmanager
def eval_mode(model: nn.Module) -> Iterator[None]:
    """Put the model in eval mode within this, and back in its earlier mode afterwards."""
    was_training = model.training
    try:
        model.eval()
        yield
    finally:
        model.train(was_training)


def trial_batch(example: Tensor, layout: torch.memory_format = torch.contiguous_format) -> Tensor:
    """Return a new batch of two images to try a model on.

    A model may change its input in place, and one that calls `.squeeze()` cannot take a single image.
    """
    return torch.cat([example[:1], example[-1:]]).detach().clone(memory_format=layout)


def check_device(model: nn.Module, example: Tensor) -> None:
    """Refuse a model that has been moved to the example's device, if its code keeps some tensor on another."""
    try:
        with torch.no_grad(), eval_mode(model):
            model(trial_batch(example))
    except RuntimeError as error:
        if is_about_devices(error):
            raise BadInput(
                f"the model cannot run on {example.device} ({with_location(error)}). {DEVICE_FIX}."
            ) from error
        raise


def takes_one_image(model: nn.Module, example: Tensor) -> bool:
    """Return whether the model gives a batch of logits for a batch of one image."""
    try:
        with torch.no_grad(), eval_mode(model):
            return bool(try_twice(lambda: model(trial_batch(example)[:1])).shape[:-1] == (1,))
    except Unsupported as cause:
        log_fallback("the model cannot take a single image, so it gets two copies of one", str(cause))
        return False


def trains_on(model: nn.Module, images: Tensor) -> bool:
    """Return whether a copy takes this batch in train mode. BatchNorm needs more than one value for each channel."""
    trial = copy_model(model)
    trial.train()
    try:
        with torch.no_grad(), _fork_rng(images.device):
            try_twice(lambda: trial(images.clone()))
    except Unsupported:
        return False
    return True


def _fork_rng(device: torch.device) -> AbstractContextManager[None]:
    return torch.random.fork_rng([device] if device.type == "cuda" else [])


def copy_model(model: nn.Module) -> nn.Module:
    """Return a deep copy, also of a model that holds computed tensors, as weight normalisation does."""
    with _DetachingCopies():
        return copy.deepcopy(model)


class _DetachingCopies(TorchFunctionMode):
    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.__deepcopy__ and not args[0].is_leaf:
            return args[0].detach().clone()
        return func(*args, **(kwargs or {}))


def resolve_layout(layout: Layout, device_type: str, *, reduced: bool) -> Layout:
    """Return what `auto` means. Channels-last is made for tensor cores, so a GPU has it only at `reduced` precision."""
    if layout != "auto":
        return layout
    return "contiguous" if device_type == "cuda" and not reduced else "channels-last"


def use_layout(model: nn.Module, example: Tensor, layout: Layout, *, reduced: bool) -> torch.memory_format:
    """Put the model's weights in a memory layout, and return the one that its inputs should have."""
    wanted = resolve_layout(layout, example.device.type, reduced=reduced) == "channels-last"
    chosen = torch.channels_last if wanted and _runs_channels_last(model, example) else torch.contiguous_format
    model.to(memory_format=chosen)
    return chosen


def _runs_channels_last(model: nn.Module, example: Tensor) -> bool:
    """Return whether a copy runs in that layout, in each mode that it may be used in. `.view` often does not."""
    is_trainable = any(weight.requires_grad for weight in model.parameters())

    def run() -> None:
        trial = copy_model(model).to(memory_format=torch.channels_last)
        with _fork_rng(example.device):
            for training in (False, True) if is_trainable else (False,):
                trial.train(training)
                _logits_and_gradient(trial, example, torch.channels_last)

    try:
        try_twice(run)
    except Unsupported as cause:  # if the layout is not the cause, the model's first real call raises it again
        log_fallback("the model runs in the contiguous layout, as channels-last failed", str(cause))
        return False
    return True


def _logits_and_gradient(
    model: nn.Module, example: Tensor, layout: torch.memory_format = torch.contiguous_format
) -> tuple[Tensor, Tensor]:
    """Return the logits of two images, and a gradient in those images. It is zero if the model gives none."""
    images = trial_batch(example, layout).requires_grad_()
    with torch.enable_grad():
        logits = model(images.clone())
        if not logits.requires_grad:
            return logits, torch.zeros_like(images)
        (gradient,) = torch.autograd.grad(logits[:, 0].sum(), images, materialize_grads=True)
    return logits.detach(), gradient


def output_layer(model: nn.Module, example: Tensor) -> nn.Linear | None:
    """Return the linear layer that alone determines the logits, or None if there is none.

    The last one to run may instead be a gate, or a head whose output is not used.
    """
    called: list[tuple[nn.Module, torch.Size]] = []
    with ExitStack() as hooks, torch.no_grad(), eval_mode(model):
        for module in model.modules():
            if isinstance(module, nn.Linear):
                hooks.enter_context(
                    module.register_forward_hook(lambda layer, _, out: called.append((layer, out.shape)))
                )
        logits = model(trial_batch(example))
    for layer, shape in reversed(called):
        is_used, is_bypassed = _paths(model, layer, example)
        if is_used:
            is_classifier = shape.numel() == logits.numel() and not is_bypassed
            return layer if is_classifier and isinstance(layer, nn.Linear) else None
    return None


def _paths(model: nn.Module, layer: nn.Module, example: Tensor) -> tuple[bool, bool]:
    """Return whether the logits depend on the output of `layer`, and whether the images reach them around it."""
    images = trial_batch(example).requires_grad_()
    cuts: list[Tensor] = []

    def cut(_: nn.Module, __: object, output: Tensor) -> Tensor:
        cuts.append(output.detach().requires_grad_())
        return cuts[-1].clone()

    with layer.register_forward_hook(cut), torch.enable_grad(), eval_mode(model):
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
    with _flop_counter() as counter, torch.no_grad(), eval_mode(model):
        model(torch.zeros(2, *shape))
    return counter.get_total_flops() // 2


def call_flops(module: nn.Module, args: Any, kwargs: Any, device: torch.device) -> int:
    """Return the FLOPs of `module(*args, **kwargs)`. Neither the module nor a random generator changes."""
    trial = frozen_copy(module)
    with _fork_rng(device), torch.no_grad(), _flop_counter() as counter:
        trial(*args, **kwargs)
    return counter.get_total_flops()


def _flop_counter() -> Any:
    from torch.utils.flop_counter import FlopCounterMode  # slow to import, and seldom needed

    return FlopCounterMode(display=False)


def frozen_copy(model: nn.Module) -> nn.Module:
    """Return a copy of the model in eval mode, whose weights take no gradients."""
    frozen = copy_model(model)
    frozen.eval()  # not chained, since a model's own train() may return nothing
    return frozen.requires_grad_(False)


@tf32(False)
def fold_batch_norm(model: nn.Module, example: Tensor) -> nn.Module:
    """Return a frozen copy, with BatchNorm folded into the convolutions if it can be traced and stays the same."""
    if example.is_cuda:
        gc.collect()  # earlier traced copies are cycles, and a GPU that runs short does not collect them
    plain = frozen_copy(model)
    if not any(isinstance(layer, nn.BatchNorm1d | nn.BatchNorm2d | nn.BatchNorm3d) for layer in plain.modules()):
        return plain
    try:
        return try_twice(partial(_fused, plain, example))
    except Unsupported as cause:
        log_fallback("attacks run without folding BatchNorm into the convolutions", str(cause))
        return plain


def _fused(plain: nn.Module, example: Tensor) -> nn.Module:
    """Return a folded copy, or raise if it computes something else."""
    from torch.fx.experimental.optimization import fuse  # experimental, so only folding may depend on it

    fused = frozen_copy(fuse(frozen_copy(plain), inplace=True))
    logits, gradient = _logits_and_gradient(plain, example)
    fused_logits, fused_gradient = _logits_and_gradient(fused, example)
    same_logits = torch.allclose(fused_logits, logits, rtol=1e-3, atol=1e-3)
    # Tracing loses no_grad blocks and backward passes that are written by hand.
    same_gradient = (fused_gradient - gradient).norm() <= GRADIENT_TOLERANCE * gradient.norm()
    if not (same_logits and same_gradient):
        raise ValueError("the traced copy gives other logits or gradients")
    return fused


def in_bf16(network: nn.Module, example: Tensor) -> nn.Module | None:
    """Return a frozen copy under autocast, or None if the network does not run in bf16.

    Its weights are cast once rather than on every call, but for the output layer's, which is kept out of bf16.
    """
    network = frozen_copy(network)
    exact = output_layer(network, example)
    keep_logits_exact(exact)
    for module in network.modules():
        if type(module) in (nn.Conv2d, nn.Linear) and module is not exact:
            module.bfloat16()
    reduced = _Autocast(network).eval()
    try:
        try_twice(partial(_logits_and_gradient, reduced, example))
    except Unsupported as cause:
        log_fallback("attacks search in fp32, as the model does not run in bf16", str(cause))
        return None
    return reduced


class _Autocast(nn.Module):
    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network

    def forward(self, images: Tensor) -> Tensor:
        with autocast(images.device, True):
            return self.network(images)
