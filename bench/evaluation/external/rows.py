"""The leaderboard row of an external checkpoint, which is the same for `--add-to` and for a list."""

from collections.abc import Callable

import torch

from bench.core.device import default_device
from bench.core.migrate import old_external_identity
from bench.core.precision import tf32
from bench.data.dataset import Dataset
from bench.evaluation.target import Target
from bench.models.checkpoints.loader import LoadedModel
from bench.records.damage import damaged_files
from bench.records.run_folder import RunFolder
from bench.records.scores import Score
from bench.records.specs import Row, Spec, slug
from methods.core.objectives import PLAIN

AFTER_ALL_METHODS = 2000  # an external row's position in the order of rows
COMPARED_IMAGES = 1000
BATCH = 100
TIE = 1e-3  # another device may rank two logits that are this close the other way


def row_name(title: str) -> str:
    """Return the name of the external row that has this title."""
    return f"external:{slug(title).lower()}"


def external_spec(
    loaded: LoadedModel, title: str, sibling: Spec, folder_of: Callable[[Spec], RunFolder], dataset: Dataset | None
) -> Spec:
    """Return the spec of a model's row in the experiment of `sibling`, whose runs `folder_of` finds.

    A row that is stored under the old identity keeps it, if `dataset` is there to show that it is of this model.
    """
    name = row_name(title)
    source = loaded.origin.architecture
    row = Row(name=name, title=title, method=name, objective=PLAIN, order=(AFTER_ALL_METHODS, 0), source=source)
    spec = sibling.model_copy(update={"row": row, "seed": 0, "published_in": None, "external": loaded.ref.identity})
    if dataset is None or folder_of(spec).spec_file.exists():
        return spec
    old = spec.model_copy(update={"external": old_external_identity(loaded.model)})
    return old if _was_scored_with(folder_of(old), loaded, dataset) else spec


def _was_scored_with(run: RunFolder, loaded: LoadedModel, dataset: Dataset) -> bool:
    """Return whether each of the run's scores found the same clean images correct as the model does now."""
    damaged = damaged_files(run)
    stored = filter(None, (Score.read(file) for file in run.score_files() if file not in damaged))
    outcomes = [score.correct[:COMPARED_IMAGES] for score in stored if not score.measurement.corrupted]
    if not outcomes or run.spec_file in damaged or run.spec.row.source != loaded.origin.architecture:
        return False
    images, labels = dataset.test[: max(map(len, outcomes))].floats(default_device())
    target = Target(loaded.model, images[:2]).exact()
    with torch.no_grad(), tf32(False):
        logits, classes = torch.cat([target(batch) for batch in images.split(BATCH)]).topk(2)
    correct = (classes[:, 0] == labels).tolist()
    tied = (logits[:, 0] - logits[:, 1] < TIE * logits[:, 0].abs()).tolist()
    return all(tied[i] or correct[i] == (bit == "1") for bits in outcomes for i, bit in enumerate(bits))
