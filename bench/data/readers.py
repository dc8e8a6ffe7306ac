"""Readers of the data sets in the catalogue: one class for each layout on disk."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from importlib.metadata import distribution
from pathlib import Path
from typing import Any

import numpy as np

from bench.core.errors import BadInput, error_summary
from bench.core.failures import raise_if_device_failure
from bench.data.catalog import CATALOG, DatasetEntry
from bench.data.dataset import Dataset, Images
from bench.data.folders import read_folders

SPLITS = ("train", "test")
DIGITS_FILE = "sklearn/datasets/data/digits.csv.gz"


@dataclass(frozen=True)
class Reader(ABC):
    """By default, a data set is one archive at the entry's URL, which unpacks to its folder."""

    entry: DatasetEntry
    folder: Path  # the data set's own
    resize: int | None = None
    cache: bool = True  # whether decoded image files may be kept
    classes: tuple[str, ...] | None = None  # the only class folders to read

    @abstractmethod
    def read(self) -> Dataset:
        """Return the data. Nothing is downloaded."""

    def is_present(self) -> bool:
        return self.folder.is_dir()

    def archives(self) -> dict[str, Path]:
        """Return where each URL is saved."""
        return {self.entry.url: self.folder.parent / Path(self.entry.url).name}

    def download(self) -> None:
        from torchvision.datasets.utils import download_and_extract_archive

        download_and_extract_archive(self.entry.url, self.folder.parent, md5=self.entry.md5)


class ImageFolders(Reader):
    def read(self) -> Dataset:
        return read_folders(self.folder, self.resize, cache=self.cache, classes=self.classes)


class Digits(Reader):
    def read(self) -> Dataset:
        return read_digits()

    def is_present(self) -> bool:
        return True


class _Torchvision(Reader):
    """A torchvision class that takes `root` and `train`, and has `data` and `targets`."""

    def read(self) -> Dataset:
        dataset_class = _torchvision(self.entry)
        try:
            parts = [dataset_class(self.folder.parent, train=train) for train in (True, False)]
        except Exception as error:
            raise_if_device_failure(error)
            cause = self.damage() or f"{self.folder} cannot be read ({error_summary(error)})"
            raise BadInput(f"{cause}. Delete {self.folder}, and it is unpacked or downloaded again.") from None
        channels, height, width = self.entry.shape
        train, test = (
            Images.from_arrays(np.asarray(part.data).reshape(-1, height, width, channels), np.asarray(part.targets))
            for part in parts
        )
        return Dataset(train, test, self.entry.classes)

    def download(self) -> None:
        _torchvision(self.entry)(self.folder.parent, download=True)

    @abstractmethod
    def damage(self) -> str | None:
        """Return a message that names a bad file, if one is found. torchvision only says that some file is bad."""


class Cifar(_Torchvision):
    def archives(self) -> dict[str, Path]:
        cifar = _torchvision(self.entry)
        return {cifar.url: self.folder.parent / cifar.filename}

    def damage(self) -> str | None:
        from torchvision.datasets.utils import check_integrity

        cifar = _torchvision(self.entry)
        for name, md5 in [*cifar.train_list, *cifar.test_list, (cifar.meta["filename"], cifar.meta["md5"])]:
            file = self.folder / name
            if not check_integrity(file, md5):
                return f"{file} is {'truncated or damaged' if file.exists() else 'missing'}"
        return None


class Mnist(_Torchvision):
    def is_present(self) -> bool:
        return len(list(self.folder.glob("raw/*-ubyte"))) >= len(self.archives())

    def archives(self) -> dict[str, Path]:
        mnist = _torchvision(self.entry)
        return {mnist.mirrors[0] + name: self.folder / "raw" / name for name, _ in mnist.resources}

    def damage(self) -> str | None:
        from torchvision.datasets.mnist import read_sn3_pascalvincent_tensor

        for file in sorted(self.folder.glob("raw/*-ubyte")):
            try:
                read_sn3_pascalvincent_tensor(str(file))
            except Exception as error:
                raise_if_device_failure(error)
                return f"{file} is truncated or damaged"
        return None


class Svhn(Reader):
    """The cropped digits, without the extra split."""

    def read(self) -> Dataset:
        train, test = map(self._read_split, SPLITS)
        return Dataset(train, test, self.entry.classes)

    def is_present(self) -> bool:
        return all(file.exists() for file in self.archives().values())

    def archives(self) -> dict[str, Path]:
        return {url: self.folder / name for url, name, _ in map(_torchvision(self.entry).split_list.get, SPLITS)}

    def download(self) -> None:
        for split in SPLITS:
            _torchvision(self.entry)(self.folder, split, download=True)

    def _read_split(self, split: str) -> Images:
        svhn = _torchvision(self.entry)
        try:
            part = svhn(self.folder, split)
        except RuntimeError as error:
            raise_if_device_failure(error)
            file = self.folder / svhn.split_list[split][1]
            raise BadInput(f"{file} is truncated or damaged. Delete it, and it is downloaded again.") from None
        return Images.from_arrays(part.data.transpose(0, 2, 3, 1), part.labels)


def read_digits() -> Dataset:
    """Return scikit-learn's 8x8 digits, scaled to bytes and split after one fixed shuffle."""
    # The file that its `load_digits` reads. Importing scikit-learn would take as long as importing torch.
    table = np.loadtxt(str(distribution("scikit-learn").locate_file(DIGITS_FILE)), delimiter=",")
    pixels = np.rint(table[:, :-1] * 255 / 16).astype(np.uint8).reshape(-1, 8, 8, 1)
    images = Images.from_arrays(pixels, table[:, -1]).shuffled()
    known = CATALOG["digits"]
    return Dataset(images[: known.train_images], images[known.train_images :], known.classes, "seeded")


def _torchvision(entry: DatasetEntry) -> Any:
    from torchvision import datasets

    return getattr(datasets, str(entry.torchvision))
