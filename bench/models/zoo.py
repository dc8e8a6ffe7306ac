"""Building a network from its settings. Every network takes images in [0, 1] and returns logits."""

import inspect
import re
import sys
from collections.abc import Callable, Sequence
from contextlib import redirect_stdout
from functools import partial
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor, nn

from bench.core.config import Model
from bench.core.errors import BadInput, unknown_name_error
from bench.core.failures import Unsupported, raise_if_device_failure, try_twice
from bench.core.references import is_file_reference
from bench.models import small
from bench.models.execution import eval_mode
from bench.models.libraries import from_timm, from_torchvision
from bench.models.resnets import PreActResNet18, ResNet18, WideResNet
from bench.models.small import Shape
from bench.models.vit import VisionTransformer
from bench.plugins.importer import DEVICE_FIX, UserFunction, is_about_devices, with_location

PREACT_FORMS: dict[str, dict[str, bool]] = {
    "preact-resnet18": {},
    "preact-resnet18-raw-shortcut": {"raw_shortcut": True},
    "preact-resnet18-no-final-bn": {"final_bn": False},
    "preact-resnet18-raw-shortcut-no-final-bn": {"raw_shortcut": True, "final_bn": False},
}
RESNETS: dict[str, Callable[[int, int], nn.Module]] = {
    "resnet18": ResNet18,
    **{name: partial(PreActResNet18, **form) for name, form in PREACT_FORMS.items()},
}
LIBRARIES = {"timm": from_timm, "torchvision": from_torchvision}
SMALL_NETWORKS = {
    "small-cnn": small.small_cnn,
    "fast-mnist": small.fast_mnist,
    "digits-cnn": small.digits_cnn,
    "tiny-cnn": small.tiny_cnn,
    "pooled-cnn": small.pooled_cnn,
}
MAX_WRN_DEPTH = 250
MAX_WRN_WIDTH = 32
COLOURS = 3
FACTORY_FIX = "It may take num_classes, in_channels and image_shape, and starting_weights if it loads any"


class Normalized(nn.Module):
    """Standardises inside the model, so that eps stays in pixel units. Three means turn grey images into colour."""

    mean: Tensor
    std: Tensor

    def __init__(self, model: nn.Module, mean: Sequence[float], std: Sequence[float]) -> None:
        super().__init__()
        self.model = model
        self.register_buffer("mean", torch.tensor(mean).view(1, -1, 1, 1), persistent=False)
        self.register_buffer("std", torch.tensor(std).view(1, -1, 1, 1), persistent=False)

    def forward(self, images: Tensor) -> Tensor:
        return self.model((images - self.mean) / self.std)


def unwrapped(model: nn.Module) -> nn.Module:
    """Return the part of a model that checkpoints hold."""
    return model.model if isinstance(model, Normalized) else model


def build_model(settings: Model, shape: Shape, classes: int, *, starting_weights: bool = True) -> nn.Module:
    """Return a new network for images of `shape`. It standardises them itself if `settings` has a mean and a std.

    Without `starting_weights`, a user's factory is told that it need not load any, as others will replace them.
    """
    if settings.dropout and not settings.name.startswith("wrn-"):
        raise BadInput(f"model.dropout applies to wrn-* only, not to {settings.name}: set it to 0")
    network = build_network(settings, shape, classes, starting_weights=starting_weights)
    return with_preprocessing(network, shape, settings.mean, settings.std)


def with_preprocessing(
    network: nn.Module, shape: Shape, mean: Sequence[float] = (), std: Sequence[float] = ()
) -> nn.Module:
    """Wrap the network in a standardisation, if there is one. A colour network gets a grey channel three times."""
    channels = COLOURS if needs_colour(network, shape) else shape[0]
    if {len(mean), len(std)} - {0, 1, channels}:
        raise BadInput(f"mean and std need one value each, or one for each of the images' {channels} channels")
    if channels != shape[0] and len(mean) != channels:
        mean = [*(mean or [0.0])] * channels
        std = std or [1.0]
    return Normalized(network, mean, std) if mean else network


def needs_colour(network: nn.Module, shape: Shape) -> bool:
    """Return whether the images are grey, and the network runs only on three channels."""
    is_for_colour = any(isinstance(layer, nn.Conv2d) and layer.in_channels == COLOURS for layer in network.modules())
    return shape[0] == 1 and is_for_colour and not _runs(network, shape) and _runs(network, (COLOURS, *shape[1:]))


def _runs(network: nn.Module, shape: tuple[int, ...]) -> bool:
    try:
        with torch.no_grad(), eval_mode(network):
            try_twice(lambda: network(torch.zeros(2, *shape)))
    except Unsupported:  # check_model reports it
        return False
    return True


