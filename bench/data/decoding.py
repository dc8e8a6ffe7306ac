"""Decoding image files, on all of the process's cores and with a progress bar."""

from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageMode
from rich.console import Console
from rich.progress import track

from bench.core.errors import BadInput, summary

# The usual ImageNet recipe scores the central 224 pixels of an image whose shorter side has 256.
SCORED_SHARE = 224 / 256
FILES_AT_ONCE = 256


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
        raise BadInput(f"{file} is truncated or not an image ({summary(error)}): replace or remove it") from None
    if resize:
        width, height = (stored_side(resize) * side // min(colour.size) for side in colour.size)
        colour = colour.resize((width, height), Image.Resampling.BILINEAR)
    return np.asarray(colour)
