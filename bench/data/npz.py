"""The user's own data in an .npz file: a whole data set, or extra images to train on."""

import struct
import zipfile
import zlib
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from bench.core.errors import BadInput
from bench.data import dataset
from bench.data.dataset import Dataset, Images, check_size
from bench.data.layouts import LAYOUTS, refuse_other_container
from bench.data.mapped import MappedImages

# The keys of a split's images and labels. The first pair that a file has is read. The second is MedMNIST's.
TRAIN_KEYS = (("x_train", "y_train"), ("train_images", "train_labels"))
TEST_KEYS = (
    *(("x_test", "y_test"), ("test_images", "test_labels")),
    *(("x_val", "y_val"), ("val_images", "val_labels")),
    *(("x", "y"), ("image", "label"), ("images", "labels")),
)
# The second pair is that of the published synthetic CIFAR images (Gowal et al., 2021; Wang et al., 2023).
EXTRA_KEYS = (("x_train", "y_train"), ("image", "label"), ("x", "y"))
CHANNELS = (1, 3)
# The local header of a zip member. It ends with the lengths of the two fields that follow it.
MEMBER_HEADER = struct.Struct("<26xHH")


def read_npz(path: Path) -> Dataset:
    """Return the data set in an .npz file, once its shapes, pixel range and labels have been checked."""
    keys = _members(path)
    train_keys = _find_pair(keys, TRAIN_KEYS, path)
    test_keys = _find_pair(keys, TEST_KEYS, path)
    if not test_keys:
        raise BadInput(f"{path} has no array 'x_test', only {', '.join(keys) or 'none'}. {LAYOUTS}")
    arrays = _read_arrays(path, [*(train_keys or ()), *test_keys])
    _, y_key = train_keys or test_keys
    classes = tuple(map(str, np.unique(_labels(arrays, y_key, path))))
    if len(classes) < 2:
        raise BadInput(f"{path}: {y_key} has fewer than two distinct labels: give images of two or more classes")
    test = _images(arrays, *test_keys, classes, path)
    train = _images(arrays, *train_keys, classes, path) if train_keys else test[:0]
    if train.shape != test.shape:
        raise BadInput(f"{path}: training images are {train.shape} and test images {test.shape}: give all one size")
    names = None if classes == _numbers(len(classes)) else classes
    return Dataset(train, test, len(classes), class_names=names, is_renumbered=bool(names)).shuffled()


def read_extra(path: Path, data: Dataset) -> Images:
    """Return the images in an .npz file, once it is known that they can be mixed with those of `data`."""
    keys = _find_pair(_members(path), EXTRA_KEYS, path)
    if not keys:
        raise BadInput(f"{path} has no array 'x_train': save it with the keys x_train, y_train")
    classes = data.class_names if data.class_names and data.is_renumbered else _numbers(data.classes)
    extra = _images(_read_arrays(path, keys), *keys, classes, path)
    if extra.shape != data.train.shape:
        raise BadInput(f"{path} has images shaped {extra.shape}, and the data {data.train.shape}: give them that shape")
    if extra.dtype != data.train.dtype:
        raise BadInput(f"{path} has pixels of {extra.dtype}, and the data of {data.train.dtype}: save both as uint8")
    return extra


def _numbers(count: int) -> tuple[str, ...]:
    return tuple(map(str, range(count)))


def _find_pair(keys: Collection[str], pairs: Sequence[tuple[str, str]], path: Path) -> tuple[str, str] | None:
    """Return the first pair whose images are among the `keys`, spelled as there: X_train stands for x_train."""
    spelled = {key.lower(): key for key in keys}
    for x_key, y_key in pairs:
        if x_key in spelled:
            if y_key not in spelled:
                raise BadInput(f"{path} has no array {y_key!r}: save the labels of {spelled[x_key]} under that key")
            return spelled[x_key], spelled[y_key]
    return None


@contextmanager
def _as_bad_input(path: Path) -> Iterator[None]:
    try:
        yield
    except BadInput:
        raise
    except (zipfile.BadZipFile, zlib.error, EOFError, ValueError) as error:
        raise BadInput(f"{path} is truncated, or not an .npz file of plain arrays ({error}): save it again") from None


