"""The user's own data, as one .npz file with x_train, y_train, x_test and y_test."""

import zipfile
import zlib
from pathlib import Path

import numpy as np

from bench.common.errors import BadInput
from bench.data.dataset import Dataset, Images, check_size

KEYS = ("x_train", "y_train", "x_test", "y_test")
CHANNELS = (1, 3)


def read_npz(path: Path) -> Dataset:
    """Return the data set in an .npz file, once its shapes, pixel range and labels have been checked."""
    try:
        with zipfile.ZipFile(path) as archive:
            check_size(sum(member.file_size for member in archive.infolist()), path)
        with np.load(path) as arrays:
            if missing := [key for key in KEYS if key not in arrays]:
                raise BadInput(f"{path} has no array {missing[0]!r}: save it with the keys {', '.join(KEYS)}")
            x_train, y_train, x_test, y_test = (arrays[key] for key in KEYS)
    except BadInput:
        raise
    except (zipfile.BadZipFile, zlib.error, EOFError, ValueError) as error:
        raise BadInput(f"{path} is truncated, or not an .npz file of plain arrays ({error}): save it again") from None

    train = _images(x_train, y_train, path, "train")
    test = _images(x_test, y_test, path, "test")
    if train.pixels.shape[1:] != test.pixels.shape[1:]:
        raise BadInput(f"{path}: x_train is {x_train.shape} and x_test {x_test.shape}: give all images one size")
    seen = train.labels.unique()
    classes = int(train.labels.max()) + 1
    if len(seen) != classes or classes < 2:
        raise BadInput(
            f"{path}: y_train has {len(seen)} distinct labels, from {int(seen[0])} to {classes - 1}. "
            "Number two or more classes from 0, with none left out."
        )
    if (highest := int(test.labels.max())) >= classes:
        raise BadInput(f"{path}: y_test has the label {highest}, out of the range 0 to {classes - 1} of y_train")
    return Dataset(train, test, classes).shuffled()


def _images(pixels: np.ndarray, labels: np.ndarray, path: Path, split: str) -> Images:
    x_name = f"{path}: x_{split}"
    y_name = f"{path}: y_{split}"
    pixels = _checked_values(_channels_last(pixels, x_name), x_name)
    if labels.shape not in ((len(pixels),), (len(pixels), 1)):
        raise BadInput(f"{y_name} is shaped {labels.shape}: give one class number for each of the {len(pixels)} images")
    if labels.dtype.kind not in "biuf" or not (np.isfinite(labels) & (labels >= 0) & (labels % 1 == 0)).all():
        raise BadInput(f"{y_name} has labels out of range: number the classes 0, 1, 2 and so on")
    return Images.from_arrays(pixels, labels.reshape(-1))


def _channels_last(pixels: np.ndarray, where: str) -> np.ndarray:
    if pixels.size and pixels.ndim == 3:
        return pixels[..., None]
    if pixels.size and pixels.ndim == 4 and pixels.shape[3] in CHANNELS:
        return pixels
    if pixels.size and pixels.ndim == 4 and pixels.shape[1] in CHANNELS:
        return pixels.transpose(0, 2, 3, 1)
    raise BadInput(f"{where} is shaped {pixels.shape}: give NHW, NHWC or NCHW images, with 1 or 3 channels")


def _checked_values(pixels: np.ndarray, where: str) -> np.ndarray:
    if pixels.dtype.kind not in "iuf":
        raise BadInput(f"{where} holds {pixels.dtype}: give uint8, or floats in [0, 1]")
    low = pixels.min()
    high = pixels.max()
    floats = pixels.dtype.kind == "f"
    if not 0 <= low <= high <= (1 if floats else 255):
        cause = "It looks already normalised; that belongs in model.mean and model.std. " if low < 0 else ""
        raise BadInput(f"{where} runs from {low:.3g} to {high:.3g}. {cause}Give uint8, or floats in [0, 1].")
    if not floats:
        return pixels.astype(np.uint8, copy=False)
    # Floats that were made from bytes are the same data as those bytes. Any others are kept as they are.
    levels = np.rint(pixels * 255).astype(np.uint8)
    from_bytes = np.abs(levels / np.float32(255) - pixels).max() < 1e-6
    return levels if from_bytes else pixels.astype(np.float32)
