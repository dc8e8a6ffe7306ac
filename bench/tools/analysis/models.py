"""What the analyses of loaded models share: their titles, their footnotes and their losses."""

from collections.abc import Sequence

import torch
from torch import Tensor

from bench.core.device import default_device
from bench.data.dataset import Dataset
from bench.evaluation.external.sanity_checks import properties_of
from bench.evaluation.scorer import DRAWS
from bench.evaluation.target import Target
from bench.models.checkpoints.loader import LoadedModel
from bench.models.checkpoints.reference import RunCheckpoint
from bench.reporting.render.table import Table


def distinct_titles(models: Sequence[LoadedModel]) -> list[str]:
    """Return the models' titles, with the seed added, or failing that a number, where two models have one title."""
    titles = [loaded.origin.title for loaded in models]
    with_seeds = []
    for title, loaded in zip(titles, models, strict=True):
        if titles.count(title) > 1 and isinstance(loaded.origin, RunCheckpoint):
            title += f", seed {loaded.origin.run.spec.seed}"
        with_seeds.append(title)
    distinct = []
    for number, title in enumerate(with_seeds, 1):
        if with_seeds.count(title) > 1:
            title += f" #{number}"
        distinct.append(title)
    return distinct


def add_footnotes(table: Table, models: Sequence[LoadedModel]) -> None:
    """Add each model's notes and warnings to the table's footnotes."""
    for title, loaded in zip(distinct_titles(models), models, strict=True):
        table.note(f"{title}: {note}" for note in loaded.notes)
        table.note(f"Warning for {title}: {warning}." for warning in loaded.warnings)


def target_of(loaded: LoadedModel, dataset: Dataset) -> Target:
    """Return the model, ready to be attacked on the default device."""
    example, _ = dataset.test[:2].floats(default_device())
    properties = properties_of(loaded, dataset)
    draws = DRAWS if properties.is_random else 1
    return Target(loaded.model, example, draws=draws, has_gradient=not properties.without_gradient)


@torch.no_grad()
def losses(target: Target, images: Tensor, labels: Tensor) -> Tensor:
    """Return each image's cross-entropy, shaped (n,), on the model that judges attacks."""
    return torch.nn.functional.cross_entropy(target.exact()(images), labels, reduction="none")
