"""Networks from timm and torchvision, sized to the data. Their weights are fresh, so nothing is downloaded."""

from typing import Any

from torch import nn

Shape = tuple[int, int, int]  # channels, height, width


def from_timm(name: str, shape: Shape, classes: int, **options: Any) -> nn.Module:
    """Return one of timm's networks. One that is built for a single size of image is built for this one."""
    import timm

    channels, height, width = shape
    options |= {"num_classes": classes, "in_chans": channels} | timm_sizing(name, height, width)
    return timm.create_model(name, pretrained=False, checkpoint_path="", **options)


def timm_sizing(name: str, height: int, width: int) -> dict[str, Any]:
    """Return the options that size one of timm's networks to the images, which most do not need."""
    import timm

    defaults = timm.get_pretrained_cfg(name)
    sizing = {"img_size": height if height == width else (height, width)}
    return sizing if defaults and defaults.fixed_input_size else {}


def has_timm_weights(name: str) -> bool:
    """Return whether timm publishes weights under this name, which may leave out the tag after the dot."""
    import timm

    return any(name in (known, known.partition(".")[0]) for known in timm.list_pretrained())


def from_torchvision(name: str, shape: Shape, classes: int) -> nn.Module:
    """Return one of torchvision's classifiers, with a first convolution for the images' channels."""
    from torchvision.models import get_model

    channels, height, width = shape
    options: dict[str, object] = {}
    if name.startswith("vit_"):
        options = {"image_size": height}
    elif name == "maxvit_t":
        options = {"input_size": (height, width)}
    elif name in ("googlenet", "inception_v3"):
        options = {"aux_logits": False, "init_weights": True}  # or they return several outputs in training
    model = get_model(name, weights=None, num_classes=classes, **options)
    first = next(module for module in model.modules() if isinstance(module, nn.Conv2d))
    if channels != first.in_channels:
        first.weight = nn.Parameter(first.weight.detach()[:, :channels].clone())
        first.in_channels = channels
    return model
