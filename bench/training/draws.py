"""What chance decides about an epoch's batches. It is drawn on the CPU, so a seed gives the same on every device."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from bench.core.config import Train
from bench.training.randomness import stream_seed

# Of a random resized crop, as in Szegedy et al. (CVPR 2015) and torchvision.
AREAS = (0.08, 1.0)
RATIOS = (3 / 4, 4 / 3)
TRIES = 10


class Mix(NamedTuple):
    """Extra images in the batches. They are numbered after the data's own."""

    images: int = 0
    in_batch: int = 0


class Draw(NamedTuple):
    """Each tensor has a line for each image of an epoch or a batch, in the order in which they are trained on."""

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
            places = torch.arange(samples) % train.batch_size
            is_extra = (places + 1) * mix.in_batch // train.batch_size > places * mix.in_batch // train.batch_size
            shuffled = torch.randperm(mix.images, generator=generator)
            order[is_extra] = samples + shuffled[torch.arange(int(is_extra.sum())) % mix.images]
        return cls(order, corners, flipped, centres - train.cutout // 2)

    def batch(self, index: int, batch_size: int) -> "Draw":
        return Draw(*(tensor[index * batch_size : (index + 1) * batch_size] for tensor in self))


def generator_for(seed: int, *position: int) -> torch.Generator:
    """Return the data's own random stream for an epoch, or for one batch of it."""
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
