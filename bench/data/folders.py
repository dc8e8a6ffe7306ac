"""Image files in class folders: the user's own, and Tiny ImageNet in either of its layouts."""

import os
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from bench.core.cli import print_stderr
from bench.core.errors import BadInput
from bench.data.cache import Cache, Listing
from bench.data.dataset import Dataset

EXTENSIONS = {
    *(".avif", ".bmp", ".gif", ".jfif", ".jp2", ".jpe", ".jpeg", ".jpg", ".pbm"),
    *(".pgm", ".png", ".pnm", ".ppm", ".tga", ".tif", ".tiff", ".webp"),
}
NEVER_IMAGES = {".csv", ".db", ".ini", ".json", ".md", ".txt", ".xml", ".yaml", ".yml"}


def read_folders(root: Path, resize: int | None, *, cache: bool) -> Dataset:
    """Return the data set in the class folders under `root`. With `cache`, the decoded pixels are kept."""
    classes = [folder.name for folder in _class_folders(root / "train")]
    if len(classes) < 2:
        layout = "train/CLASS/ and test/CLASS/ folders of images, for two or more classes"
        raise BadInput(" ".join([f"{root} needs {layout}.", *_left_out(root, set())]))
    train = _by_folder(root / "train", classes)
    test = _test_listing(root, classes)
    notes = _left_out(root, {file for file, _ in train + test})
    for note in notes:
        print_stderr(f"warning: {note}")
    return replace(Cache(root, resize).decoded(train, test, keep=cache), notes=notes, class_names=tuple(classes))


def _left_out(root: Path, used: set[Path]) -> tuple[str, ...]:
    """Return a sentence for each reason why files that may be images are not among the `used`.

    If none is used, it is only about those that are of no known format.
    """
    is_tiny_imagenet = (root / "wnids.txt").exists()  # its test images have no labels
    counts: Counter[str] = Counter()
    examples: dict[str, Path] = {}
    read = {file.parts[len(root.parts)] for file in used}
    for split in ("train", "val") if is_tiny_imagenet else ("train", "test", "val"):
        is_read = not used or split in read
        for path in _candidates(root / split):
            if path not in used and (used or path.suffix.lower() not in EXTENSIONS):
                reason = _reason(path, root / split) if is_read else f"{split}/ is neither trained on nor scored"
                counts[reason] += 1
                examples.setdefault(reason, path.relative_to(root))
    return tuple(
        f"The data leaves out {examples[reason].as_posix()}{f' and {count - 1:,} more' if count > 1 else ''}: {reason}."
        for reason, count in counts.items()
    )


def _candidates(split: Path) -> Iterator[Path]:
    """Yield all under a split that may be or hold images: files, and links to folders below the classes."""
    for top in sorted(split.glob("*")):
        if top.is_file() and _may_be_image(top.name):
            yield top
        for parent, folders, files in os.walk(top) if top.name != "__MACOSX" else ():
            folders[:] = sorted(name for name in folders if name != "__MACOSX")
            yield from (Path(parent, name) for name in folders if Path(parent, name).is_symlink())
            yield from (Path(parent, name) for name in sorted(files) if _may_be_image(name))


def _may_be_image(name: str) -> bool:
    suffix = Path(name).suffix.lower()
    if name.startswith("."):
        return suffix in EXTENSIONS and not name.startswith("._")  # macOS keeps attributes in those
    return suffix not in NEVER_IMAGES


def _reason(path: Path, split: Path) -> str:
    if not all(map(_is_visible, path.relative_to(split).parts)):
        return "hidden files and folders are not read"
    if path.is_dir():
        return "links to folders within a class are not followed"
    if path.suffix.lower() not in EXTENSIONS:
        return f"files with {f'the extension {path.suffix.lower()}' if path.suffix else 'no extension'} are not read"
    return "an image outside a class's folder has no label"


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
    problem = f"{root} has no labelled test images: put them in test/CLASS/ or val/CLASS/."
    raise BadInput(" ".join([problem, *_left_out(root, set())]))


def _by_annotation(annotations: Path, classes: list[str]) -> Listing:
    lines = [line.split() for line in annotations.read_text(encoding="utf-8-sig").splitlines()]
    names = {Path(fields[0]).stem: fields[1] for fields in lines if len(fields) > 1}
    files = _image_files(annotations.parent / "images")
    if unmatched := names.keys() ^ {file.stem for file in files}:
        raise BadInput(f"{annotations} and the images beside it disagree about {min(unmatched)}: unpack them again")
    listing = [(file, _label(names[file.stem], classes, annotations)) for file in files]
    # In the order that class folders give, so that both layouts are the same data.
    return sorted(listing, key=lambda item: item[1])
