"""The catalogue of data sets that are known by name. It lets a launch be planned before they are downloaded.

To add one, give it an entry here. If no class in readers.py reads its layout, add one there.
"""

from dataclasses import dataclass
from pathlib import Path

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

# The WordNet IDs in "ImageNet -100/ImageNet100_classes.txt" of github.com/val-iisc/GAMA-GAT at ea55944, sorted.
IMAGENET100 = (
    "n01484850", "n01514668", "n01518878", "n01532829", "n01592084", "n01693334", "n01749939", "n01751748",
    "n01770393", "n01784675", "n01797886", "n01824575", "n01843065", "n01855032", "n01978287", "n01981276",
    "n01985128", "n02002556", "n02009229", "n02018207", "n02085620", "n02085782", "n02092002", "n02093428",
    "n02096585", "n02097474", "n02099429", "n02099849", "n02100735", "n02107142", "n02108000", "n02109047",
    "n02111129", "n02128925", "n02190166", "n02236044", "n02256656", "n02277742", "n02396427", "n02443484",
    "n02690373", "n02749479", "n02777292", "n02783161", "n02814860", "n02825657", "n02834397", "n02837789",
    "n02930766", "n03028079", "n03047690", "n03180011", "n03188531", "n03208938", "n03218198", "n03272010",
    "n03325584", "n03344393", "n03393912", "n03417042", "n03447447", "n03530642", "n03590841", "n03598930",
    "n03720891", "n03763968", "n03775546", "n03776460", "n03837869", "n03871628", "n03877845", "n03888257",
    "n03891332", "n03937543", "n04033901", "n04069434", "n04118538", "n04133789", "n04192698", "n04209239",
    "n04259630", "n04266014", "n04317175", "n04350905", "n04367480", "n04380533", "n04392985", "n04476259",
    "n04482393", "n04560804", "n04596742", "n04613696", "n07716358", "n07753592", "n09399592", "n10565667",
    "n11939491", "n12768682", "n12985857", "n13052670",
)  # fmt: skip
# Published choices of classes, by the name that stands for them in `data.classes`.
CLASS_LISTS: dict[str, tuple[str, ...]] = {"imagenet100": IMAGENET100}


def short_name(name: str) -> str:
    """Return the last part of a path to data, or the catalogue's name if that is the usual folder of a data set."""
    last = Path(name).name
    return next((known for known, entry in CATALOG.items() if last and entry.folder == last), last)


def published_list(classes: tuple[str, ...] | None) -> str | None:
    """Return the name of the published list that `data.classes` gives, if it gives one."""
    return classes[0] if classes and len(classes) == 1 and classes[0] in CLASS_LISTS else None
