"""Image files, labelled by class folders or by a CSV file: the user's own, and Tiny ImageNet in either layout."""

import os
import re
from collections import Counter
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from bench.core.cli import print_stderr
from bench.core.errors import BadInput
from bench.core.preparation import Preparation
from bench.data import label_files
from bench.data.cache import FOLDER, Cache, Listing
from bench.data.catalog import CLASS_LISTS
from bench.data.dataset import Dataset
from bench.data.label_files import UNNAMED, Labelled, NoFileNames, read_label_file
from bench.data.layouts import LAYOUTS, SPLITS, TEST_SPLITS, container_kind

EXTENSIONS = {
    *(".avif", ".bmp", ".gif", ".jfif", ".jp2", ".jpe", ".jpeg", ".jpg", ".pbm"),
    *(".pgm", ".png", ".pnm", ".ppm", ".tga", ".tif", ".tiff", ".webp"),
}
NEVER_IMAGES = {".csv", ".db", ".ini", ".json", ".md", ".tsv", ".txt", ".xml", ".yaml", ".yml"}


def read_folders(
    source: Path,
    resize: int | None,
    *,
    cache: bool,
    classes: tuple[str, ...] | None = None,
    preparation: Preparation | None = None,
) -> Dataset:
    """Return the images under a folder, or those that a CSV file lists.

    With `cache`, the decoded pixels are kept. With `classes`, all others are left out. A model's `preparation` is
    only for scoring it, so then no training image is decoded.
    """
    root = source.parent if source.is_file() else source
    chosen = {name for item in classes or () for name in CLASS_LISTS.get(item, [item])}
    splits = _as_test(_from_table(source)) if source.is_file() else _find_splits(root, chosen)
    train = splits.get("train", [])
    test = next((splits[name] for name in TEST_SPLITS if splits.get(name)), [])
    listed = {file for file, _ in train + test}
    if chosen:
        _refuse_missing_classes(source, chosen, [part for part in (train, test) if part])
        train, test = ([item for item in part if item[1] in chosen] for part in (train, test))
    names = sorted({name for _, name in train or test})
    if len(names) < 2 or not test:
        problem = "has no labelled test images" if train and not test else "needs images of two or more classes"
        raise BadInput(" ".join([f"{source} {problem}.", *_left_out(root, set(), chosen), *_containers(root), LAYOUTS]))
    is_in_class_folders = all(name in file.parent.parts for file, name in train or test)
    if all(map(str.isdecimal, names)) and not is_in_class_folders:
        names.sort(key=int)  # a table's numbers; folders sort as text, as in torchvision
    listings = _numbered([] if preparation else train, names), _numbered(test, names)
    dataset = Cache(source, resize, classes, preparation).decoded(*listings, names, keep=cache)
    notes = _left_out(root, listed, chosen) + dataset.notes
    for note in notes:
        print_stderr(f"warning: {note}")
    return replace(dataset, notes=notes)


def _find_splits(root: Path, chosen: Collection[str]) -> dict[str, Labelled]:
    """Return the labelled images under `root`, by split. Only the `chosen` class folders are listed, if any are."""
    splits = {}
    for name in SPLITS:
        if listing := _in_split_folder(root / name, chosen):
            splits[name] = listing
            if name != "train":
                break
    has_test = bool(splits.keys() - {"train"})
    if has_test and "train" in splits:
        return splits
    files = [file for folder in (root, *(root / name for name in SPLITS)) for file in sorted(folder.glob("*"))]
    tables = [file for file in filter(is_label_file, files) if _split_named_by(file) not in splits]
    if has_test:  # so a table of predictions is never taken for their labels
        tables = [table for table in tables if _split_named_by(table) == "train"]
    listed = _from_tables(tables, has_train="train" in splits)
    if splits or not _has_only_classes(root):
        return listed | splits
    if any(file.relative_to(root).parts[0] != name for part in listed.values() for file, name in part):
        raise BadInput(
            f"the folders and the CSV file in {root} give the images different classes: name that file in place of "
            "the folder, or move it away"
        )
    return listed or {"test": _in_class_folders(root, chosen)}


def _from_tables(tables: list[Path], *, has_train: bool) -> dict[str, Labelled]:
    """Return the images that the tables label, by split. A table that names no image is about something else."""
    splits = {}
    listed_in: dict[str, Path] = {}
    for table in tables:
        with suppress(NoFileNames):
            for name, listing in _from_table(table).items():
                if listed_in.setdefault(name, table) != table:
                    raise BadInput(f"{listed_in[name]} and {table} both label images: name one in place of the folder")
                splits[name] = listing
    if UNNAMED in splits and (has_train or "train" in splits) and not splits.keys() & TEST_SPLITS:
        # Beside a competition's training images, it is most often a sample submission.
        raise BadInput(f"{listed_in[UNNAMED]} names no split: if it has the test images' true labels, call it test.csv")
    return _as_test(splits)


def _as_test(splits: dict[str, Labelled]) -> dict[str, Labelled]:
    """Return the splits with the images that name none as the test images, unless there are others."""
    unnamed = splits.pop(UNNAMED, None)
    return {"test": unnamed} if unnamed and not splits else splits


def is_label_file(path: Path) -> bool:
    return path.suffix.lower() in label_files.EXTENSIONS and _is_visible(path.name) and path.is_file()


def _from_table(table: Path) -> dict[str, Labelled]:
    return read_label_file(table, _image_files(table.parent), _split_named_by(table) or UNNAMED)


