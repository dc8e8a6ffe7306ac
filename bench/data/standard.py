"""The data sets that come through torchvision and scikit-learn."""

import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

import numpy as np

from bench.common.errors import BadInput, summary
from bench.data.catalog import CATALOG
from bench.data.dataset import Dataset, Images

TORCHVISION_NAMES = {"mnist": "MNIST", "cifar10": "CIFAR10", "cifar100": "CIFAR100"}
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
        folder = root / CATALOG[name].folder
        cause = _damaged_file(name, folder) or f"{folder} cannot be read ({summary(error)})"
        raise BadInput(f"{cause}. Delete {folder}, and it is unpacked or downloaded again.") from None
    channels, height, width = CATALOG[name].shape
    train, test = (
        Images.from_arrays(np.asarray(part.data).reshape(-1, height, width, channels), np.asarray(part.targets))
        for part in parts
    )
    return Dataset(train, test, CATALOG[name].classes)


def is_present(name: str, root: Path) -> bool:
    """Return whether the data set is unpacked under `root`. The digits always are there, in scikit-learn."""
    folder = root / CATALOG[name].folder
    if name == "mnist":
        return len(list(folder.glob("raw/*-ubyte"))) >= len(_archives(name, root))
    return name == "digits" or folder.is_dir()


def download(name: str, root: Path) -> None:
    """Download and unpack the data set under `root`. If that fails, the error says how to fetch it by hand."""
    from torchvision.datasets.utils import download_and_extract_archive

    try:
        with redirect_stdout(sys.stderr):
            if name == "tiny-imagenet":
                download_and_extract_archive(TINY_IMAGENET_URL, root, md5=TINY_IMAGENET_MD5)
            else:
                _reader(name)(root, download=True)
    except (OSError, RuntimeError, EOFError) as error:
        steps = "".join(f"\n  {url}\n    as {path.absolute()}" for url, path in _archives(name, root).items())
        raise BadInput(
            f"{name} is not in {root}, and could not be downloaded ({summary(error)}). "
            f"Point --data at a folder that has it, or fetch it elsewhere and save{steps}"
        ) from None


def _reader(name: str) -> Any:
    from torchvision import datasets

    return getattr(datasets, TORCHVISION_NAMES[name])


def _archives(name: str, root: Path) -> dict[str, Path]:
    if name == "tiny-imagenet":
        return {TINY_IMAGENET_URL: root / "tiny-imagenet-200.zip"}
    reader = _reader(name)
    if name == "mnist":
        return {reader.mirrors[0] + file: root / "MNIST" / "raw" / file for file, _ in reader.resources}
    return {reader.url: root / reader.filename}


def _damaged_file(name: str, folder: Path) -> str | None:
    """Return a sentence that names the bad file, if one is found. torchvision only says that some file is bad."""
    from torchvision.datasets import mnist, utils

    if name == "mnist":
        for file in sorted(folder.glob("raw/*-ubyte")):
            try:
                mnist.read_sn3_pascalvincent_tensor(str(file))
            except Exception:
                return f"{file} is truncated or damaged"
        return None
    reader = _reader(name)
    for file, md5 in [*reader.train_list, *reader.test_list, (reader.meta["filename"], reader.meta["md5"])]:
        if not utils.check_integrity(folder / file, md5):
            return f"{folder / file} is {'truncated or damaged' if (folder / file).exists() else 'missing'}"
    return None
