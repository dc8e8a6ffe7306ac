"""Building a network from its settings. Every network takes images in [0, 1] and returns logits."""

import inspect
import re
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from bench.common.errors import BadInput, summary, unknown
from bench.models import small
from bench.models.resnets import PreActResNet18, ResNet18, WideResNet
from bench.models.small import Shape
from bench.schema.settings import Model
from bench.usercode.loading import UserFunction
from bench.usercode.references import names_file

RESNETS = {"resnet18": ResNet18, "preact-resnet18": PreActResNet18}
SMALL_NETWORKS = {
    "small-cnn": small.small_cnn,
    "fast-mnist": small.fast_mnist,
    "digits-cnn": small.digits_cnn,
    "tiny-cnn": small.tiny_cnn,
}
MAX_WRN_DEPTH = 250
MAX_WRN_WIDTH = 32


class Normalized(nn.Module):
    """Standardises inside the model, so that eps stays in pixel units."""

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


def build_model(settings: Model, shape: Shape, classes: int) -> nn.Module:
    """Return a new network for images of `shape`. It standardises them itself if `settings` has a mean and a std."""
    if settings.dropout and not settings.name.startswith("wrn-"):
        raise BadInput(f"model.dropout applies to wrn-* only, not to {settings.name}: set it to 0")
    model = _network(settings, shape, classes)
    if not settings.mean:
        return model
    if {len(settings.mean), len(settings.std)} - {1, shape[0]}:
        raise BadInput(f"mean and std need one value each, or one for each of the images' {shape[0]} channels")
    return Normalized(model, settings.mean, settings.std)


def check_model(model: nn.Module, name: str, shape: Shape, classes: int) -> None:
    """Refuse a model that does not fit the data. It is left in eval mode."""
    try:
        with torch.no_grad():
            logits = model.eval()(torch.zeros(2, *shape))
    except Exception as error:
        raise BadInput(f"{name} cannot take images shaped {shape} ({summary(error)}): check the data set") from error
    if not isinstance(logits, Tensor) or logits.shape != (2, classes):
        found = f"shape {tuple(logits.shape)}" if isinstance(logits, Tensor) else f"a {type(logits).__name__}"
        raise BadInput(f"{name} returns {found} for 2 images: it must return one tensor of {classes} logits for each")


def constructor(settings: Model, shape: Shape, classes: int) -> partial[Any]:
    """Return the call that makes the bare network."""
    name = settings.name
    if name in RESNETS:
        return partial(RESNETS[name], shape[0], classes)
    if name in SMALL_NETWORKS:
        return partial(SMALL_NETWORKS[name], shape, classes)
    if names_file(name):
        factory = UserFunction.read(name).load()
        offered = {"num_classes": classes, "in_channels": shape[0], "image_shape": shape}
        accepted = {key: offered[key] for key in inspect.signature(factory).parameters if key in offered}
        return partial(factory, **accepted)
    if not (size := re.fullmatch(r"wrn-(\d+)-(\d+)", name)):
        raise unknown("model", name, [*RESNETS, "wrn-34-10", *SMALL_NETWORKS])
    depth, width = map(int, size.groups())
    if depth not in range(10, MAX_WRN_DEPTH + 1, 6) or not 1 <= width <= MAX_WRN_WIDTH:
        raise BadInput(
            f"there is no {name}: the depth is one of 10, 16, 22, 28, 34 ... {MAX_WRN_DEPTH}, "
            f"and the width from 1 to {MAX_WRN_WIDTH}"
        )
    return partial(WideResNet, shape[0], classes, depth, width, settings.dropout)


def _network(settings: Model, shape: Shape, classes: int) -> nn.Module:
    make = constructor(settings, shape, classes)
    try:
        model = make()
    except Exception as error:
        hint = "It may take num_classes, in_channels and image_shape." if names_file(settings.name) else ""
        raise BadInput(
            f"{settings.name} cannot be built for images shaped {shape} ({summary(error)}). {hint}"
        ) from error
    if not isinstance(model, nn.Module):
        raise BadInput(f"{settings.name} returned a {type(model).__name__}: it must return a torch.nn.Module")
    return model
