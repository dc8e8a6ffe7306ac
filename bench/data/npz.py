"""The user's own data in an .npz file: a whole data set, or extra images to train on."""

import struct
import zipfile
import zlib
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from bench.core.errors import BadInput
from bench.data import dataset
from bench.data.dataset import Dataset, Images, check_size
from bench.data.mapped import MappedImages

KEYS = ("x_train", "y_train", "x_test", "y_test")
# The second pair is that of the published synthetic CIFAR images (Gowal et al., 2021; Wang et al., 2023).
EXTRA_KEYS = (("x_train", "y_train"), ("image", "label"), ("x", "y"))
CHANNELS = (1, 3)
# The local header of a zip member. It ends with the lengths of the two fields that follow it.
MEMBER_HEADER = struct.Struct("<26xHH")


def read_npz(path: Path) -> Dataset:
    """Return the data set in an .npz file, once its shapes, pixel range and labels have been checked."""
    arrays = _read_arrays(path, [KEYS])
    train = _images(arrays, "x_train", "y_train", path)
    test = _images(arrays, "x_test", "y_test", path)
    if train.shape != test.shape:
        shapes = f"x_train is {arrays['x_train'].shape} and x_test {arrays['x_test'].shape}"
        raise BadInput(f"{path}: {shapes}: give all images one size")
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


def read_extra(path: Path, data: Dataset) -> Images:
    """Return the images in an .npz file, once it is known that they can be mixed with those of `data`."""
    arrays = _read_arrays(path, EXTRA_KEYS)
    x_key, y_key = arrays
    extra = _images(arrays, x_key, y_key, path)
    if extra.shape != data.train.shape:
        raise BadInput(f"{path} has images shaped {extra.shape}, and the data {data.train.shape}: give them that shape")
    if extra.dtype != data.train.dtype:
        raise BadInput(f"{path} has pixels of {extra.dtype}, and the data of {data.train.dtype}: save both as uint8")
    if (highest := int(extra.labels.max())) >= data.classes:
        raise BadInput(f"{path} has the label {highest}, out of the data's range of 0 to {data.classes - 1}")
    return extra


def _read_arrays(path: Path, layouts: Sequence[Sequence[str]]) -> dict[str, np.ndarray]:
    """Return the arrays of the first of `layouts` that the file has. Images too large for memory stay on disk."""
    try:
        with zipfile.ZipFile(path) as archive:
            members = {member.filename.removesuffix(".npy"): member for member in archive.infolist()}
        keys = max(layouts, key=lambda layout: sum(key in members for key in layout))
        if missing := [key for key in keys if key not in members]:
            raise BadInput(f"{path} has no array {missing[0]!r}: save it with the keys {', '.join(keys)}")
        is_large = sum(members[key].file_size for key in keys) > dataset.MAX_BYTES
        mapped = {key: array for key in keys if is_large and (array := _mapped(path, members[key])) is not None}
        check_size(sum(members[key].file_size for key in keys if key not in mapped), path)
        with np.load(path) as arrays:
            return {key: mapped[key] if key in mapped else arrays[key] for key in keys}
    except BadInput:
        raise
    except (zipfile.BadZipFile, zlib.error, EOFError, ValueError) as error:
        raise BadInput(f"{path} is truncated, or not an .npz file of plain arrays ({error}): save it again") from None


def _mapped(path: Path, member: zipfile.ZipInfo) -> np.ndarray | None:
    """Return a member as a memory map, if it holds uncompressed images of bytes with their channels last."""
    if member.compress_type != zipfile.ZIP_STORED:
        return None
    with path.open("rb") as file:
        file.seek(member.header_offset)
        file.seek(sum(MEMBER_HEADER.unpack(file.read(MEMBER_HEADER.size))), 1)
        np.lib.format.read_magic(file)
        shape, is_fortran, dtype = np.lib.format.read_array_header_1_0(file)
        offset = file.tell()
    is_images = len(shape) == 3 or (len(shape) == 4 and shape[3] in CHANNELS)
    return np.memmap(path, dtype, "r", offset, shape) if is_images and dtype == np.uint8 and not is_fortran else None


def _images(arrays: dict[str, np.ndarray], x_key: str, y_key: str, path: Path) -> Images:
    x_name = f"{path}: {x_key}"
    y_name = f"{path}: {y_key}"
    pixels = _checked_values(_channels_last(arrays[x_key], x_name), x_name)
    labels = arrays[y_key]
    if labels.shape not in ((len(pixels),), (len(pixels), 1)):
        raise BadInput(f"{y_name} is shaped {labels.shape}: give one class number for each of the {len(pixels)} images")
    if labels.dtype.kind not in "biuf" or not (np.isfinite(labels) & (labels >= 0) & (labels % 1 == 0)).all():
        raise BadInput(f"{y_name} has labels out of range: number the classes 0, 1, 2 and so on")
    kind = MappedImages if isinstance(pixels, np.memmap) else Images
    return kind.from_arrays(pixels, labels.reshape(-1))


def _channels_last(pixels: np.ndarray, where: str) -> np.ndarray:
    if pixels.size and pixels.ndim == 3:
        return pixels[..., None]
    if pixels.size and pixels.ndim == 4 and pixels.shape[3] in CHANNELS:
        return pixels
    if pixels.size and pixels.ndim == 4 and pixels.shape[1] in CHANNELS:
        return pixels.transpose(0, 2, 3, 1)
    raise BadInput(f"{where} is shaped {pixels.shape}: give NHW, NHWC or NCHW images, with 1 or 3 channels")


def _checked_values(pixels: np.ndarray, where: str) -> np.ndarray:
    if pixels.dtype == np.uint8:
        return pixels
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
