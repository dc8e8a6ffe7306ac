"""Decoding a folder's images, and caching them in one file that is mapped into memory.

The file has the pixels of every image, and then an .npz archive that says what they are.
"""

import os
import shutil
import tempfile
import time
import zipfile
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import IO, Any

import numpy as np
import torch
from PIL import Image, ImageMode, ImageOps
from rich.console import Console
from rich.filesize import decimal
from rich.progress import track

from bench.core.cli import print_stderr
from bench.core.errors import BadInput, error_summary
from bench.core.files import atomic_write, remove_leftovers
from bench.core.formatting import pluralize
from bench.core.hashing import short_hash
from bench.core.preparation import Preparation
from bench.data import dataset
from bench.data.dataset import Dataset, fingerprint_of
from bench.data.mapped import MappedImages, Packed
from bench.records.locks import Lock

# The usual ImageNet recipe scores the central 224 pixels of an image whose shorter side has 256.
SCORED_SHARE = 224 / 256
FILES_AT_ONCE = 256
FOLDER = ".fatbench-cache"
MANY_FILES = 5000  # decoding fewer is not worth a message
# A larger cache is compared with its fingerprint only if it has been touched since it was written.
ALWAYS_CHECKED_BYTES = 2**28

Listing = list[tuple[Path, int]]  # files with their labels


def stored_side(resize: int) -> int:
    """Return the shorter side at which images are kept under `data.resize`."""
    return round(resize / SCORED_SHARE)


def decode(
    files: Sequence[Path], resize: int | None, preparation: Preparation | None
) -> Iterator[tuple[np.ndarray, bool]]:
    """Yield what `read_image` returns for each file."""
    console = Console(stderr=True)
    parts = [files[start : start + FILES_AT_ONCE] for start in range(0, len(files), FILES_AT_ONCE)]
    with ThreadPoolExecutor(torch.get_num_threads()) as pool:
        for part in track(parts, "Decoding", console=console, transient=True, disable=not console.is_terminal):
            yield from pool.map(partial(read_image, resize=resize, preparation=preparation), part)


