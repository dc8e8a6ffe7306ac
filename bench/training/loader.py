"""Augmented training batches, from images on the device or on disk. Order and augmentation are drawn on the CPU."""

import math
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from bench.core.config import Recipe, Train
from bench.data import dataset
from bench.data.dataset import Dataset, Images, to_unit_range
from bench.training.randomness import stream_seed

# Of a random resized crop, as in Szegedy et al. (CVPR 2015) and torchvision.
AREAS = (0.08, 1.0)
RATIOS = (3 / 4, 4 / 3)
TRIES = 10
# Reader threads compete with the training loop for the GIL.
MAX_READERS = 16
MAX_BYTES_AHEAD = 2**30
ALIGNMENT = 64  # bytes


class Mix(NamedTuple):
    """How many extra images there are, in all and in each batch. They are numbered after the data set's."""

    images: int = 0
    in_batch: int = 0


class Draw(NamedTuple):
    """The random choices of an epoch or a batch. Each tensor has a row for each image, in training order."""

    order: Tensor
    corners: Tensor  # the top and left of the crop, in the padded image
    flipped: Tensor
    holes: Tensor  # the top and left of Cutout's square, in the crop

    @classmethod
    def of_epoch(cls, seed: int, epoch: int, samples: int, size: tuple[int, int], train: Train, mix: Mix) -> "Draw":
        """Return an epoch's draw for `samples` images of this height and width."""
        generator = generator_for(seed, epoch)
        order = torch.randperm(samples, generator=generator)
        corners = torch.randint(2 * train.crop_padding + 1, (2, samples), generator=generator).T
        flipped = (torch.rand(samples, 1, generator=generator) < 0.5) & train.flip
        centres = torch.stack([torch.randint(side, (samples,), generator=generator) for side in size], 1)
        if mix.in_batch:
            # Spread evenly, so that a short batch, or any part of a batch, has its share too.
            slots = torch.arange(samples) % train.batch_size
            is_extra = (slots + 1) * mix.in_batch // train.batch_size > slots * mix.in_batch // train.batch_size
            shuffled = torch.randperm(mix.images, generator=generator)
            order[is_extra] = samples + shuffled[torch.arange(int(is_extra.sum())) % mix.images]
        return cls(order, corners, flipped, centres - train.cutout // 2)

    def batch(self, index: int, batch_size: int) -> "Draw":
        return Draw(*(tensor[index * batch_size : (index + 1) * batch_size] for tensor in self))


def generator_for(seed: int, *position: int) -> torch.Generator:
    """Return the data's random stream for an epoch, or for one batch of it."""
    return torch.Generator().manual_seed(stream_seed("data", seed, *position))


def resized_crops(sizes: Tensor, generator: torch.Generator) -> Tensor:
    """Return the top, left, height and width of a random crop of each image. `sizes` has their heights and widths."""
    count = len(sizes)

    def uniform(columns: int, low: float = 0, high: float = 1) -> Tensor:
        # In one precision, so that the default one does not change the crops.
        return torch.empty(count, columns, dtype=torch.float64).uniform_(low, high, generator=generator)

    areas = sizes.prod(1, keepdim=True) * uniform(TRIES, *AREAS)
    ratios = uniform(TRIES, *map(math.log, RATIOS)).exp()
    tried = torch.stack([areas / ratios, areas * ratios], 2).sqrt().round().long()
    fits = ((tried > 0) & (tried <= sizes[:, None])).all(2)
    first = tried[torch.arange(count), fits.int().argmax(1)]
    anywhere = (uniform(2) * (sizes - first + 1)).long()

    # If no try fits, the crop is the largest central one within the ratios.
    largest = torch.minimum(sizes, (sizes.flip(1).double() * RATIOS[1]).round().long())
    central = torch.cat([(sizes - largest) // 2, largest], 1)
    return torch.where(fits.any(1, keepdim=True), torch.cat([anywhere, first], 1), central)


class Batch(NamedTuple):
    images: Tensor
    labels: Tensor
    indices: Tensor
    rows: Tensor  # of the padded image, that each image's rows come from: (batch, height)
    columns: Tensor  # likewise, (batch, width). They run backwards for a flipped image. A resized crop has none


class Batches(Protocol):
    """Batches are addressed by epoch and index, so a resumed run needs only its position."""

    samples: int

    def __len__(self) -> int: ...

    def get(self, epoch: int, index: int) -> Batch: ...


def training_batches(data: Dataset, recipe: Recipe, seed: int, device: torch.device, cores: int) -> Batches:
    """Return a run's batches. They are identical whether the images are on the device or on disk."""
    images = data.training_images(recipe)
    in_batch = recipe.data.extra_in(recipe.train.batch_size)
    parts = [images, data.extra] if data.extra else [images]
    is_large = sum(part.nbytes for part in parts) > dataset.MAX_BYTES
    # A CPU would gain nothing from a second copy of what is mapped into its memory.
    stays_mapped = device.type == "cpu" and any(part.is_on_disk for part in parts)
    resizes = recipe.data.resize is not None
    if resizes or is_large or stays_mapped:
        return StreamedBatches(images, recipe.train, seed, device, data.extra, in_batch, resizes=resizes, cores=cores)
    return AugmentedBatches(images, recipe.train, seed, device, data.extra, in_batch)


class FullBatches:
    """The same batches, with `drop_last`."""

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
        self._rows, self._columns = crop_coordinates(draw, self._size)
        self._holes = draw.holes


def crop_coordinates(draw: Draw, size: tuple[int, int]) -> tuple[Tensor, Tensor]:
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


class StreamedBatches:
    """The batches of `AugmentedBatches`, prefetched from disk by up to `cores` threads, which never use the device.

    With `resizes`, a random resized crop replaces the padded one.
    """

    def __init__(
        self,
        images: Images,
        train: Train,
        seed: int,
        device: torch.device,
        extra: Images | None = None,
        in_batch: int = 0,
        *,
        resizes: bool = False,
        cores: int = 1,
    ) -> None:
        self.samples = len(images)
        self._images = images
        self._extra = extra
        self._labels = torch.cat([images.labels, extra.labels]) if extra else images.labels
        self._mix = Mix(len(extra), in_batch) if extra else Mix()
        self._train = train
        self._seed = seed
        self._device = device
        self._resizes = resizes
        self._draws: dict[int, Draw] = {}  # of the latest epoch that was asked for
        pixel_bytes = torch.get_default_dtype().itemsize if device.type == "cpu" else images.dtype.itemsize
        batch_bytes = train.batch_size * math.prod(images.shape) * pixel_bytes
        readers = max(1, min(cores, MAX_READERS, MAX_BYTES_AHEAD // batch_bytes - 1))
        self._readers = ThreadPoolExecutor(readers)
        self._prefetch = readers + 1  # so that a batch can be ready while every reader is at work
        self._pending: dict[int, Future[Batch]] = {}  # by position in the run

    def __len__(self) -> int:
        return math.ceil(self.samples / self._train.batch_size)

    def get(self, epoch: int, index: int) -> Batch:
        position = epoch * len(self) + index
        wanted = range(position, position + 1 + self._prefetch)
        for stale in self._pending.keys() - wanted:
            self._pending.pop(stale).cancel()
        for each in wanted:
            if each not in self._pending:
                self._pending[each] = self._submit(*divmod(each, len(self)))
        batch = self._pending.pop(position).result()
        if self._device.type == "cuda":
            batch = Batch(*(tensor.pin_memory() for tensor in batch))
        batch = Batch(*(tensor.to(self._device, non_blocking=True) for tensor in batch))
        return batch._replace(images=to_unit_range(batch.images))

    def _submit(self, epoch: int, index: int) -> Future[Batch]:
        if epoch not in self._draws:
            size = self._images.shape[1:]
            self._draws = {epoch: Draw.of_epoch(self._seed, epoch, self.samples, size, self._train, self._mix)}
        draw = self._draws[epoch].batch(index, self._train.batch_size)
        return self._readers.submit(self._read, draw, generator_for(self._seed, epoch, index))

    def _read(self, draw: Draw, generator: torch.Generator) -> Batch:
        """Return a batch on the CPU. For another device its pixels stay bytes, which are a quarter as much to send."""
        originals = [self._original(number) for number in draw.order.tolist()]
        if self._resizes:
            images = self._resized(originals, draw.flipped, generator)
            rows = columns = torch.empty(len(originals), 0, dtype=torch.long)
        else:
            rows, columns = crop_coordinates(draw, self._images.shape[1:])
            images = cropped(torch.from_numpy(np.stack(originals)), rows, columns, self._train)
        images = cut_out(images, draw.holes, self._train.cutout)
        if self._device.type == "cpu" and not images.is_floating_point():
            images = _empty_floats(images.shape).copy_(images).div_(255)
        return Batch(images, self._labels[draw.order], draw.order, rows, columns)

    def _original(self, number: int) -> np.ndarray:
        if self._extra and number >= self.samples:
            return self._extra.whole(number - self.samples)
        return self._images.whole(number)

    def _resized(self, originals: list[np.ndarray], flipped: Tensor, generator: torch.Generator) -> Tensor:
        boxes = resized_crops(torch.tensor([original.shape[:2] for original in originals]), generator).tolist()
        images = torch.empty(len(originals), *self._images.shape, dtype=torch.uint8)
        for image, original, box, flips in zip(images, originals, boxes, flipped.flatten().tolist(), strict=True):
            top, left, height, width = box
            # Torch's fast kernel takes bytes with their channels last.
            crop = torch.from_numpy(original[None, top : top + height, left : left + width].copy()).permute(0, 3, 1, 2)
            (scaled,) = functional.interpolate(crop, image.shape[1:], mode="bilinear", antialias=True)
            np.copyto(image.numpy(), scaled.numpy()[..., ::-1] if flips else scaled.numpy())
        return images


def _empty_floats(shape: torch.Size) -> Tensor:
    """Return an empty tensor allocated by NumPy, whose huge pages fill four times as fast as torch's memory.

    It is aligned as torch's is, since a kernel may round differently otherwise.
    """
    dtype = torch.get_default_dtype()
    size = shape.numel() * dtype.itemsize
    spare = np.empty(size + ALIGNMENT, np.uint8)
    start = -spare.ctypes.data % ALIGNMENT
    return torch.from_numpy(spare[start : start + size]).view(dtype).view(shape)
