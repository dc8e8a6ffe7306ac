"""Training batches, cropped and flipped on the device that holds the images."""

import math
from typing import NamedTuple, Protocol

import torch
from torch import Tensor
from torch.nn import functional

from bench.core.config import Train
from bench.data.dataset import Images, to_unit_range
from bench.training.draws import Draw, Mix


class Batch(NamedTuple):
    images: Tensor
    labels: Tensor
    indices: Tensor
    rows: Tensor  # of the padded image, that each image's rows come from: (batch, height)
    columns: Tensor  # likewise, (batch, width). They run backwards for a flipped image. A resized crop has none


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
    """Batches of images that are all on the device. `in_batch` of each are from the `extra` ones, if there are any."""

    def __init__(
        self,
        images: Images,
        train: Train,
        seed: int,
        device: torch.device,
        extra: Images | None = None,
        in_batch: int = 0,
    ) -> None:
        self.samples = len(images)
        self._pixels = images.pixels.permute(0, 2, 3, 1).to(device)
        self._labels = images.labels.to(device)
        if extra:
            self._pixels = torch.cat([self._pixels, extra.pixels.permute(0, 2, 3, 1).to(device)])
            self._labels = torch.cat([self._labels, extra.labels.to(device)])
        self._mix = Mix(len(extra), in_batch) if extra else Mix()
        self._size = images.shape[1:]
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
        images = cropped(self._pixels[indices], rows, columns, self._train)
        images = cut_out(to_unit_range(images), self._holes[part], self._train.cutout)
        return Batch(images, self._labels[indices], indices, rows, columns)

    def _draw(self, epoch: int) -> None:
        drawn = Draw.of_epoch(self._seed, epoch, self.samples, self._size, self._train, self._mix)
        draw = Draw(*(tensor.to(self._pixels.device) for tensor in drawn))
        self._epoch = epoch
        self._order = draw.order
        self._rows, self._columns = crop_places(draw, self._size)
        self._holes = draw.holes


def crop_places(draw: Draw, size: tuple[int, int]) -> tuple[Tensor, Tensor]:
    """Return the `rows` and `columns` of a `Batch`, for images of this height and width."""
    down, across = (torch.arange(side, device=draw.order.device) for side in size)
    tops, lefts = draw.corners.split(1, dim=1)
    return tops + down, lefts + torch.where(draw.flipped, across.flip(0), across)


def cropped(pixels: Tensor, rows: Tensor, columns: Tensor, train: Train) -> Tensor:
    """Return images that are shaped (n, height, width, channels) padded, cropped and flipped, with channels first."""
    if train.crop_padding or train.flip:
        padded = functional.pad(pixels, (0, 0) + (train.crop_padding,) * 4)
        each = torch.arange(len(pixels), device=pixels.device)
        pixels = padded[each[:, None, None], rows[:, :, None], columns[:, None, :]]
    return pixels.permute(0, 3, 1, 2).contiguous()


def cut_out(images: Tensor, holes: Tensor, side: int) -> Tensor:
    """Blacken a square of each image, in place, and return them (DeVries and Taylor, 2017). It may cross the border."""
    if not side:
        return images
    tops, lefts = holes.split(1, dim=1)
    down = torch.arange(images.shape[2], device=images.device) - tops
    across = torch.arange(images.shape[3], device=images.device) - lefts
    in_rows = (down >= 0) & (down < side)
    in_columns = (across >= 0) & (across < side)
    return images.masked_fill_(in_rows[:, None, :, None] & in_columns[:, None, None, :], 0)
