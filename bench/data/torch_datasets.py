"""A torch `Dataset` as data: read once and checked, and saved as an .npz file where workers need it."""

import math
from collections.abc import Sized
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image
from torch import Tensor
from torch.utils.data import Dataset as TorchDataset
from torch.utils.data import IterableDataset, Subset

from bench.core.errors import BadInput
from bench.core.files import atomic_write
from bench.core.formatting import format_bytes
from bench.core.hashing import short_hash
from bench.data.dataset import MAX_BYTES, Dataset, Images, fingerprint_of
from bench.data.npz import CHANNELS

NAMES_KEY = "torch_class_names"  # in the .npz file
REREAD_ITEMS = 256  # enough to see a transform that changes one image in twenty
ROUNDING = 1e-6
USE_TO_TENSOR = "Give PIL images, uint8, or floats in [0, 1] as ToTensor makes them"


def read_test_set(source: TorchDataset) -> Dataset:
    """Return data that can only be scored on. Its labels stay as they are, and its order is that of `store`'s file."""
    test = read_images(source, "the Dataset")
    classes = max(2, int(test.labels.max()) + 1)
    names = _class_names(source)
    if len(names) < classes:
        return Dataset(test[:0], test, classes).shuffled()
    return Dataset(test[:0], test, len(names), class_names=names).shuffled()


def store(train_set: TorchDataset, test_set: TorchDataset, folder: Path) -> Path:
    """Return an .npz file in `folder` with both sets. It is named by its content, and written only if it is new."""
    train = read_images(train_set, "the training set")
    test = read_images(test_set, "the test set")
    if train.shape != test.shape:
        raise BadInput(f"training images are {train.shape} and test images {test.shape}: give both one transform")
    classes = int(max(train.labels.max(), test.labels.max())) + 1
    present = set(train.labels.tolist())
    if len(present) < classes:
        absent = next(label for label in range(classes) if label not in present)
        raise BadInput(
            f"the labels go up to {classes - 1}, but no training image has the label {absent}: number the classes "
            "from 0 without a gap, since each label is an output of the network"
        )
    names, test_names = _class_names(train_set), _class_names(test_set)
    if names and test_names and names[: len(test_names)] != test_names:
        raise BadInput("the two sets list other `classes`, so their labels do not match: give both the same classes")
    names = names[:classes] if len(names) >= classes else ()

    file = folder.absolute() / f"dataset-{short_hash([fingerprint_of([train, test]), names])}.npz"
    if not file.exists():
        arrays: dict[str, Any] = {NAMES_KEY: np.array(names, str)}
        for split, images in (("train", train), ("test", test)):
            arrays[f"x_{split}"] = images.pixels.permute(0, 2, 3, 1).numpy()
            arrays[f"y_{split}"] = images.labels.numpy()
        try:
            with atomic_write(file) as stream:
                np.savez(stream, **arrays)
        except OSError as error:
            raise BadInput(f"the Dataset cannot be saved in {folder} ({error}): give another folder as data") from None
    return file


def stored_class_names(file: Path) -> tuple[str, ...]:
    """Return the class names that `store` saved in an .npz file. Any other .npz file has none."""
    with np.load(file) as arrays:
        return tuple(arrays[NAMES_KEY].tolist()) if NAMES_KEY in arrays else ()


def read_images(source: TorchDataset, what: str) -> Images:
    """Return all of a `Dataset`'s images and labels, in its order. `what` is its name in errors."""
    if isinstance(source, IterableDataset) or not isinstance(source, Sized):
        raise BadInput(f"{what} cannot be read by index: give a Dataset with __len__ and __getitem__")
    count = len(source)
    if not count:
        raise BadInput(f"{what} is empty: give it images")
    first, _ = _item(source, 0, what)
    if count * first.nbytes > MAX_BYTES:
        raise BadInput(
            f"{what} would take {format_bytes(count * first.nbytes)} of memory, over the limit of "
            f"{format_bytes(MAX_BYTES)}: give the path of a folder of images, which is read from disk"
        )
    _refuse_random(source, count, what)

    items = []
    for index in range(count):
        pixels, label = _item(source, index, what)
        if pixels.shape != first.shape:
            raise BadInput(
                f"{what} has images of several shapes: item 0 is {first.shape} and item {index} is {pixels.shape}, as "
                "height, width and channels. Bring all to one size with Resize and CenterCrop, and to one colour mode"
            )
        items.append((pixels, label))
    images, labels = zip(*items, strict=True)
    are_bytes = all(image.dtype == np.uint8 for image in images)
    stacked = np.stack(images if are_bytes else [_as_floats(image) for image in images])
    if (brightest := _as_floats(stacked.max())) <= 1 / 255 + ROUNDING:
        raise BadInput(f"{what} is black: its brightest pixel is {brightest:.2g} of 1. {USE_TO_TENSOR}")
    return Images.from_arrays(stacked, np.array(labels))


