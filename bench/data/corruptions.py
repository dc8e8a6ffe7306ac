"""CIFAR-10-C and CIFAR-100-C, in their published layout: KIND.npy for each corruption, and labels.npy.

Each file has all test images at the first severity, then all at the second, and so on to the fifth.
"""

from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path

import numpy as np
import torch

from bench.core.errors import BadInput, error_summary
from bench.data.dataset import Dataset, Images
from bench.data.mapped import MappedImages
from bench.records.columns import CORRUPTION_KINDS, CORRUPTIONS, SEVERITIES, column_title

URLS = {"CIFAR-10-C": "https://zenodo.org/records/2535967", "CIFAR-100-C": "https://zenodo.org/records/3555552"}
VERSIONS = len(CORRUPTION_KINDS) * SEVERITIES  # of each test image


@dataclass(frozen=True)
class _ByImage:
    """All versions of the first test image, then all of the second, so that the first N images are a fair sample."""

    kinds: list[np.ndarray]  # each shaped (severities, images, height, width, channels)

    def __getitem__(self, row: int) -> np.ndarray:
        image, version = divmod(row, VERSIONS)
        kind, severity = divmod(version, SEVERITIES)
        return self.kinds[kind][severity, image]


def with_corruptions(dataset: Dataset, name: str, root: Path) -> Dataset:
    """Give the test images a loader of their corrupted versions under `root`, if any are published."""
    column = f"{name}-c"
    if column in CORRUPTIONS:
        dataset.test.corrupted = {column: cache(partial(_read, root / column_title(column), dataset.test))}
    return dataset


def corrupted_images(test: Images, column: str) -> Images:
    """Return the images that a column of CORRUPTIONS is scored on, or raise BadInput if there are none."""
    if column not in test.corrupted:
        data = column.removesuffix("-c")
        raise BadInput(f"{column} is made from the test images of {data}, and this is other data: leave it out")
    return test.corrupted[column]()


def _read(folder: Path, test: Images) -> Images:
    if not folder.is_dir():
        raise BadInput(f"there is no {folder}: fetch {folder.name}.tar from {URLS[folder.name]}, and unpack it there")
    labels = _array(folder / "labels.npy", (SEVERITIES * len(test),))
    if not (labels.reshape(SEVERITIES, -1) == test.labels.numpy()).all():
        raise BadInput(f"{folder / 'labels.npy'} does not have the test images' labels: unpack {folder.name} again")
    channels, height, width = test.shape
    kinds = []
    for kind in CORRUPTION_KINDS:
        pixels = _array(folder / f"{kind}.npy", (len(labels), height, width, channels))
        if pixels.dtype != np.uint8:
            raise BadInput(f"{folder / kind}.npy holds {pixels.dtype}, not uint8: unpack {folder.name} again")
        kinds.append(pixels.reshape(SEVERITIES, len(test), height, width, channels))
    rows = torch.arange(VERSIONS * len(test))
    return MappedImages(_ByImage(kinds), rows, test.labels.repeat_interleave(VERSIONS), test.shape)


def _array(file: Path, shape: tuple[int, ...]) -> np.ndarray:
    fix = f"unpack {file.parent.name} again"
    try:
        array = np.asarray(np.load(file, mmap_mode="r"))
    except (OSError, ValueError, EOFError) as error:
        raise BadInput(f"{file} is missing or truncated ({error_summary(error)}): {fix}") from None
    if array.shape != shape:
        raise BadInput(f"{file} is shaped {array.shape}, not {shape}: {fix}")
    return array
