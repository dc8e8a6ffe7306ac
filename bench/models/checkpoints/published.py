"""What a hub's settings say of a model: how to prepare its images, what its classes are, and how to build it."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from dataclasses import dataclass, field
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from bench.core.errors import BadInput, error_summary
from bench.core.failures import raise_if_device_failure
from bench.core.formatting import first_few
from bench.core.preparation import Preparation
from bench.models.checkpoints.hub import CONFIG, PROCESSOR, TRANSFORMERS, settings_beside, weights_in
from bench.models.checkpoints.metadata import Standardisation
from bench.models.checkpoints.reference import CheckpointFile
from bench.models.zoo import check_library_name

# Without this, transformers would offer to run the code that a folder names.
LOCAL_ONLY: dict[str, Any] = {"trust_remote_code": False, "local_files_only": True}
TIMM_GEOMETRY = ("input_size", "interpolation", "crop_pct", "crop_mode")


@dataclass(frozen=True)
class Published:
    standardisation: Standardisation | None = None
    size: tuple[int, int] | None = None  # the height and width that the network takes
    preparation: Preparation | None = None  # the authors' resize and crop
    class_names: list[str] = field(default_factory=list)  # of the outputs
    timm_options: dict[str, Any] = field(default_factory=dict)


def read_published(origin: CheckpointFile) -> Published:
    """Return what the settings beside a file of weights say. It is empty if there are none."""
    config = settings_beside(origin.file, CONFIG)
    processor = settings_beside(origin.file, PROCESSOR)
    with reading(origin.file.parent):
        timm_config = config.get("pretrained_cfg") or (config if {"architecture", "input_size"} <= set(config) else {})
        if timm_config:
            images = _timm_images(timm_config)
        elif origin.model == TRANSFORMERS or {"image_processor_type", "feature_extractor_type"} & set(processor):
            images = _processor_images(origin.file.parent) if processor else {}
        else:
            is_standardised = "image_mean" in processor and processor.get("do_normalize", True)
            images = _standardised(processor["image_mean"], processor["image_std"]) if is_standardised else {}
        options = {key: config[key] for key in ("global_pool",) if key in config} | config.get("model_args", {})
        is_own_model = origin.model == f"timm:{config.get('architecture')}"
        return Published(
            **images, class_names=_class_names(timm_config | config), timm_options=options if is_own_model else {}
        )


@contextmanager
def reading(folder: Path) -> Iterator[None]:
    """Report any error from following a folder's settings as BadInput."""
    try:
        with redirect_stdout(sys.stderr):
            yield
    except BadInput:
        raise
    except Exception as error:
        raise_if_device_failure(error)
        raise BadInput(
            f"the settings in {folder} cannot be followed ({error_summary(error)}). A hub's own code is never run: "
            "move the file of weights elsewhere, and give it with --model FILE.py:FACTORY, --mean and --std"
        ) from None


def _class_names(config: dict[str, Any]) -> list[str]:
    names = config.get("id2label") or config.get("label_names") or config.get("labels")
    names = names or {index: name for name, index in (config.get("label2id") or {}).items()}
    if isinstance(names, dict):
        return [str(names[key]) for key in sorted(names, key=int)]
    return [str(name) for name in names] if isinstance(names, list) else []


def _standardised(mean: Any, std: Any) -> dict[str, Any]:
    mean, std = (tuple(np.ravel(values).astype(float).tolist()) for values in (mean, std))
    if not min(std) > 0:
        raise ValueError("std is not positive")
    # One value serves grey images as well as colour ones.
    return {"standardisation": Standardisation(*(each[:1] if len(set(each)) == 1 else each for each in (mean, std)))}


def _timm_images(config: dict[str, Any]) -> dict[str, Any]:
    found = _standardised(config["mean"], config["std"]) if "mean" in config else {}
    if "input_size" not in config:
        return found
    check_library_name("timm", "resnet18")
    from timm.data import create_transform

    geometry = {key: config[key] for key in TIMM_GEOMETRY if key in config}
    transform = create_transform(**geometry, mean=config.get("mean", (0, 0, 0)), normalize=False)
    transform.transforms.pop()  # which makes a tensor
    return found | {"size": tuple(config["input_size"][1:]), "preparation": Preparation(str(geometry), transform)}


def _processor_images(folder: Path) -> dict[str, Any]:
    """Return what a transformers processor does. Each kind reads its settings in its own way, so it is measured."""
    processor = _transformers().AutoImageProcessor.from_pretrained(folder, **LOCAL_ONLY)

    def values(image: Image.Image) -> np.ndarray:
        return processor(image, return_tensors="pt")["pixel_values"][0].permute(1, 2, 0).double().numpy()

    black, white, red = (values(Image.new("RGB", (64, 48), colour)) for colour in ("black", "white", "red"))
    height, width, _ = black.shape
    centre = height // 2, width // 2
    std = 1 / (white[centre] - black[centre])
    mean = -black[centre] * std
    if not np.allclose(red[centre] * std + mean, (1, 0, 0), atol=1e-3):
        raise ValueError("its processor mixes or reorders the colours")
    found = _standardised(*([float(f"{value:.5g}") for value in each] for each in (mean, std)))
    if not getattr(processor, "do_resize", False) and not getattr(processor, "do_center_crop", False):
        return found

    def prepare(image: Image.Image) -> Image.Image:
        return Image.fromarray(np.rint(255 * (values(image) * std + mean)).clip(0, 255).astype(np.uint8))

    return found | {"size": (height, width), "preparation": Preparation(processor.to_json_string(), prepare)}


class _Logits(nn.Module):
    def __init__(self, classifier: nn.Module) -> None:
        super().__init__()
        self.classifier = classifier

    def forward(self, images: Tensor) -> Tensor:
        return self.classifier(pixel_values=images).logits


def transformers_network(file: Path) -> nn.Module:
    """Return the image classifier in the folder of `file`, with its weights, as a network that gives logits."""
    if file != weights_in(file.parent):
        raise BadInput(f"transformers would not read {file} from its folder: give the folder, or --model")
    with reading(file.parent):
        classifier, report = _transformers().AutoModelForImageClassification.from_pretrained(
            file.parent, dtype=torch.float32, output_loading_info=True, **LOCAL_ONLY
        )
    for problem, key in (("lacks", "missing_keys"), ("has the extra", "unexpected_keys")):
        if report[key]:
            raise BadInput(f"{file} is not a whole image classifier: it {problem} {first_few(sorted(report[key]))}")
    return _Logits(classifier)


def _transformers() -> Any:
    if not find_spec("transformers"):
        raise BadInput("transformers is not installed: pip install '.[transformers]'")
    import transformers

    transformers.logging.disable_progress_bar()
    return transformers
