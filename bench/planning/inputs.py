"""Checking what a launch starts from besides its data set: weights, extra images and corrupted ones."""

import inspect
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from bench.core.config import NOT_DOWNLOADED, PRETRAINED, Model, Recipe
from bench.core.errors import BadInput
from bench.core.formatting import count
from bench.data.corruptions import corrupted_images
from bench.data.dataset import Dataset, Images, fingerprint_of
from bench.models.checkpoints.initial_weights import InitialWeights, read_initial_weights
from bench.models.checkpoints.pretrained import Pretrained
from bench.records.scores import Measurement
from bench.records.specs import DataInfo, ExtraImages, Spec, StartingWeights
from methods import Method


@dataclass(frozen=True)
class WeightsSource:
    """Where a plan's starting weights come from."""

    file: Path
    pretrained: Pretrained | None
    fitted: InitialWeights | None  # once the file is there

    @classmethod
    def of(cls, settings: Model, facts: DataInfo, data: Path, results: Path) -> "WeightsSource | None":
        if settings.weights is None:
            return None
        if settings.weights != PRETRAINED:
            file = find_file("model.weights", settings.weights, data)
            return cls(file, None, read_initial_weights(file, settings, facts.shape, facts.classes))
        pretrained = Pretrained.find(settings.name, facts.shape[1:], results.absolute())
        fitted = (
            read_initial_weights(pretrained.path, settings, facts.shape, facts.classes)
            if pretrained.is_present
            else None
        )
        return cls(pretrained.path, pretrained, fitted)

    @property
    def record(self) -> StartingWeights:
        return self.fitted.record if self.fitted else StartingWeights(content=NOT_DOWNLOADED)


def find_file(key: str, name: str, data: Path) -> Path:
    """Return the file that a key names, here or under `--data`."""
    for path in (Path(name).expanduser(), data / name):
        if path.is_file():
            return path.absolute()
    raise BadInput(f"{key}: there is no file {name}, here or under {data}: check the path")


def extra_facts(dataset: Dataset | None) -> ExtraImages | None:
    """Return what a record holds of the data's extra images, if it has any."""
    if not (dataset and dataset.extra):
        return None
    return ExtraImages(fingerprint=fingerprint_of([dataset.extra]), images=len(dataset.extra))


def check_extra_is_unseen(dataset: Dataset, recipe: Recipe) -> None:
    """Refuse extra images among which are exact copies of test or held-out ones."""
    if dataset.extra is None:
        return
    extra = set(_hashes(dataset.extra))
    for kind, images in {"test": dataset.test, "held-out": dataset.split("val", recipe)}.items():
        if copies := len(extra.intersection(_hashes(images))):
            raise BadInput(f"data.extra has {count(copies, f'{kind} image')}, which would be trained on: remove them")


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
    if data.resize and _follows_crops(method):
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


def _follows_crops(method: type[Method]) -> bool:
    """Return whether a method's own functions name `crops`. One that gets at them otherwise fails at its first step."""
    return any("crops" in function.__code__.co_names for _, function in inspect.getmembers(method, inspect.isfunction))
