"""The data sets that are known by name, so that a launch can be planned before they are downloaded."""

from dataclasses import dataclass


@dataclass(frozen=True)
class DatasetEntry:
    folder: str  # under a torchvision-style root
    shape: tuple[int, int, int]
    classes: int
    train_images: int
    test_images: int


CATALOG = {
    "digits": DatasetEntry("", (1, 8, 8), 10, 1437, 360),
    "mnist": DatasetEntry("MNIST", (1, 28, 28), 10, 60_000, 10_000),
    "cifar10": DatasetEntry("cifar-10-batches-py", (3, 32, 32), 10, 50_000, 10_000),
    "cifar100": DatasetEntry("cifar-100-python", (3, 32, 32), 100, 50_000, 10_000),
    "svhn": DatasetEntry("svhn", (3, 32, 32), 10, 73_257, 26_032),
    "tiny-imagenet": DatasetEntry("tiny-imagenet-200", (3, 64, 64), 200, 100_000, 10_000),
}
