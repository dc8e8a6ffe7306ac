"""The catalogue of data sets that are known by name. It lets a launch be planned before they are downloaded.

To add one, give it an entry here. If no class in readers.py reads its layout, add one there.
"""

from dataclasses import dataclass

from bench.core.config import Norm


@dataclass(frozen=True, kw_only=True)
class DatasetEntry:
    title: str
    reader: str  # a class in readers.py, by name, so that this module imports no torch
    folder: str  # under a torchvision-style root
    shape: tuple[int, int, int]  # channels, height, width
    classes: int
    train_images: int
    test_images: int
    eps: dict[Norm, float]  # the usual radius
    flip: bool = True  # whether a mirrored image keeps its class
    torchvision: str | None = None  # its class in torchvision.datasets
    marker: str | None = None  # a file that identifies its folder under any name
    url: str = ""  # of its archive, unless torchvision knows that
    md5: str = ""


CATALOG = {
    "digits": DatasetEntry(
        title="scikit-learn's digits",
        reader="Digits",
        folder="",
        shape=(1, 8, 8),
        classes=10,
        train_images=1437,
        test_images=360,
        eps={"linf": 0.2},
        flip=False,
    ),
    "mnist": DatasetEntry(
        title="MNIST",
        reader="Mnist",
        folder="MNIST",
        shape=(1, 28, 28),
        classes=10,
        train_images=60_000,
        test_images=10_000,
        eps={"linf": 0.3, "l2": 2.0},
        flip=False,
        torchvision="MNIST",
    ),
    "cifar10": DatasetEntry(
        title="CIFAR-10",
        reader="Cifar",
        folder="cifar-10-batches-py",
        shape=(3, 32, 32),
        classes=10,
        train_images=50_000,
        test_images=10_000,
        eps={"linf": 8 / 255, "l2": 0.5},
        torchvision="CIFAR10",
    ),
    "cifar100": DatasetEntry(
        title="CIFAR-100",
        reader="Cifar",
        folder="cifar-100-python",
        shape=(3, 32, 32),
        classes=100,
        train_images=50_000,
        test_images=10_000,
        eps={"linf": 8 / 255, "l2": 0.5},
        torchvision="CIFAR100",
    ),
    "svhn": DatasetEntry(
        title="SVHN",
        reader="Svhn",
        folder="svhn",
        shape=(3, 32, 32),
        classes=10,
        train_images=73_257,
        test_images=26_032,
        eps={"linf": 8 / 255},
        flip=False,
        torchvision="SVHN",
        marker="train_32x32.mat",
    ),
    "tiny-imagenet": DatasetEntry(
        title="Tiny ImageNet",
        reader="ImageFolders",
        folder="tiny-imagenet-200",
        shape=(3, 64, 64),
        classes=200,
        train_images=100_000,
        test_images=10_000,
        eps={"linf": 8 / 255},
        marker="wnids.txt",
        url="https://cs231n.stanford.edu/tiny-imagenet-200.zip",
        md5="90528d7ca1a48142e341f4ef8d21d0de",
    ),
}