def check_model(model: nn.Module, name: str, shape: Shape, classes: int) -> None:
    """Refuse a model that does not fit the data. It is left in eval mode."""
    try:
        model.eval()
        with torch.no_grad():
            logits = model(torch.zeros(2, *shape))
    except Exception as error:
        if is_about_devices(error):
            raise BadInput(f"{name} cannot run on the CPU ({with_location(error)}). {DEVICE_FIX}.") from error
        raise_if_device_failure(error)
        if any(weight.dtype in (torch.float16, torch.bfloat16) for weight in model.parameters()):
            raise BadInput(
                f"{name} is in half precision, and verdicts need fp32: remove .half() from its code"
            ) from error
        raise BadInput(
            f"{name} cannot take images shaped {shape} ({with_location(error)}): check the data set"
        ) from error
    if not isinstance(logits, Tensor) or logits.shape != (2, classes):
        found = f"shape {tuple(logits.shape)}" if isinstance(logits, Tensor) else f"a {type(logits).__name__}"
        raise BadInput(
            f"{name} returns {found} for 2 images: it must return one tensor of {classes} logits for each. Pick them "
            "out in its forward method, or in that of a subclass"
        )


def constructor(settings: Model, shape: Shape, classes: int, starting_weights: bool) -> partial[Any]:
    """Return the call that makes the bare network."""
    name = settings.name
    if name in RESNETS:
        return partial(RESNETS[name], shape[0], classes)
    if name == "vit-tiny":
        return partial(VisionTransformer, shape, classes)
    if name in SMALL_NETWORKS:
        return partial(SMALL_NETWORKS[name], shape, classes)
    if is_file_reference(name):
        factory = UserFunction.read(name).load()
        offered = {
            "num_classes": classes,
            "in_channels": shape[0],
            "image_shape": shape,
            "starting_weights": starting_weights,
        }
        accepted = {key: offered[key] for key in inspect.signature(factory).parameters if key in offered}
        return partial(factory, **accepted)
    library, separator, network = name.partition(":")
    if separator and library in LIBRARIES:
        check_library_name(library, network)
        channels = COLOURS if len(settings.mean) == COLOURS else shape[0]  # which turns grey images into colour
        return partial(LIBRARIES[library], network, (channels, *shape[1:]), classes)
    if not (size := re.fullmatch(r"wrn-(\d+)-(\d+)", name)):
        known = [*RESNETS, "wrn-34-10", "vit-tiny", *SMALL_NETWORKS, "timm:NAME", "torchvision:NAME"]
        raise unknown_name_error("model", name, known)
    depth, width = map(int, size.groups())
    if depth not in range(10, MAX_WRN_DEPTH + 1, 6) or not 1 <= width <= MAX_WRN_WIDTH:
        raise BadInput(
            f"there is no {name}: the depth is one of 10, 16, 22, 28, 34 ... {MAX_WRN_DEPTH}, "
            f"and the width from 1 to {MAX_WRN_WIDTH}"
        )
    return partial(WideResNet, shape[0], classes, depth, width, settings.dropout)


def check_library_name(library: str, name: str) -> None:
    """Refuse all but the library's own architectures. timm would fetch any other from a hub."""
    if library == "torchvision":
        from torchvision import models

        known = models.list_models(module=models)
    elif find_spec("timm"):
        import timm

        known = timm.list_models()
        name = name.partition(".")[0]  # what follows names a set of published weights
    else:
        raise BadInput("timm is not installed: pip install '.[timm]'")
    if name not in known:
        raise unknown_name_error(f"{library} model", name, known)


def build_network(settings: Model, shape: Shape, classes: int, *, starting_weights: bool = True) -> nn.Module:
    """Return the bare network, which is what checkpoints hold."""
    make = constructor(settings, shape, classes, starting_weights)
    try:
        with redirect_stdout(sys.stderr):
            model = make()
    except Exception as error:
        if is_about_devices(error):
            fix = DEVICE_FIX
        else:
            raise_if_device_failure(error)
            fix = FACTORY_FIX if is_file_reference(settings.name) else "Choose another model"
        raise BadInput(
            f"{settings.name} cannot be built for images shaped {shape} ({with_location(error)}). {fix}."
        ) from error
    if not isinstance(model, nn.Module):
        raise BadInput(f"{settings.name} returned a {type(model).__name__}: it must return a torch.nn.Module")
    if any(map(nn.parameter.is_lazy, model.parameters())):
        _runs(model, shape)  # which gives lazy layers their shapes
    if not is_file_reference(settings.name):
        _check_patches(model, settings.name, shape)
    return model


def _check_patches(model: nn.Module, name: str, shape: Shape) -> None:
    """Refuse a network whose patches do not cover the image. It would never see the rest, nor an attack on it."""
    first = next((layer for layer in model.modules() if isinstance(layer, nn.Conv2d)), None)
    if first is None or first.kernel_size != first.stride or first.padding != (0, 0):
        return
    if any(side % patch for side, patch in zip(shape[1:], first.stride, strict=True)):
        raise BadInput(
            f"{name} takes patches of {first.stride[0]} pixels, which do not cover images of {shape[2]}x{shape[1]}: "
            "choose a model with other patches, or resize the images"
        )
