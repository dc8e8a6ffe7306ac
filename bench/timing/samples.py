"""A run on a chosen number of images, for timing it or trying it out."""

from dataclasses import replace

import torch

from bench.data.dataset import Dataset, Images
from bench.schema.records import Spec
from bench.schema.settings import Select


def repeated(images: Images, size: int) -> Images:
    """Return the first `size` images, starting again if there are fewer."""
    return images[torch.arange(size) % len(images)]


def on_few_images(spec: Spec, dataset: Dataset, size: int) -> tuple[Spec, Dataset]:
    """Return the run and its data, changed so that it trains on exactly `size` images."""
    data = spec.shared.data.model_copy(update={"train_size": None})
    shared = spec.shared.model_copy(update={"data": data, "select": Select()})
    few = replace(dataset, train=repeated(dataset.train, size), test=dataset.test[:1])
    return spec.model_copy(update={"shared": shared}), few
