"""A data set in memory."""

import hashlib
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Literal

import numpy as np
import torch
from torch import Tensor

from bench.common.errors import BadInput
from bench.schema.records import DataFacts
from bench.schema.settings import Recipe, Split

# Every worker holds the whole data set, and the training images on its device too.
MAX_BYTES = 8 * 2**30


@dataclass(frozen=True)
class Images:
    pixels: Tensor  # (n, channels, height, width): uint8, or float32 in [0, 1]
    labels: Tensor

    @classmethod
    def from_arrays(cls, pixels: np.ndarray, labels: np.ndarray) -> "Images":
        """Return images from pixels shaped (n, height, width, channels), which stays their layout in memory."""
        stored = torch.from_numpy(np.require(pixels, requirements=["C", "W"]))
        return cls(stored.permute(0, 3, 1, 2), torch.from_numpy(labels.astype(np.int64)))

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: slice | Tensor) -> "Images":
        return Images(self.pixels[index], self.labels[index])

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
    train: Images
    test: Images
    classes: int
    subsets: Literal["first", "seeded"] = "first"
    notes: tuple[str, ...] = ()  # about files that are not in it

    def shuffled(self) -> "Dataset":
        """Return data that may be sorted by class in a fixed random order, so that its first N are a fair sample."""
        return replace(self, train=self.train.shuffled(), test=self.test.shuffled(), subsets="seeded")

    @cached_property
    def facts(self) -> DataFacts:
        content = hashlib.sha256()
        for images in (self.train, self.test):
            content.update(str(tuple(images.pixels.shape)).encode())
            content.update(images.pixels.permute(0, 2, 3, 1).contiguous().numpy().data)
            content.update(images.labels.numpy().astype("<i8").data)
        channels, height, width = self.train.pixels.shape[1:]
        return DataFacts(
            fingerprint=content.hexdigest()[:16],
            shape=(channels, height, width),
            classes=self.classes,
            train_images=len(self.train),
            test_images=len(self.test),
            subsets=self.subsets,
        )

    def training_images(self, recipe: Recipe) -> Images:
        return self.train[: training_size(self.facts, recipe)]

    def split(self, name: Split, recipe: Recipe) -> Images:
        """Return the test images, or the held-out ones, which are the last of the training set."""
        return self.test if name == "test" else self.train[len(self.train) - recipe.select.held_out :]


def training_size(facts: DataFacts, recipe: Recipe) -> int:
    """Return how many images a run trains on: all that are not held out, up to `data.train_size`."""
    available = facts.train_images - recipe.select.held_out
    if available < 1:
        raise BadInput(f"select.size holds out all {facts.train_images:,} training images: make it smaller")
    return min(available, recipe.data.train_size or available)


def to_unit_range(pixels: Tensor) -> Tensor:
    """Return uint8 pixels as floats in [0, 1]. Floats are returned as they are."""
    return pixels if pixels.is_floating_point() else pixels / 255


def check_size(size: int, source: Path) -> None:
    """Refuse data from `source` that would take `size` bytes of memory, if that is over the limit."""
    if size > MAX_BYTES:
        raise BadInput(
            f"{source} would take {size / 2**30:.1f} GiB of memory, over the limit of {MAX_BYTES // 2**30} GiB: "
            "use fewer or smaller images"
        )
