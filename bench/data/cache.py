"""Decoding a folder's images, and caching them in one file that is mapped into memory.

The file has the pixels of every image, and then an .npz archive that says what they are.
"""

import os
import shutil
import tempfile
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
from PIL import Image, ImageMode
from rich.console import Console
from rich.progress import track

from bench.core.cli import print_stderr
from bench.core.errors import BadInput, error_summary
from bench.core.files import atomic_write, remove_leftovers
from bench.core.hashing import short_hash
from bench.data import dataset
from bench.data.dataset import Dataset
from bench.data.mapped import MappedImages, Packed
from bench.records.locks import Lock

# The usual ImageNet recipe scores the central 224 pixels of an image whose shorter side has 256.
SCORED_SHARE = 224 / 256
FILES_AT_ONCE = 256
FOLDER = ".fatbench-cache"
MANY_FILES = 5000  # decoding fewer is not worth a message

Listing = list[tuple[Path, int]]  # files with their labels


def stored_side(resize: int) -> int:
    """Return the shorter side at which images are kept under `data.resize`."""
    return round(resize / SCORED_SHARE)


def decode(files: Sequence[Path], resize: int | None) -> Iterator[np.ndarray]:
    """Yield each file's image in colour, shaped (height, width, 3)."""
    console = Console(stderr=True)
    parts = [files[start : start + FILES_AT_ONCE] for start in range(0, len(files), FILES_AT_ONCE)]
    with ThreadPoolExecutor(torch.get_num_threads()) as pool:
        for part in track(parts, "Decoding", console=console, transient=True, disable=not console.is_terminal):
            yield from pool.map(partial(read_image, resize=resize), part)


def read_image(file: Path, resize: int | None) -> np.ndarray:
    """Return a file's image in colour. With `resize`, it is scaled as torchvision's `Resize` does, in proportion."""
    try:
        with Image.open(file) as image:
            if np.dtype(ImageMode.getmode(image.mode).typestr).itemsize > 1:
                raise BadInput(f"{file} has more than 8 bits a channel: convert it, or give floats in an .npz file")
            colour = image.convert("RGB")
    except (OSError, SyntaxError, Image.DecompressionBombError) as error:
        raise BadInput(f"{file} is truncated or not an image ({error_summary(error)}): replace or remove it") from None
    if resize:
        width, height = (stored_side(resize) * side // min(colour.size) for side in colour.size)
        colour = colour.resize((width, height), Image.Resampling.BILINEAR)
    return np.asarray(colour)


@dataclass(frozen=True)
class Cache:
    root: Path  # of the images
    resize: int | None

    def with_fingerprint(self, fingerprint: str) -> Dataset | None:
        """Return the cached data if it has this fingerprint, without looking at the image files."""
        return self._find("fingerprint", fingerprint)

    def decoded(self, train: Listing, test: Listing, *, keep: bool) -> Dataset:
        """Return the listed images, decoded now unless they are cached. Without `keep`, no file is left behind."""
        key = self._key(train, test)
        if found := self._find("key", key):
            return found
        first = read_image(train[0][0], self.resize)
        size = (len(train) + len(test)) * (3 * stored_side(self.resize) ** 2 if self.resize else first.nbytes)
        if not keep and size > dataset.MAX_BYTES:
            raise BadInput(f"{self.root} is too large to decode for a dry run: launch once with --fetch instead")
        path = next(filter(_can_write, self._files()), None) if keep else None
        if path is None:
            with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:  # a map outlives its file
                return self._write(Path(folder, "pixels"), train, test, key)
        with Lock.wait_for(path.parent / "claims", path.stem):
            if found := self._find("key", key):  # another process wrote it meanwhile
                return found
            remove_leftovers(path)
            if size > (free := shutil.disk_usage(path.parent).free):
                raise BadInput(
                    f"the decoded images need at least {size / 1e9:.1f} GB in {path.parent}, which has "
                    f"{free / 1e9:.1f} GB free: make room, or make that folder a link to another disk"
                )
            if len(train) > MANY_FILES:
                print_stderr(f"Decoding {len(train) + len(test):,} images once, into {path}")
            return self._write(path, train, test, key)

    def _files(self) -> Iterator[Path]:
        """Yield where the cache may be: beside the images, or under ~/.cache if their folder is read-only."""
        name = f"{self.resize or 'own-size'}.pixels"
        yield self.root / FOLDER / name
        user_cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
        yield user_cache / "fatbench" / f"images-{short_hash(str(self.root))}" / name

    def _key(self, train: Listing, test: Listing) -> str:
        """Return a hash that changes whenever a file is added, edited or moved to another class or split."""
        stats = ((file.name, label, file.stat()) for file, label in train + test)
        return short_hash(
            [len(train), [(name, label, stat.st_size, stat.st_mtime_ns) for name, label, stat in stats]], 16
        )

    def _find(self, field: str, value: str) -> Dataset | None:
        for path in self._files():
            # The cache only saves time: one that is missing or damaged is no error.
            with suppress(OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile), path.open("rb") as file:
                index = dict(np.lib.npyio.NpzFile(file))
                if index[field] == value:
                    return self._mapped(file, index)
        return None

    def _write(self, path: Path, train: Listing, test: Listing, key: str) -> Dataset:
        labels = np.array([label for _, label in train + test], np.int64)
        with atomic_write(path) as file:
            index = self._write_pixels(file, [image for image, _ in train + test])
            index |= {"labels": labels, "train": len(train), "key": key}
            with Path(file.name).open("rb") as pixels:
                index["fingerprint"] = self._mapped(pixels, index).info.fingerprint
            np.savez(file, **index)
        with path.open("rb") as pixels:
            return self._mapped(pixels, index)

    def _write_pixels(self, file: IO[bytes], files: list[Path]) -> dict[str, Any]:
        """Write each file's image, and return what is needed to read them again."""
        sizes = np.empty((len(files), 2), np.int32)
        all_grey = True
        for number, image in enumerate(decode(files, self.resize)):
            sizes[number] = image.shape[:2]
            if not self.resize and (sizes[number] != sizes[0]).any():
                its, first = (f"{width}x{height}" for height, width in sizes[[number, 0]])
                raise BadInput(
                    f"{files[number]} is {its}, but {files[0]} is {first}: set data.resize, or give all images one size"
                )
            all_grey = all_grey and bool((image == image[..., :1]).all())
            file.write(image.data)
        file.flush()
        return {"sizes": sizes, "grey": all_grey}

    def _mapped(self, file: IO[bytes], index: dict[str, Any]) -> Dataset:
        sizes = index["sizes"]
        channels = 1 if index["grey"] else 3
        height, width = (self.resize, self.resize) if self.resize else sizes[0].tolist()
        pixels = np.memmap(file, np.uint8, "r", shape=3 * int(sizes.prod(1, dtype=np.int64).sum()))
        labels = torch.from_numpy(index["labels"])
        rows = torch.arange(len(labels))
        images = MappedImages(Packed(pixels, sizes, channels), rows, labels, (channels, height, width))
        train = int(index["train"])
        fingerprint = str(index.get("fingerprint", ""))
        return Dataset(images[:train], images[train:], int(labels.max()) + 1, fingerprint=fingerprint).shuffled()


def _can_write(path: Path) -> bool:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=path.parent).close()
    except OSError:
        return False
    return True
