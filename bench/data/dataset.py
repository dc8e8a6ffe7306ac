"""A data set, and images that are in memory."""

import hashlib
import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Literal

import numpy as np
import torch
from torch import Tensor

from bench.core.config import Recipe, Split
from bench.core.errors import BadInput
from bench.records.specs import DataInfo, ExtraImages

# The most that a worker holds in memory, and on its device. More stays on disk, and is read batch by batch.
MAX_BYTES = 8 * 2**30
HASHED_AT_ONCE = 256


class Images:
    """Labelled images of one size."""

    is_on_disk = False

    def __init__(self, pixels: Tensor, labels: Tensor) -> None:
        self._pixels = pixels
        self.labels = labels
        # Loaders of their corrupted versions (CIFAR-C), by column name. A subset has none.
        self.corrupted: dict[str, Callable[[], Images]] = {}

    @property
    def pixels(self) -> Tensor:
        """All of them, shaped (n, channels, height, width): uint8, or float32 in [0, 1]."""
        return self._pixels

    @property
    def shape(self) -> tuple[int, int, int]:
        channels, height, width = self._pixels.shape[1:]
        return channels, height, width

    @property
    def dtype(self) -> torch.dtype:
        return self._pixels.dtype

    @property
    def nbytes(self) -> int:
        return len(self) * math.prod(self.shape) * self.dtype.itemsize

    @classmethod
    def from_arrays(cls, pixels: np.ndarray, labels: np.ndarray) -> "Images":
        """Return images from pixels shaped (n, height, width, channels), which stays their layout in memory."""
        stored = torch.from_numpy(np.require(pixels, requirements=["C", "W"]))
        return cls(stored.permute(0, 3, 1, 2), torch.from_numpy(labels.astype(np.int64)))

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: slice | Tensor) -> "Images":
        return Images(self.pixels[index], self.labels[index])

    def whole(self, index: int) -> np.ndarray:
        """Return one image before any crop, shaped (height, width, channels). It must not be written to."""
        return self._pixels[index].permute(1, 2, 0).numpy()

    def content(self) -> Iterator[bytes | memoryview]:
        """Yield the pixels' bytes, for the fingerprint."""
        yield self._pixels.permute(0, 2, 3, 1).contiguous().numpy().reshape(-1).data

    def hashes(self) -> np.ndarray:
        """Return a number for each image that is equal for equal pixels, be they stored as bytes or as floats."""
        hashes = np.empty(len(self), np.uint64)
        for start in range(0, len(self), HASHED_AT_ONCE):
            pixels = self[start : start + HASHED_AT_ONCE].pixels.numpy()
            levels = (
                pixels.astype(np.uint16) * 257
                if pixels.dtype == np.uint8
                else np.rint(pixels * 65535).astype(np.uint16)
            )
            for index, image in enumerate(levels, start):
                hashes[index] = int.from_bytes(hashlib.sha256(image.tobytes()).digest()[:8])
        return hashes

    def floats(self, device: torch.device) -> tuple[Tensor, Tensor]:
        """Return a copy of the images on `device`, contiguous and in [0, 1], and their labels."""
        # `contiguous` would leave one channel with strides that convolutions take for channels-last.
        pixels = to_unit_range(self.pixels).clone(memory_format=torch.contiguous_format)
        return pixels.to(device), self.labels.to(device)

    def shuffled(self) -> "Images":
        """Return the images in one fixed random order."""
        # RandomState, because its stream is frozen: the order is part of the data's fingerprint.
        order = np.random.RandomState(0).permutation(len(self))
        return self[torch.from_numpy(order)]


@dataclass(frozen=True)
class Dataset:
    train: Images  # empty if the data can only be scored on
    test: Images
    classes: int
    subsets: Literal["first", "seeded"] = "first"
    notes: tuple[str, ...] = ()  # about files that were left out, or changed in reading
    fingerprint: str = ""  # if it is known without reading every image
    extra: Images | None = None  # to mix into training batches. They are not in the fingerprint
    # By label: the names of folders or in a CSV file, or the labels of arrays that were not 0 to n-1.
    class_names: tuple[str, ...] | None = None
    is_renumbered: bool = False  # whether `class_names` are the labels of arrays

    def shuffled(self) -> "Dataset":
        """Return data that may be sorted by class in a fixed random order, so that its first N are a fair sample."""
        return replace(self, train=self.train.shuffled(), test=self.test.shuffled(), subsets="seeded")

    @cached_property
    def info(self) -> DataInfo:
        return DataInfo(
            fingerprint=self.fingerprint or fingerprint_of([self.train, self.test]),
            shape=self.test.shape,
            classes=self.classes,
            train_images=len(self.train),
            test_images=len(self.test),
            subsets=self.subsets,
        )

    @property
    def extra_info(self) -> ExtraImages | None:
        return ExtraImages(fingerprint=fingerprint_of([self.extra]), images=len(self.extra)) if self.extra else None

    def training_images(self, recipe: Recipe) -> Images:
        return self.train[: training_size(self.info, recipe)]

    def split(self, name: Split, recipe: Recipe) -> Images:
        """Return the test images, or held-out ones. The training set ends with those of "tune", then those of "val"."""
        if name == "test":
            return self.test
        first_val = len(self.train) - recipe.select.held_out
        return self.train[first_val:] if name == "val" else self.train[first_val - recipe.select.tune_size : first_val]


def fingerprint_of(parts: Iterable[Images]) -> str:
    """Return a hash of the images and labels, which is the same whether they are in memory or on disk."""
    content = hashlib.sha256()
    for images in parts:
        content.update(str((len(images), *images.shape)).encode())
        for piece in images.content():
            content.update(piece)
        content.update(images.labels.numpy().astype("<i8").data)
    return content.hexdigest()[:16]


def training_size(info: DataInfo, recipe: Recipe) -> int:
    """Return how many images a run trains on: all that are not held out, up to `data.train_size`."""
    available = info.train_images - recipe.select.not_trained_on
    if available < 1:
        key = "select.tune_size" if recipe.select.held_out < info.train_images else "select.size"
        raise BadInput(f"{key} holds out all {info.train_images:,} training images: make it smaller")
    return min(available, recipe.data.train_size or available)


def to_unit_range(pixels: Tensor) -> Tensor:
    """Return uint8 pixels as floats in [0, 1]. Floats are returned as they are."""
    return pixels if pixels.is_floating_point() else pixels / 255


def check_size(size: int, source: Path) -> None:
    """Refuse data from `source` that would take `size` bytes of memory, if that is over the limit."""
    if size > MAX_BYTES:
        raise BadInput(
            f"{source} would take {size / 2**30:.1f} GiB of memory, over the limit of {MAX_BYTES // 2**30} GiB: "
            "save the images as uint8 with np.savez, uncompressed and channels last, and they are read from disk"
        )