def _split_named_by(table: Path) -> str | None:
    """Return the split in a name such as train_labels.csv or val/metadata.csv."""
    words = [*re.split("[^a-z]+", table.stem.lower()), table.parent.name]
    return next((word for word in words if word in SPLITS), None)


def _has_only_classes(root: Path) -> bool:
    """Return whether the folders in `root` are classes, rather than splits under other names."""
    folders = _class_folders(root)
    has_test_split = any(folder.name.lower() in (*TEST_SPLITS, "testing") for folder in folders)
    return len(folders) > 1 and not has_test_split and all(len(_class_folders(folder)) < 2 for folder in folders)


def _refuse_missing_classes(source: Path, chosen: set[str], parts: list[Labelled]) -> None:
    for part in parts:
        if missing := sorted(chosen - {name for _, name in part}):
            raise BadInput(
                f"{source} lacks {len(missing)} of the {len(chosen)} classes of data.classes in a split, such "
                f"as {missing[0]}: add their images, or set data.classes=none to take the classes that it has"
            )


def _numbered(labelled: Labelled, names: list[str]) -> Listing:
    """Return the files with their labels, in one order whatever the layout, so that all layouts are the same data."""
    labels = {name: label for label, name in enumerate(names)}
    for file, name in labelled:
        if name not in labels:
            raise BadInput(f"{file} has the class {name!r}, which no training image has: use the same names in both")
    return sorted(((file, labels[name]) for file, name in labelled), key=lambda item: (item[1], _file_order(item[0])))


def _containers(root: Path) -> list[str]:
    """Return a sentence on the first file in `root` that holds data in a form which is not read."""
    return [f"{file.name} is {kind}." for file in sorted(root.glob("*")) if (kind := container_kind(file))][:1]


def _left_out(root: Path, used: set[Path], chosen: Collection[str]) -> tuple[str, ...]:
    """Return a sentence for each reason why files that may be images are not among the `used`.

    If none is used, it is only about those that are of no known format.
    """
    is_tiny_imagenet = (root / "wnids.txt").exists()  # its test images have no labels
    counts: Counter[str] = Counter()
    examples: dict[str, Path] = {}
    read = {file.parts[len(root.parts)] for file in used}
    splits = [root / name for name in (("train", "val") if is_tiny_imagenet else SPLITS)]
    for split in [root] if read - set(SPLITS) else splits:
        is_read = not used or split == root or split.name in read
        for path in _candidates(split, chosen):
            if path not in used and (used or path.suffix.lower() not in EXTENSIONS):
                reason = _reason(path, split) if is_read else f"{split.name}/ is neither trained on nor scored"
                counts[reason] += 1
                examples.setdefault(reason, path.relative_to(root))
    return tuple(
        f"The data leaves out {examples[reason].as_posix()}{f' and {count - 1:,} more' if count > 1 else ''}: {reason}."
        for reason, count in counts.items()
    )


def _candidates(split: Path, chosen: Collection[str]) -> Iterator[Path]:
    """Yield all under a split that may be or hold images: files, and links to folders below the classes."""
    for top in sorted(split.glob("*")):
        if top.is_file() and _may_be_image(top.name):
            yield top
        if top.name in ("__MACOSX", FOLDER) or (chosen and top.name not in chosen):
            continue
        for parent, folders, files in os.walk(top):
            folders[:] = sorted(name for name in folders if name not in ("__MACOSX", FOLDER))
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
    return "an image that is in no class's folder and in no CSV file has no label"


def _is_visible(name: str) -> bool:
    return not name.startswith(".") and name != "__MACOSX"


def _walk_images(folder: Path) -> Iterator[Path]:
    for parent, folders, files in os.walk(folder):
        folders[:] = filter(_is_visible, folders)
        yield from (
            Path(parent, name) for name in files if _is_visible(name) and Path(name).suffix.lower() in EXTENSIONS
        )


def _image_files(folder: Path) -> list[Path]:
    return list(_walk_images(folder))


def _file_order(file: Path) -> tuple[str, str]:
    return file.stem, file.as_posix()


def _class_folders(split: Path) -> list[Path]:
    return [path for path in split.glob("*") if _is_visible(path.name) and any(_walk_images(path))]


def _in_class_folders(split: Path, chosen: Collection[str]) -> Labelled:
    folders = _class_folders(split)
    # With none of the chosen classes, all are listed, so that the split is not taken for an empty one.
    folders = [folder for folder in folders if folder.name in chosen] or folders
    return [(file, folder.name) for folder in folders for file in _walk_images(folder)]


def _in_split_folder(split: Path, chosen: Collection[str]) -> Labelled:
    """Return a split's labelled images. Tiny ImageNet's are in images/, with labels in val/ and none in test/."""
    annotations = split / "val_annotations.txt"
    if annotations.is_file() and _image_files(split / "images"):
        return _by_annotation(annotations)
    return _in_class_folders(split, chosen) if any(folder.name != "images" for folder in _class_folders(split)) else []


def _by_annotation(annotations: Path) -> Labelled:
    lines = [line.split() for line in annotations.read_text(encoding="utf-8-sig").splitlines()]
    names = {Path(fields[0]).stem: fields[1] for fields in lines if len(fields) > 1}
    files = _image_files(annotations.parent / "images")
    if unmatched := names.keys() ^ {file.stem for file in files}:
        raise BadInput(f"{annotations} and the images beside it disagree about {min(unmatched)}: unpack them again")
    return [(file, names[file.stem]) for file in files]