def read_image(file: Path, resize: int | None, preparation: Preparation | None) -> tuple[np.ndarray, bool]:
    """Return a file's image upright and in colour, shaped (height, width, 3), and whether it was laid on black.

    That is done if it has transparent pixels. With `resize`, it is scaled as by torchvision's `Resize`.
    """
    try:
        with Image.open(file) as image:
            if np.dtype(ImageMode.getmode(image.mode).typestr).itemsize > 1:
                raise BadInput(
                    f"{file} has more than 8 bits a channel: rescale it to 8, or give floats in an .npz file"
                )
            ImageOps.exif_transpose(image, in_place=True)
            layer = image.convert("RGBA") if image.has_transparency_data else None
            is_transparent = layer is not None and np.asarray(layer.getchannel("A")).min() < 255
            colour = _on_black(layer, file) if layer and is_transparent else image.convert("RGB")
    except (OSError, SyntaxError, Image.DecompressionBombError) as error:
        raise BadInput(f"{file} is truncated or not an image ({error_summary(error)}): replace or remove it") from None
    if resize:
        width, height = (stored_side(resize) * side // min(colour.size) for side in colour.size)
        colour = colour.resize((width, height), Image.Resampling.BILINEAR)
    if preparation:
        colour = preparation.apply(colour)
    return np.asarray(colour), bool(is_transparent)


def _on_black(layer: Image.Image, file: Path) -> Image.Image:
    colour = Image.alpha_composite(Image.new("RGBA", layer.size, "black"), layer).convert("RGB")
    if layer.getbbox() and not colour.getbbox():
        raise BadInput(f"{file} is black on a transparent ground, so it would be blank: give it a background")
    return colour


@dataclass(frozen=True)
class Cache:
    source: Path  # the folder of the images, or their CSV file
    resize: int | None
    classes: tuple[str, ...] | None = None  # if only some are read
    preparation: Preparation | None = None

    def stored(self, key: str | None = None) -> Iterator[Dataset]:
        """Yield the data in each sound cache, without looking at the image files. A `key` names the files' state."""
        for path in self._files():
            # The cache only saves time: one that is missing or damaged is no error.
            with suppress(OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile), path.open("rb") as file:
                index = dict(np.lib.npyio.NpzFile(file))
                if key not in (None, index["key"]):
                    continue
                found = self._mapped(file, index)
                stat = os.fstat(file.fileno())
                is_trusted = stat.st_size > ALWAYS_CHECKED_BYTES and stat.st_mtime == index["written"]
                if is_trusted or fingerprint_of([found.train, found.test]) == found.fingerprint:
                    yield found

    def decoded(self, train: Listing, test: Listing, names: Sequence[str], *, keep: bool) -> Dataset:
        """Return the listed images, decoded now unless they are cached. Without `keep`, no file is left behind."""
        key = self._key(train, test, names)
        if found := next(self.stored(key), None):
            return found
        first, _ = read_image((train or test)[0][0], self.resize, self.preparation)
        size = (len(train) + len(test)) * (3 * stored_side(self.resize) ** 2 if self.resize else first.nbytes)
        if not keep and size > dataset.MAX_BYTES:
            raise BadInput(f"{self.source} is too large to decode for a dry run: launch once with --fetch instead")
        path = next(filter(_can_write, self._files()), None) if keep else None
        if path is None:
            with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:  # a map outlives its file
                return self._write(Path(folder, "pixels"), train, test, names, key)
        with Lock.wait_for(path.parent / "claims", path.stem):
            if found := next(self.stored(key), None):  # another process wrote it meanwhile
                return found
            remove_leftovers(path)
            if size > (free := shutil.disk_usage(path.parent).free):
                raise BadInput(
                    f"the decoded images need at least {decimal(size)} in {path.parent}, which has "
                    f"{decimal(free)} free: make room, or make that folder a link to another disk"
                )
            if len(train) + len(test) > MANY_FILES:
                print_stderr(f"Decoding {len(train) + len(test):,} images once, into {path}")
            return self._write(path, train, test, names, key)

    def _files(self) -> Iterator[Path]:
        """Yield where the cache may be: beside the images, or under ~/.cache if their folder is read-only."""
        is_table = self.source.is_file()
        choice = (
            f"-{short_hash([self.source.name if is_table else None, self.classes])}" if is_table or self.classes else ""
        )
        size = short_hash(self.preparation.settings) if self.preparation else self.resize or "own-size"
        name = f"{size}{choice}.pixels"
        yield (self.source.parent if is_table else self.source) / FOLDER / name
        user_cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
        yield user_cache / "fatbench" / f"images-{short_hash(str(self.source))}" / name

    def _key(self, train: Listing, test: Listing, names: Sequence[str]) -> str:
        """Return a hash that changes whenever a file is added, edited, replaced or moved to another class or split."""
        stats = ((file.name, label, file.stat()) for file, label in train + test)
        # Archives and `cp -p` set the time of modification, but nothing sets the inode or the time of change.
        files = [
            (name, label, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns, stat.st_ino) for name, label, stat in stats
        ]
        return short_hash([len(train), names, files], 16)

    def _write(self, path: Path, train: Listing, test: Listing, names: Sequence[str], key: str) -> Dataset:
        labels = np.array([label for _, label in train + test], np.int64)
        written = int(time.time()) - 1  # in the past, so that even a coarse clock shows a later write
        with atomic_write(path) as file:
            index = self._write_pixels(file, [image for image, _ in train + test])
            index |= {"labels": labels, "names": np.array(names), "train": len(train), "key": key, "written": written}
            with Path(file.name).open("rb") as pixels:
                index["hashes"] = self._images(pixels, index).hashes()
                index["fingerprint"] = self._mapped(pixels, index).info.fingerprint
            np.savez(file, **index)
        os.utime(path, (written, written))
        with path.open("rb") as pixels:
            return self._mapped(pixels, index)

    def _write_pixels(self, file: IO[bytes], files: list[Path]) -> dict[str, Any]:
        """Write each file's image, and return what is needed to read them again."""
        sizes = np.empty((len(files), 2), np.int32)
        all_grey = True
        transparent = 0
        for number, (image, is_transparent) in enumerate(decode(files, self.resize, self.preparation)):
            transparent += is_transparent
            sizes[number] = image.shape[:2]
            if not self.resize and (sizes[number] != sizes[0]).any():
                its, first = (f"{width}x{height}" for height, width in sizes[[number, 0]])
                raise BadInput(
                    f"{files[number]} is {its}, but {files[0]} is {first}: set data.resize, or give all images one size"
                )
            all_grey = all_grey and bool((image == image[..., :1]).all())
            file.write(image.data)
        file.flush()
        return {"sizes": sizes, "grey": all_grey, "transparent": transparent}

    def _images(self, file: IO[bytes], index: dict[str, Any]) -> MappedImages:
        sizes = index["sizes"]
        channels = 1 if index["grey"] else 3
        height, width = (self.resize, self.resize) if self.resize else sizes[0].tolist()
        pixels = np.memmap(file, np.uint8, "r", shape=3 * int(sizes.prod(1, dtype=np.int64).sum()))
        labels = torch.from_numpy(index["labels"])
        rows = torch.arange(len(labels))
        return MappedImages(
            Packed(pixels, sizes, channels), rows, labels, (channels, height, width), index.get("hashes")
        )

    def _mapped(self, file: IO[bytes], index: dict[str, Any]) -> Dataset:
        images = self._images(file, index)
        train = int(index["train"])
        fingerprint = str(index.get("fingerprint", ""))
        names = tuple(index["names"].tolist())
        count = int(index["transparent"])
        notes = (f"The transparent parts of {pluralize(count, 'image')} are taken to be black.",) if count else ()
        return Dataset(
            images[:train], images[train:], len(names), notes=notes, fingerprint=fingerprint, class_names=names
        ).shuffled()


def _can_write(path: Path) -> bool:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=path.parent).close()
    except OSError:
        return False
    return True
