"""Finding and dropping copies: images whose pixels are equal, after any resize and centre crop."""

from dataclasses import replace

import numpy as np
import torch

from bench.core.config import Recipe
from bench.core.errors import BadInput
from bench.core.hashing import short_hash
from bench.data.dataset import Dataset, Images


def count_copies(images: Images, among: Images) -> int:
    """Return how many of `images` have a copy `among` the others."""
    return int(np.isin(images.hashes(), among.hashes()).sum())


def leaks(dataset: Dataset, recipe: Recipe, *, only_extra: bool) -> list[str]:
    """Return a clause for each way in which images that judge a run are also trained or selected on."""
    held_out = dataset.train[len(dataset.train) - recipe.select.not_trained_on :]
    pairs = []
    if not only_extra:
        training = dataset.training_images(recipe)
        pairs += [
            ("test", dataset.test, "the training images", training),
            ("test", dataset.test, "the held-out images", held_out),
            ("held-out", held_out, "the training images", training),
        ]
    if dataset.extra:
        pairs += [
            ("test", dataset.test, "data.extra", dataset.extra),
            ("held-out", held_out, "data.extra", dataset.extra),
        ]
    return [
        f"{count:,} of the {len(images):,} {kind} images {'is' if count == 1 else 'are'} also in {place}"
        for kind, images, place, others in pairs
        if (count := count_copies(images, others))
    ]


def without_copies(dataset: Dataset) -> Dataset:
    """Return the data with each training image once, and none that is a test image. The test images all stay."""
    hashes = dataset.train.hashes()
    first = np.sort(np.unique(hashes, return_index=True)[1])
    kept = first[~np.isin(hashes[first], dataset.test.hashes())]
    if len(kept) == len(hashes):
        return dataset
    if not len(kept):
        raise BadInput("every training image is also a test image: give separate images for the two")
    fingerprint = short_hash([dataset.info.fingerprint, "without copies"], 16)
    return replace(dataset, train=dataset.train[torch.from_numpy(kept)], fingerprint=fingerprint)


def extra_without_copies(extra: Images, dataset: Dataset) -> Images:
    """Return the extra images that the data does not have. Any training image may be a held-out one."""
    is_new = ~np.isin(extra.hashes(), np.concatenate([dataset.train.hashes(), dataset.test.hashes()]))
    if not is_new.any():
        raise BadInput("every image of data.extra is also in the data: leave data.extra out")
    return extra if is_new.all() else extra[torch.from_numpy(is_new.nonzero()[0])]
