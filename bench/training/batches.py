"""Training batches, cropped and flipped on the device that holds the images."""

import math
from typing import NamedTuple, Protocol

import torch
from torch import Tensor
from torch.nn import functional

from bench.data.dataset import Images, to_unit_range
from bench.schema.settings import Train
from bench.training.randomness import stream_seed


class Batch(NamedTuple):
    images: Tensor
    labels: Tensor
    indices: Tensor
    rows: Tensor  # of the padded image, that each image's rows come from: (batch, height)
    columns: Tensor  # likewise, (batch, width). They run backwards for a flipped image


class Batches(Protocol):
    """Any batch of any epoch can be asked for, so a resumed run needs only its position."""

    samples: int

    def __len__(self) -> int: ...

    def get(self, epoch: int, index: int) -> Batch: ...


class FullBatches:
    """The same batches, less each epoch's last if it is short."""

    def __init__(self, batches: Batches, batch_size: int) -> None:
        self.samples = batches.samples
        self._batches = batches
        self._length = min(len(batches), batches.samples // batch_size)

    def __len__(self) -> int:
        return self._length

    def get(self, epoch: int, index: int) -> Batch:
        return self._batches.get(epoch, index)


class AugmentedBatches:
    def __init__(self, images: Images, train: Train, seed: int, device: torch.device) -> None:
        self.samples = len(images)
        self._pixels = images.pixels.permute(0, 2, 3, 1).to(device)
        self._labels = images.labels.to(device)
        self._train = train
        self._seed = seed
        self._epoch: int | None = None

    def __len__(self) -> int:
        return math.ceil(self.samples / self._train.batch_size)

    def get(self, epoch: int, index: int) -> Batch:
        if epoch != self._epoch:
            self._draw(epoch)
        part = slice(index * self._train.batch_size, (index + 1) * self._train.batch_size)
        indices = self._order[part]
        rows = self._rows[part]
        columns = self._columns[part]
        pixels = self._pixels[indices]
        if self._train.crop_padding or self._train.flip:
            padded = functional.pad(pixels, (0, 0) + (self._train.crop_padding,) * 4)
            each = torch.arange(len(indices), device=indices.device)
            pixels = padded[each[:, None, None], rows[:, :, None], columns[:, None, :]]
        images = to_unit_range(pixels.permute(0, 3, 1, 2).contiguous())
        return Batch(images, self._labels[indices], indices, rows, columns)

    def _draw(self, epoch: int) -> None:
        """Draw an epoch's order, crops and flips on the CPU, so that a seed gives the same ones on every device."""
        generator = torch.Generator().manual_seed(stream_seed("data", self._seed, epoch))
        order = torch.randperm(self.samples, generator=generator)
        corners = torch.randint(2 * self._train.crop_padding + 1, (2, self.samples, 1), generator=generator)
        flipped = (torch.rand(self.samples, 1, generator=generator) < 0.5) & self._train.flip

        device = self._pixels.device
        height, width = self._pixels.shape[1:3]
        tops, lefts = corners.to(device)
        across = torch.arange(width, device=device)
        self._epoch = epoch
        self._order = order.to(device)
        self._rows = tops + torch.arange(height, device=device)
        self._columns = lefts + torch.where(flipped.to(device), across.flip(0), across)
