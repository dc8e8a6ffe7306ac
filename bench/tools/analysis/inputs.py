"""The data, the model and the settings that a stored run, or a call from Python, is scored with."""

import math
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple, cast

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import Dataset as TorchDataset

from bench.core.cli import user_path
from bench.core.config import Checkpoint, Data, Eval, Recipe, Split, Threat
from bench.core.errors import BadInput
from bench.core.formatting import format_bytes
from bench.core.parsing import validate
from bench.data.catalog import CATALOG
from bench.data.class_names import class_names
from bench.data.dataset import MAX_BYTES, Dataset, Images
from bench.data.sources import DataSource
from bench.data.torch_datasets import read_test_set
from bench.evaluation.external.scores import as_launched
from bench.models.adapter import adapt
from bench.models.execution import frozen_copy
from bench.models.zoo import check_model, with_preprocessing
from bench.planning.measurements import plan_measurements
from bench.plugins.importer import UserFunction
from bench.records.columns import CLEAN, is_attack
from bench.records.run_folder import RunFolder
from bench.records.scores import AUDITED, Measurement
from bench.records.specs import Spec


class LabelledImages(NamedTuple):
    images: Tensor
    labels: Tensor
    class_names: tuple[str, ...]
    indices: Tensor  # where each image is in the user's own data


class FittedModel(NamedTuple):
    model: nn.Module
    source: DataSource | None
    dataset: Dataset
    logits: int  # the data's classes come first, and the model may have more
    notes: list[str]  # on what was done to fit it


def load_data(given: str | Path | TorchDataset, root: Path, resize: int | None) -> tuple[DataSource | None, Dataset]:
    """Return where the data is, unless it is a torch Dataset, and the data. It is downloaded if need be."""
    if isinstance(given, TorchDataset):
        if resize is not None:
            raise BadInput("resize is for a folder of images: give a Dataset a transform with Resize and CenterCrop")
        return None, read_test_set(given)
    source = DataSource.find(str(given), root, validate(Data, {"resize": resize}).resize)
    source.fetch()
    return source, source.load()


def load_run_data(spec: Spec, root: Path) -> tuple[DataSource, Dataset]:
    """Return where a run's data is, and the data. Other content under the same name is refused."""
    settings = spec.shared.data
    source = DataSource.recorded(settings.name, root, settings.resize).read_as(settings)
    source.fetch()
    dataset = source.load()
    if dataset.info.fingerprint != spec.data.fingerprint:
        raise BadInput(f"{source.path} is not the data that {spec.label} was scored on: give the folder that has it")
    return source, dataset


def labelled_images(
    given: str | Path | TorchDataset, split: str, size: int | None, root: Path, resize: int | None
) -> LabelledImages:
    """Return the first `size` images of a split. `given` is a run's folder, or what `load_data` takes."""
    source: DataSource | None
    recipe = None
    if not isinstance(given, TorchDataset) and (run := RunFolder(user_path(given))).spec_file.is_file():
        if resize is not None:
            raise BadInput("a run has its own data.resize: leave resize out")
        source, dataset = load_run_data(run.spec, root)
        recipe = run.spec.recipe
    elif split == "val":
        raise BadInput("which images are held out depends on the run: give a run's folder in place of the data set")
    else:
        source, dataset = load_data(given, root, resize)
    images = _split(dataset, split, recipe)[:size]
    if not len(images):
        raise BadInput(f"there are no {split} images here: choose another split")
    if (needed := len(images) * math.prod(images.shape) * torch.float32.itemsize) > MAX_BYTES:
        raise BadInput(f"these {len(images):,} images would take {format_bytes(needed)} as floats: give a smaller size")
    pixels, labels = images.floats(torch.device("cpu"))
    indices = _split(_numbered(source, dataset), split, recipe)[:size].labels
    return LabelledImages(pixels, labels.clone(), class_names(source, dataset), indices)


def original_indices(source: DataSource | None, count: int) -> Tensor:
    """Return where each of a split's `count` images was before the shuffle that the user's own data gets."""
    numbered = _without_pixels(torch.arange(count))
    return (numbered if source and source.name in CATALOG else numbered.shuffled()).labels