def _refuse_random(source: TorchDataset, count: int, what: str) -> None:
    for index in np.linspace(0, count - 1, REREAD_ITEMS).round().astype(int).tolist():
        (pixels, label), (pixels_again, label_again) = (_item(source, index, what) for _ in range(2))
        if label != label_again or not np.array_equal(pixels, pixels_again):
            raise BadInput(
                f"{what} is randomly augmented: item {index} changed when it was read again, and only one draw would "
                "be used. Remove the random transforms. Training augments by train.crop_padding, train.flip and "
                "train.cutout"
            )


def _item(source: TorchDataset, index: int, what: str) -> tuple[np.ndarray, int]:
    """Return an item's pixels, shaped (height, width, channels), and its label."""
    item = source[index]
    where = f"item {index} of {what}"
    if not isinstance(item, tuple | list) or len(item) != 2:
        given = f"has {len(item)} parts" if isinstance(item, tuple | list) else f"is a {type(item).__name__}"
        raise BadInput(f"{where} {given}: make __getitem__ return (image, label)")
    return _checked_values(_channels_last(item[0], where), where), _label(item[1], where)


def _channels_last(image: object, where: str) -> np.ndarray:
    if isinstance(image, Image.Image):
        if image.mode not in ("L", "RGB"):
            raise BadInput(f"{where} is a PIL image of mode {image.mode}: convert it to RGB or L")
        return np.atleast_3d(np.asarray(image))
    if isinstance(image, Tensor):
        pixels = (image.float() if image.is_floating_point() else image).numpy(force=True)
    elif isinstance(image, np.ndarray):
        pixels = image
    else:
        raise BadInput(f"the image in {where} is a {type(image).__name__}: give a PIL image, a tensor or an array")
    if pixels.size and pixels.ndim == 2:
        return pixels[..., None]
    if pixels.size and pixels.ndim == 3 and pixels.shape[0] in CHANNELS:
        return pixels.transpose(1, 2, 0)
    if pixels.size and pixels.ndim == 3 and pixels.shape[2] in CHANNELS:
        return pixels
    raise BadInput(f"{where} is shaped {pixels.shape}: give (channels, height, width), with 1 or 3 channels")


def _checked_values(pixels: np.ndarray, where: str) -> np.ndarray:
    """Return a copy as uint8, or as float32 if the pixels were not made from bytes."""
    if pixels.dtype == np.uint8:
        return pixels.copy()  # the Dataset may use its buffer again
    if pixels.dtype.kind != "f":
        raise BadInput(f"{where} holds {pixels.dtype}. {USE_TO_TENSOR}")
    low, high = float(pixels.min()), float(pixels.max())
    if low < -ROUNDING:
        raise BadInput(
            f"{where} runs from {low:.3g} to {high:.3g}, so it looks standardised, and eps would not be in pixel "
            "units. Remove Normalize from its transform, and standardise in the model: with model.mean and model.std "
            "for training, or as the first layer of a model to score"
        )
    if not high <= 1 + ROUNDING:  # true of NaN too
        raise BadInput(f"{where} runs from {low:.3g} to {high:.3g}. {USE_TO_TENSOR}, without Normalize")
    floats = pixels.astype(np.float32).clip(0, 1)
    levels = np.rint(floats * 255).astype(np.uint8)
    return levels if np.abs(_as_floats(levels) - floats).max() < ROUNDING else floats


def _as_floats(pixels: np.ndarray) -> np.ndarray:
    return pixels / np.float32(255) if pixels.dtype == np.uint8 else pixels


def _label(label: Any, where: str) -> int:
    is_array = isinstance(label, Tensor | np.ndarray | np.generic)
    value = label.item() if is_array and math.prod(label.shape) == 1 else label
    if not isinstance(value, int | float) or not value >= 0 or value % 1:
        raise BadInput(f"the label in {where} is {label!r:.60}: give one class number, counted from 0")
    return int(value)


def _class_names(source: TorchDataset) -> tuple[str, ...]:
    """Return the `classes` that torchvision's data sets have, unless a transform may have changed the labels."""
    while isinstance(source, Subset):
        source = source.dataset
    names = getattr(source, "classes", None)
    is_usable = isinstance(names, list | tuple) and not getattr(source, "target_transform", None)
    return tuple(map(str, names or ())) if is_usable else ()
