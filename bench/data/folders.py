"""Image files in class folders: the user's own, and Tiny ImageNet in either of its layouts."""

import os
import zipfile
from contextlib import suppress
from pathlib import Path

import numpy as np
from PIL import Image, ImageMode

from bench.common.errors import BadInput, summary
from bench.common.files import replacing
from bench.common.hashing import digest
from bench.data.dataset import Dataset, Images, check_size

EXTENSIONS = {".bmp", ".jpeg", ".jpg", ".pgm", ".png", ".ppm", ".tif", ".tiff", ".webp"}
CACHE_NAME = ".fatbench-cache.npz"

Listing = list[tuple[Path, int]]


def read_folders(root: Path, *, cache: bool) -> Dataset:
    """Return the data set in the class folders under `root`. With `cache`, the decoded pixels are saved there."""
    classes = [folder.name for folder in _class_folders(root / "train")]
    if len(classes) < 2:
        raise BadInput(f"{root} needs train/CLASS/ and test/CLASS/ folders of images, for two or more classes")
    train = _by_folder(root / "train", classes)
    test = _test_listing(root, classes)
    pixels = _decoded([file for file, _ in train + test], root, cache)
    images = Images.from_arrays(pixels, np.array([label for _, label in train + test]))
    return Dataset(images[: len(train)], images[len(train) :], len(classes)).shuffled()


def _is_visible(name: str) -> bool:
    return not name.startswith(".") and name != "__MACOSX"


def _image_files(folder: Path) -> list[Path]:
    found = []
    for parent, folders, files in os.walk(folder):
        folders[:] = filter(_is_visible, folders)
        found += [Path(parent, name) for name in files if _is_visible(name)]
    return sorted((file for file in found if file.suffix.lower() in EXTENSIONS), key=_file_order)


def _file_order(file: Path) -> tuple[str, str]:
    return file.stem, file.as_posix()


def _class_folders(split: Path) -> list[Path]:
    folders = [path for path in split.glob("*") if path.is_dir() and _is_visible(path.name) and _image_files(path)]
    return sorted(folders, key=lambda folder: folder.name)


def _by_folder(split: Path, classes: list[str]) -> Listing:
    return [
        (file, _label(folder.name, classes, folder))
        for folder in _class_folders(split)
        for file in _image_files(folder)
    ]


def _label(name: str, classes: list[str], source: Path) -> int:
    if name not in classes:
        raise BadInput(f"{source} has the class {name!r}, which train/ lacks: use the same class names in both")
    return classes.index(name)


def _test_listing(root: Path, classes: list[str]) -> Listing:
    """Return the test files and labels from test/, or from val/ where test/ has no labels, as in Tiny ImageNet."""
    for split in (root / "test", root / "val"):
        annotations = split / "val_annotations.txt"
        if annotations.is_file() and _image_files(split / "images"):
            return _by_annotation(annotations, classes)
        if any(folder.name != "images" for folder in _class_folders(split)):
            return _by_folder(split, classes)
    raise BadInput(f"{root} has no labelled test images: put them in test/CLASS/ or val/CLASS/")


def _by_annotation(annotations: Path, classes: list[str]) -> Listing:
    lines = [line.split() for line in annotations.read_text(encoding="utf-8-sig").splitlines()]
    names = {Path(fields[0]).stem: fields[1] for fields in lines if len(fields) > 1}
    files = _image_files(annotations.parent / "images")
    if unmatched := names.keys() ^ {file.stem for file in files}:
        raise BadInput(f"{annotations} and the images beside it disagree about {min(unmatched)}: unpack them again")
    listing = [(file, _label(names[file.stem], classes, annotations)) for file in files]
    # In the order that class folders give, so that both layouts are the same data.
    return sorted(listing, key=lambda item: item[1])


def _decoded(files: list[Path], root: Path, cache: bool) -> np.ndarray:
    stats = [file.stat() for file in files]
    key = digest([(file.name, stat.st_size, stat.st_mtime_ns) for file, stat in zip(files, stats, strict=True)])
    # The cache only saves time: one that is missing, damaged or not writable is no error.
    with suppress(OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile), np.load(root / CACHE_NAME) as cached:
        return cached[key]
    pixels = _decode(files, root)
    if cache:
        with suppress(OSError), replacing(root / CACHE_NAME) as file:
            np.savez(file, **{key: pixels})  # type: ignore[arg-type]
    return pixels


def _decode(files: list[Path], root: Path) -> np.ndarray:
    first = _read_image(files[0])
    check_size(len(files) * first.nbytes, root)
    pixels = np.empty((len(files), *first.shape), np.uint8)
    for index, file in enumerate(files):
        image = _read_image(file)
        if image.shape != first.shape:
            sizes = [f"{array.shape[1]}x{array.shape[0]}" for array in (image, first)]
            raise BadInput(f"{file} is {sizes[0]}, but {files[0]} is {sizes[1]}: give all images one size")
        pixels[index] = image
    all_grey = all((image == image[..., :1]).all() for image in pixels)
    return pixels[..., :1] if all_grey else pixels


def _read_image(file: Path) -> np.ndarray:
    try:
        with Image.open(file) as image:
            if np.dtype(ImageMode.getmode(image.mode).typestr).itemsize > 1:
                raise BadInput(f"{file} has more than 8 bits a channel: convert it, or give floats in an .npz file")
            return np.asarray(image.convert("RGB"))
    except (OSError, SyntaxError, Image.DecompressionBombError) as error:
        raise BadInput(f"{file} is truncated or not an image ({summary(error)}): replace or remove it") from None