def _split(dataset: Dataset, split: str, recipe: Recipe | None) -> Images:
    if not recipe:
        return dataset.train if split == "train" else dataset.test
    return dataset.training_images(recipe) if split == "train" else dataset.split(cast(Split, split), recipe)


def _numbered(source: DataSource | None, dataset: Dataset) -> Dataset:
    """Return a copy of the data that has each image's original index as its label."""
    train = original_indices(source, len(dataset.train))
    if source and source.drop_copies:  # which keeps the first of equal images
        whole = replace(source, drop_copies=False).load().train
        hashes, first = np.unique(whole.hashes(), return_index=True)
        train = original_indices(source, len(whole))[first[np.searchsorted(hashes, dataset.train.hashes())]]
    test = original_indices(source, len(dataset.test))
    return replace(dataset, train=_without_pixels(train), test=_without_pixels(test), fingerprint="numbered")


def _without_pixels(labels: Tensor) -> Images:
    return Images(torch.empty(len(labels), 0, 0, 0), labels)


def fit_model(
    model: nn.Module, given: str | Path | TorchDataset, root: Path, resize: int | None, outputs: Sequence[int]
) -> FittedModel:
    """Load the data, and fit a copy of a caller's model to it. `outputs` is as in `api.evaluate`."""
    source, dataset = load_data(given, root, resize)
    shape = dataset.info.shape
    names = dataset.class_names or ()
    # A Dataset that names no classes has the model's outputs as labels, even if its images lack some of them.
    order = outputs if source or names or outputs else range(dataset.classes)
    network, logits, notes = adapt(frozen_copy(model).cpu(), shape, dataset.classes, names, given=order)
    fitted = with_preprocessing(network, shape)
    check_model(fitted, "the model", shape, logits)
    return FittedModel(fitted, source, dataset, logits, notes)


def scored_checkpoint(run: RunFolder) -> Checkpoint:
    """Return "last" if that is the only checkpoint of the run that its leaderboards show, or else "best"."""
    return "last" if {measurement.checkpoint for measurement in run.requested()} == {"last"} else "best"


def at_scored_checkpoint(name: str) -> str:
    """Return the file of a run's `scored_checkpoint`, if `name` is a run's folder, or else `name`."""
    run = RunFolder(user_path(name))
    return str(run.weights_file(scored_checkpoint(run))) if run.spec_file.is_file() else name


def plan_attack(
    name: str, settings: Eval, threat: Threat, dataset: Dataset, logits: int
) -> tuple[Measurement, dict[str, UserFunction]]:
    """Return the measurement of one attack whose images are wanted, and the user's own attack if it is one."""
    measurements, files = plan_measurements(
        settings.model_copy(update={"attacks": (name,)}), threat, len(dataset.test), logits
    )
    measurement = measurements[-1]
    if not is_attack(measurement.name):
        raise BadInput(f"{name} is not an attack, so it makes no adversarial images: choose one such as pgd20 or aa")
    if measurement.name == AUDITED:
        raise BadInput(f"{AUDITED} estimates AutoAttack's score from a sample, and is not one attack: use margin or aa")
    return measurement, files


def plan_run_attack(
    name: str, run: RunFolder, checkpoint: Checkpoint, threat: Threat, dataset: Dataset, size: int | None
) -> tuple[Measurement, dict[str, UserFunction]]:
    """Like `plan_attack`, with the settings of the run's leaderboard. Without `size`, that includes its images."""
    settings = validate(Eval, as_launched(run, threat) | {"size": size, "checkpoint": checkpoint})
    measurement, files = plan_attack(name, settings, threat, dataset, dataset.classes)
    view = checkpoint, "test", threat
    sizes = {each.name: each.size for each in run.requested() if (each.checkpoint, each.split, each.threat) == view}
    if not size and (stored := sizes.get(measurement.name) or sizes.get(CLEAN)):
        measurement = measurement.model_copy(update={"size": stored})
    return measurement, files
