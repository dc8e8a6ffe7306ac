"""Batches of images that stay on disk. Threads read them ahead of the step, and never touch the device."""

import math
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from bench.core.config import Recipe, Train
from bench.data import dataset
from bench.data.dataset import Dataset, Images, to_unit_range
from bench.training.loader import (
    AugmentedBatches,
    Batch,
    Batches,
    Draw,
    Mix,
    crop_places,
    cropped,
    cut_out,
    generator_for,
    resized_crops,
)

# Each reader holds Python's lock for a part of its time, which the training loop needs too.
MAX_READERS = 16
MAX_BYTES_AHEAD = 2**30
ALIGNMENT = 64  # bytes


def training_batches(data: Dataset, recipe: Recipe, seed: int, device: torch.device, cores: int) -> Batches:
    """Return a run's batches. Whether their images are on the device or on disk changes none of their bits."""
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


class StreamedBatches:
    """The batches that `AugmentedBatches` gives. If it `resizes`, a random resized crop replaces the padded one.

    There is a reader for each of the `cores`. A batch depends on its position alone, and not on who reads it.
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
        self._ahead = readers + 1  # so that a batch can be ready while every reader is at work
        self._coming: dict[int, Future[Batch]] = {}  # by position in the run

    def __len__(self) -> int:
        return math.ceil(self.samples / self._train.batch_size)

    def get(self, epoch: int, index: int) -> Batch:
        position = epoch * len(self) + index
        wanted = range(position, position + 1 + self._ahead)
        for passed in self._coming.keys() - wanted:
            self._coming.pop(passed).cancel()
        for each in wanted:
            if each not in self._coming:
                self._coming[each] = self._order_batch(*divmod(each, len(self)))
        batch = self._coming.pop(position).result()
        if self._device.type == "cuda":
            batch = Batch(*(tensor.pin_memory() for tensor in batch))
        batch = Batch(*(tensor.to(self._device, non_blocking=True) for tensor in batch))
        return batch._replace(images=to_unit_range(batch.images))

    def _order_batch(self, epoch: int, index: int) -> Future[Batch]:
        if epoch not in self._draws:
            size = self._images.shape[1:]
            self._draws = {epoch: Draw.of_epoch(self._seed, epoch, self.samples, size, self._train, self._mix)}
        draw = self._draws[epoch].batch(index, self._train.batch_size)
        return self._readers.submit(self._read, draw, generator_for(self._seed, epoch, index))

    def _read(self, draw: Draw, generator: torch.Generator) -> Batch:
        """Return a batch on the CPU. For another device its pixels stay bytes, which are a quarter as much to send."""
        wholes = [self._whole(number) for number in draw.order.tolist()]
        if self._resizes:
            images = self._resized(wholes, draw.flipped, generator)
            rows = columns = torch.empty(len(wholes), 0, dtype=torch.long)
        else:
            rows, columns = crop_places(draw, self._images.shape[1:])
            images = cropped(torch.from_numpy(np.stack(wholes)), rows, columns, self._train)
        images = cut_out(images, draw.holes, self._train.cutout)
        if self._device.type == "cpu" and not images.is_floating_point():
            images = _empty_floats(images.shape).copy_(images).div_(255)
        return Batch(images, self._labels[draw.order], draw.order, rows, columns)

    def _whole(self, number: int) -> np.ndarray:
        if self._extra and number >= self.samples:
            return self._extra.whole(number - self.samples)
        return self._images.whole(number)

    def _resized(self, wholes: list[np.ndarray], flipped: Tensor, generator: torch.Generator) -> Tensor:
        boxes = resized_crops(torch.tensor([whole.shape[:2] for whole in wholes]), generator).tolist()
        images = torch.empty(len(wholes), *self._images.shape, dtype=torch.uint8)
        for image, whole, box, flips in zip(images, wholes, boxes, flipped.flatten().tolist(), strict=True):
            top, left, height, width = box
            # Torch's fast kernel takes bytes with their channels last.
            crop = torch.from_numpy(whole[None, top : top + height, left : left + width].copy()).permute(0, 3, 1, 2)
            (scaled,) = functional.interpolate(crop, image.shape[1:], mode="bilinear", antialias=True)
            np.copyto(image.numpy(), scaled.numpy()[..., ::-1] if flips else scaled.numpy())
        return images


def _empty_floats(shape: torch.Size) -> Tensor:
    """Return new memory from NumPy, which asks for huge pages. Torch's own takes four times as long to fill.

    It is aligned as torch's is, since a kernel may round differently otherwise.
    """
    dtype = torch.get_default_dtype()
    size = shape.numel() * dtype.itemsize
    spare = np.empty(size + ALIGNMENT, np.uint8)
    start = -spare.ctypes.data % ALIGNMENT
    return torch.from_numpy(spare[start : start + size]).view(dtype).view(shape)
