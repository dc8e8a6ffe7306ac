"""Checking a launch's other inputs: starting weights, extra images and corrupted test images."""

import inspect
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from bench.core.config import NOT_DOWNLOADED, PRETRAINED, Model, Recipe
from bench.core.errors import BadInput
from bench.core.formatting import pluralize
from bench.data.corruptions import corrupted_images
from bench.data.dataset import Dataset, Images
from bench.models.checkpoints.initial_weights import InitialWeights, read_initial_weights
from bench.models.checkpoints.pretrained import Pretrained
from bench.records.scores import Measurement
from bench.records.specs import DataInfo, Spec, StartingWeights
from methods import Method


@dataclass(frozen=True)
class WeightsSource:
    """Where a plan's starting weights come from."""

    file: Path
    pretrained: Pretrained | None
    fitted: InitialWeights | None  # matched to the model's keys; None until the file is downloaded

    @classmethod
    def of(cls, settings: Model, info: DataInfo, data: Path, results: Path) -> "WeightsSource | None":
        if settings.weights is None:
            return None
        pretrained = None
        if settings.weights == PRETRAINED:
            pretrained = Pretrained.find(settings.name, info.shape[1:], results.absolute())
            if not pretrained.is_present:
                return cls(pretrained.path, pretrained, None)
        file = pretrained.path if pretrained else find_file("model.weights", settings.weights, data)
        return cls(file, pretrained, read_initial_weights(file, settings, info.shape, info.classes))

    @property
    def record(self) -> StartingWeights:
        return self.fitted.record if self.fitted else StartingWeights(content=NOT_DOWNLOADED)


def find_file(key: str, name: str, data: Path) -> Path:
    """Return the file that a key names, here or under `--data`."""
    for path in (Path(name).expanduser(), data / name):
        if path.is_file():
            return path.absolute()
    raise BadInput(f"{key}: there is no file {name}, here or under {data}: check the path")


def check_extra_is_unseen(dataset: Dataset, recipe: Recipe) -> None:
    """Refuse extra images that include exact copies of test or held-out images."""
    if dataset.extra is None:
        return
    extra = set(_hashes(dataset.extra))
    for kind, images in {"test": dataset.test, "held-out": dataset.split("val", recipe)}.items():
        if copies := len(extra.intersection(_hashes(images))):
            found = pluralize(copies, f"{kind} image")
            raise BadInput(f"data.extra has {found}, which would be trained on: remove them")


def _hashes(images: Images) -> Iterator[int]:
    return (hash(images.whole(index).tobytes()) for index in range(len(images)))


def check_corruptions(dataset: Dataset, measurements: Iterable[Measurement]) -> None:
    """Refuse a column of corrupted images whose files are missing or wrong."""
    for measurement in measurements:
        if measurement.corrupted:
            corrupted_images(dataset.test, measurement.name)


def check_batches(spec: Spec, method: type[Method]) -> None:
    """Refuse a row whose batches cannot be made as its recipe says."""
    data = spec.recipe.data
    train = spec.recipe.train
    if train.cutout > min(spec.data.shape[1:]):
        raise BadInput(
            f"train.cutout = {train.cutout} is the side of a square, and is larger than the images: lower it"
        )
    if data.resize and train.crop_padding:
        raise BadInput(f"{spec.row.name}: train.crop_padding has no effect with data.resize: leave it out")
    if data.resize and _uses_crops(method):
        raise BadInput(
            f"{spec.row.name} carries each image's perturbation through the crop (step.crops), which cannot be done "
            "through the random resized crop of data.resize: leave the row out, or use images of one size"
        )
    in_batch = data.extra_in(train.batch_size)
    if data.extra and not 0 < in_batch < train.batch_size:
        raise BadInput(
            f"data.extra_share = {data.extra_share:g} makes {in_batch} of a batch of {train.batch_size} extra: "
            "change it so that a batch has both kinds"
        )
    if spec.extra and spec.extra.images < in_batch:
        raise BadInput(f"a batch takes {in_batch} extra images, and {data.extra} has fewer: lower data.extra_share")


def _uses_crops(method: type[Method]) -> bool:
    """Return whether a method's own functions mention `crops`. Indirect use fails at the first step instead."""
    return any("crops" in function.__code__.co_names for _, function in inspect.getmembers(method, inspect.isfunction))
