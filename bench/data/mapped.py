"""Images that stay on disk, in a memory-mapped file, until some of them are asked for."""

from collections.abc import Iterator
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from bench.data.dataset import Images


class Store(Protocol):
    def __getitem__(self, row: int, /) -> np.ndarray:
        """Return one image of bytes, shaped (height, width, channels)."""


class Packed:
    """Colour images of any sizes, one after another in `pixels`. `sizes` has the height and width of each."""

    def __init__(self, pixels: np.ndarray, sizes: np.ndarray, channels: int) -> None:
        self._pixels = np.asarray(pixels)  # a memmap's own indexing is slow
        self._sizes = sizes
        self._channels = channels
        self._starts = np.concatenate([[0], 3 * sizes.prod(1, dtype=np.int64).cumsum()])

    def __getitem__(self, row: int) -> np.ndarray:
        image = self._pixels[self._starts[row] : self._starts[row + 1]].reshape(*self._sizes[row], 3)
        return image[..., : self._channels]


class MappedImages(Images):
    """Some `rows` of a store. An image larger than `shape` is centre-cropped, except in `whole`.

    `hashes` has that of every row of the store, if they are known without reading it.
    """

    is_on_disk = True

    def __init__(
        self, store: Store, rows: Tensor, labels: Tensor, shape: tuple[int, int, int], hashes: np.ndarray | None = None
    ) -> None:
        super().__init__(torch.empty(0, *shape, dtype=torch.uint8), labels)
        self._store = store
        self._rows = rows.numpy()
        self._hashes = hashes

    @classmethod
    def from_arrays(cls, pixels: np.ndarray, labels: np.ndarray) -> Images:
        count, height, width, channels = pixels.shape
        classes = torch.from_numpy(labels.astype(np.int64))
        return cls(np.asarray(pixels), torch.arange(count), classes, (channels, height, width))

    @property
    def pixels(self) -> Tensor:
        channels, height, width = self.shape
        centres = np.empty((len(self), height, width, channels), np.uint8)
        for index in range(len(self)):
            image = self.whole(index)
            top = round((image.shape[0] - height) / 2)
            left = round((image.shape[1] - width) / 2)
            centres[index] = image[top : top + height, left : left + width]
        return torch.from_numpy(centres).permute(0, 3, 1, 2)

    def __getitem__(self, index: slice | Tensor) -> Images:
        return MappedImages(
            self._store, torch.from_numpy(self._rows)[index], self.labels[index], self.shape, self._hashes
        )

    def whole(self, index: int) -> np.ndarray:
        return self._store[self._rows[index]]

    def hashes(self) -> np.ndarray:
        return super().hashes() if self._hashes is None else self._hashes[self._rows]

    def content(self) -> Iterator[bytes | memoryview]:
        for index in range(len(self)):
            image = self.whole(index)
            if image.shape[:2] != self.shape[1:]:
                yield str(image.shape).encode()
            yield np.ascontiguousarray(image).data