def _members(path: Path) -> dict[str, zipfile.ZipInfo]:
    """Return the archive's arrays by key."""
    refuse_other_container(path)
    with _as_bad_input(path), zipfile.ZipFile(path) as archive:
        return {member.filename.removesuffix(".npy"): member for member in archive.infolist()}


def _read_arrays(path: Path, keys: Sequence[str]) -> dict[str, np.ndarray]:
    """Return the arrays with these keys. Images too large for memory stay on disk."""
    members = _members(path)
    is_large = sum(members[key].file_size for key in keys) > dataset.MAX_BYTES
    with _as_bad_input(path):
        mapped = {key: array for key in keys if is_large and (array := _mapped(path, members[key])) is not None}
        check_size(sum(members[key].file_size for key in keys if key not in mapped), path)
        with np.load(path) as arrays:
            return {key: mapped[key] if key in mapped else arrays[key] for key in keys}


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


def _images(arrays: dict[str, np.ndarray], x_key: str, y_key: str, classes: Sequence[str], path: Path) -> Images:
    """Return images whose labels are positions in `classes`."""
    x_name = f"{path}: {x_key}"
    pixels = _checked_values(_channels_last(arrays[x_key], x_name), x_name)
    labels = _labels(arrays, y_key, path)
    if len(labels) != len(pixels):
        raise BadInput(
            f"{path}: {y_key} has {len(labels)} labels: give one class number for each of {len(pixels)} images"
        )
    names, positions = np.unique(labels, return_inverse=True)
    known = {name: label for label, name in enumerate(classes)}
    if unknown := [name for name in names.astype(str) if name not in known]:
        raise BadInput(
            f"{path}: {y_key} has the label {unknown[-1]}, out of the range of the training labels, which run from "
            f"{classes[0]} to {classes[-1]}: number the classes alike in both"
        )
    kind = MappedImages if isinstance(pixels, np.memmap) else Images
    return kind.from_arrays(pixels, np.array([known[name] for name in names.astype(str)])[positions])


def _labels(arrays: dict[str, np.ndarray], key: str, path: Path) -> np.ndarray:
    """Return a label for each image, as a whole number or as text."""
    labels = arrays[key]
    if labels.shape[1:] not in ((), (1,)) or not labels.ndim:
        raise BadInput(f"{path}: {key} is shaped {labels.shape}: give one class number for each image")
    if labels.dtype.kind in "SU":
        return labels.astype(str).reshape(-1)
    if labels.dtype.kind not in "biuf" or not (np.isfinite(labels) & (labels >= 0) & (labels % 1 == 0)).all():
        raise BadInput(f"{path}: {key} has labels out of range: number the classes 0, 1, 2 and so on")
    return labels.astype(np.int64).reshape(-1)


def _channels_last(pixels: np.ndarray, where: str) -> np.ndarray:
    if pixels.size and pixels.ndim == 3:
        return pixels[..., None]
    if pixels.size and pixels.ndim == 4 and pixels.shape[3] in CHANNELS:
        return pixels
    if pixels.size and pixels.ndim == 4 and pixels.shape[1] in CHANNELS:
        return pixels.transpose(0, 2, 3, 1)
    raise BadInput(f"{where} is shaped {pixels.shape}: give NHW, NHWC or NCHW images, with 1 or 3 channels")


def _checked_values(pixels: np.ndarray, where: str) -> np.ndarray:
    if isinstance(pixels, np.memmap):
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
        # Whole numbers that are all 0 or 1 are black and white.
        return (pixels * np.uint8(255) if high == 1 else pixels).astype(np.uint8, copy=False)
    # Floats that were made from bytes are the same data as those bytes. Any others are kept as they are.
    levels = np.rint(pixels * 255).astype(np.uint8)
    from_bytes = np.abs(levels / np.float32(255) - pixels).max() < 1e-6
    return levels if from_bytes else pixels.astype(np.float32)
