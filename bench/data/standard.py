"""The data sets that come through torchvision and scikit-learn."""

import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

import numpy as np

from bench.core.errors import BadInput, summary
from bench.core.failures import raise_if_device_failure
from bench.data.catalog import CATALOG
from bench.data.dataset import Dataset, Images

TORCHVISION_NAMES = {name: entry.torchvision for name, entry in CATALOG.items() if entry.torchvision}
SPLITS = ("train", "test")
TINY_IMAGENET_URL = "https://cs231n.stanford.edu/tiny-imagenet-200.zip"
TINY_IMAGENET_MD5 = "90528d7ca1a48142e341f4ef8d21d0de"


def read_digits() -> Dataset:
    """Return scikit-learn's 8x8 digits, scaled to bytes and split after one fixed shuffle."""
    from sklearn.datasets import load_digits

    digits = load_digits()
    pixels = np.rint(digits.images * 255 / 16).astype(np.uint8)[..., None]
    images = Images.from_arrays(pixels, digits.target).shuffled()
    known = CATALOG["digits"]
    return Dataset(images[: known.train_images], images[known.train_images :], known.classes, "seeded")


def read_torchvision(name: str, root: Path) -> Dataset:
    """Return MNIST or a CIFAR from a torchvision-style `root`. Nothing is downloaded."""
    reader = _reader(name)
    try:
        parts = [reader(root, train=train) for train in (True, False)]
    except Exception as error:
        raise_if_device_failure(error)
        folder = root / CATALOG[name].folder
        cause = _damaged_file(name, folder) or f"{folder} cannot be read ({summary(error)})"
        raise BadInput(f"{cause}. Delete {folder}, and it is unpacked or downloaded again.") from None
    channels, height, width = CATALOG[name].shape
    train, test = (
        Images.from_arrays(np.asarray(part.data).reshape(-1, height, width, channels), np.asarray(part.targets))
        for part in parts
    )
    return Dataset(train, test, CATALOG[name].classes)


def read_svhn(folder: Path) -> Dataset:
    """Return SVHN's cropped digits, without its extra split. Nothing is downloaded."""
    parts = []
    for split in SPLITS:
        try:
            part = _reader("svhn")(folder, split)
        except RuntimeError as error:
            raise_if_device_failure(error)
            file = folder / _reader("svhn").split_list[split][1]
            raise BadInput(f"{file} is truncated or damaged. Delete it, and it is downloaded again.") from None
        parts.append(Images.from_arrays(part.data.transpose(0, 2, 3, 1), part.labels))
    train, test = parts
    return Dataset(train, test, CATALOG["svhn"].classes)


def is_present(name: str, folder: Path) -> bool:
    """Return whether the data set is unpacked in its own `folder`. The digits always are there, in scikit-learn."""
    if name == "mnist":
        return len(list(folder.glob("raw/*-ubyte"))) >= len(_archives(name, folder))
    if name == "svhn":
        return all(file.exists() for file in _archives(name, folder).values())
    return name == "digits" or folder.is_dir()


def download(name: str, folder: Path) -> None:
    """Download and unpack the data set into its own `folder`. If that fails, the error says how to do it by hand."""
    from torchvision.datasets.utils import download_and_extract_archive

    root = folder.parent
    try:
        with redirect_stdout(sys.stderr):
            if name == "tiny-imagenet":
                download_and_extract_archive(TINY_IMAGENET_URL, root, md5=TINY_IMAGENET_MD5)
            elif name == "svhn":
                for split in SPLITS:
                    _reader(name)(folder, split, download=True)
            else:
                _reader(name)(root, download=True)
    except (OSError, RuntimeError, EOFError) as error:
        raise_if_device_failure(error)
        steps = "".join(f"\n  {url}\n    as {path.absolute()}" for url, path in _archives(name, folder).items())
        raise BadInput(
            f"{name} is not in {root}, and could not be downloaded ({summary(error)}). "
            f"Point --data at a folder that has it, or fetch it elsewhere and save{steps}"
        ) from None


def _reader(name: str) -> Any:
    from torchvision import datasets

    return getattr(datasets, TORCHVISION_NAMES[name])


def _archives(name: str, folder: Path) -> dict[str, Path]:
    root = folder.parent
    if name == "tiny-imagenet":
        return {TINY_IMAGENET_URL: root / "tiny-imagenet-200.zip"}
    reader = _reader(name)
    if name == "mnist":
        return {reader.mirrors[0] + file: root / "MNIST" / "raw" / file for file, _ in reader.resources}
    if name == "svhn":
        return {url: folder / file for url, file, _ in map(reader.split_list.get, SPLITS)}
    return {reader.url: root / reader.filename}


def _damaged_file(name: str, folder: Path) -> str | None:
    """Return a sentence that names the bad file, if one is found. torchvision only says that some file is bad."""
    from torchvision.datasets import mnist, utils

    if name == "mnist":
        for file in sorted(folder.glob("raw/*-ubyte")):
            try:
                mnist.read_sn3_pascalvincent_tensor(str(file))
            except Exception as error:
                raise_if_device_failure(error)
                return f"{file} is truncated or damaged"
        return None
    reader = _reader(name)
    for file, md5 in [*reader.train_list, *reader.test_list, (reader.meta["filename"], reader.meta["md5"])]:
        if not utils.check_integrity(folder / file, md5):
            return f"{folder / file} is {'truncated or damaged' if (folder / file).exists() else 'missing'}"
    return None
