"""Checking a launch's inputs: leaks and labels in its data, starting weights, and corrupted test images."""

import inspect
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor
from torch.nn.functional import adaptive_avg_pool2d

from bench.core.config import NOT_DOWNLOADED, PRETRAINED, Model, Recipe
from bench.core.errors import BadInput
from bench.data.copies import leaks
from bench.data.corruptions import corrupted_images
from bench.data.dataset import Dataset, Images, to_unit_range
from bench.data.sources import DataSource
from bench.models.checkpoints.initial_weights import InitialWeights, read_initial_weights
from bench.models.checkpoints.pretrained import Pretrained
from bench.records.scores import Measurement
from bench.records.specs import DataInfo, Spec, StartingWeights
from methods import Method

# What `numbering_warning` looks at.
COMPARED_IMAGES = 5000
MIN_CLASS_IMAGES = 15
MAX_CLASS_IMAGES = 200
THUMBNAIL = 8
STANDARD_ERRORS = 2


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


def find_leak(dataset: Dataset, source: DataSource, recipe: Recipe) -> str | None:
    """Return why no run may begin on this data, if test or held-out images have copies where they must not."""
    found = leaks(dataset, recipe, only_extra=source.is_public)
    if not found:
        return None
    return (
        f"in {source.path.name}, {', and '.join(found)}. Nothing was started. To drop these copies and keep every "
        "test image, add --set data.drop_copies=true"
    )


def numbering_warning(dataset: Dataset) -> str | None:
    """Return a warning if the test images of some classes look like the training images of others.

    It compares the classes' mean images. Two means of one class differ by little more than their standard errors.
    """
    parts = dataset.train[:COMPARED_IMAGES], dataset.test[:COMPARED_IMAGES]
    counts = [part.labels.bincount(minlength=dataset.classes) for part in parts]
    labels = (torch.minimum(*counts) >= MIN_CLASS_IMAGES).nonzero().flatten().tolist()
    if len(labels) < 2:
        return None
    (train, train_error), (test, test_error) = (_class_means(part, labels) for part in parts)
    distances = torch.cdist(test, train).square()
    is_apart = distances.diag() > STANDARD_ERRORS**2 * (train_error + test_error)
    from scipy.optimize import linear_sum_assignment  # slow to import, and seldom needed

    # Matched one to one, since a shift that all test images share then changes nothing.
    matches = torch.from_numpy(linear_sum_assignment(distances)[1])
    fits_another = distances[torch.arange(len(labels)), matches] < distances.diag() / 2
    moved = (is_apart & fits_another).nonzero().flatten().tolist()
    if len(moved) < 2:
        return None
    names = dataset.class_names or range(dataset.classes)
    own, other = names[labels[moved[0]]], names[labels[matches[moved[0]]]]
    return (
        f"The test images of {len(moved)} classes look like the training images of others, as those of {own} look like "
        f"{other}. Check that both splits number their classes in the same order."
    )


def _class_means(images: Images, labels: list[int]) -> tuple[Tensor, Tensor]:
    """Return each class's mean thumbnail, and its squared standard error summed over the pixels."""
    classes = [
        adaptive_avg_pool2d(
            to_unit_range(images[(images.labels == label).nonzero().flatten()[:MAX_CLASS_IMAGES]].pixels), THUMBNAIL
        ).flatten(1)
        for label in labels
    ]
    return torch.stack([x.mean(0) for x in classes]), torch.stack([x.var(0).sum() / len(x) for x in classes])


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
