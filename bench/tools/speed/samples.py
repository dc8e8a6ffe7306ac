"""A run on a chosen number of images, for timing it or trying it out."""

from dataclasses import replace

import numpy as np
import torch

from bench.core.cli import print_stderr
from bench.core.config import Select
from bench.data.dataset import Dataset, Images
from bench.planning.planner import Plan
from bench.records.specs import Spec


def data_or_noise(plan: Plan) -> Dataset:
    """Return the plan's data, or noise if it is absent. Speed does not depend on the images, so none are downloaded."""
    if plan.source.is_present:
        return plan.source.load()
    print_stderr(f"{plan.source.name} is not at {plan.source.path}, so the images are noise. --data gives real ones.")
    data = plan.specs[0].data
    random = np.random.default_rng(0)
    pixels = random.integers(256, size=(2048, *data.shape[1:], data.shape[0]), dtype=np.uint8)
    images = Images.from_arrays(pixels, random.integers(data.classes, size=len(pixels)))
    return Dataset(images, images, data.classes)


def repeated(images: Images, size: int) -> Images:
    """Return the first `size` images, starting again if there are fewer."""
    return images[torch.arange(size) % len(images)]


def on_few_images(spec: Spec, dataset: Dataset, size: int) -> tuple[Spec, Dataset]:
    """Return the run and its data, changed so that it trains on exactly `size` images."""
    data = spec.shared.data.model_copy(update={"train_size": None})
    shared = spec.shared.model_copy(update={"data": data, "select": Select()})
    extra = repeated(dataset.extra, size) if dataset.extra else None
    few = replace(dataset, train=repeated(dataset.train, size), test=dataset.test[:1], extra=extra)
    return spec.model_copy(update={"shared": shared}), few
