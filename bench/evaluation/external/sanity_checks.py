"""Checks that an external checkpoint is run as its authors ran it, such as with the right standardisation.

Weights load into any network that has their names, and say nothing of how images were standardised. So other choices
are tried on clean training images, which leaves the test images out of any choice that the user then makes. Data that
has too few of those is checked on its test images. So is the order of classes, in which the two may differ.
"""

import math
import re
from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache

import torch
from torch import Tensor, nn

from bench.core.cli import print_stderr
from bench.core.config import Threat
from bench.core.device import default_device
from bench.core.errors import BadInput
from bench.core.formatting import first_few
from bench.core.progress import show_progress
from bench.data.dataset import Dataset, Images
from bench.evaluation.external.choices import MIN_IMAGES, Choice, choices_for, trial_images
from bench.evaluation.external.comparison import STANDARD_ERRORS, Comparison, is_clear, percent_right
from bench.evaluation.model_checks import ModelProperties, inspect_model
from bench.evaluation.scorer import INSPECTED_IMAGES
from bench.models.checkpoints.loader import LoadedModel
from bench.models.checkpoints.metadata import Standardisation
from bench.models.checkpoints.reference import CheckpointFile

MAX_LISTED = 20  # classes whose order a warning spells out
# More contrast can lift a robust model's clean accuracy a little, so a gain below both of these is only noted.
LARGE_GAIN_POINTS = 5
LARGE_GAIN_SHARE = 1 / 3  # of the mistakes
# In points, what a stored accuracy may differ by besides sampling. It may be from other images or another epoch.
SLACK = 0.5
LOOSE_SLACK = 3
# Clean accuracy below this many times chance suggests that the images are not what the model expects.
NEAR_CHANCE = 2.5
NEAR_CHANCE_POINTS = 5  # the least, for a network with many more outputs than the data has classes
NOT_COMPARED = (
    "Its clean accuracy varies with the draw or the batch, so it was not compared with that of other forms and "
    "standardisations, or with a stored one."
)


def properties_of(loaded: LoadedModel, dataset: Dataset) -> ModelProperties:
    """Return what about the model would mislead an attack."""
    return _inspected(loaded.model, dataset.test)


@lru_cache(maxsize=1)  # each step of a command asks, and a large network takes seconds
def _inspected(model: nn.Module, images: Images) -> ModelProperties:
    return inspect_model(model, images[:INSPECTED_IMAGES].floats(default_device())[0])


def checked(loaded: LoadedModel, dataset: Dataset, data_name: str, threat: Threat, size: int = 0) -> LoadedModel:
    """Do `refuse_if_undecided` and then `with_warnings`, and try each other choice only once for both."""
    trial = _Trial(loaded, dataset, data_name, threat)
    _refuse_unchosen_weights(loaded)
    _refuse_wrong_standardisation(trial)
    return _with_warnings(trial, size)


def refuse_if_undecided(loaded: LoadedModel, dataset: Dataset | None, data_name: str, threat: Threat) -> None:
    """Raise BadInput if the user must choose a file's copy of the weights or its standardisation before any scoring.

    A standardisation that the user gave, or that is published with the model, is never refused. Without `dataset`,
    none is checked.
    """
    _refuse_unchosen_weights(loaded)
    if dataset is not None:
        _refuse_wrong_standardisation(_Trial(loaded, dataset, data_name, threat))


def with_warnings(loaded: LoadedModel, dataset: Dataset, data_name: str, threat: Threat, size: int = 0) -> LoadedModel:
    """Return the model with all notes and warnings that belong beside its scores on `size` test images.

    The warnings are also printed at once, so that nobody waits for attacks on the wrong model.
    """
    return _with_warnings(_Trial(loaded, dataset, data_name, threat), size)


@dataclass
class _Trial:
    """A model on its data. For a file of weights, the other choices are compared when they are first asked for."""

    loaded: LoadedModel
    dataset: Dataset
    data_name: str
    threat: Threat

    @cached_property
    def comparison(self) -> Comparison:
        return Comparison(*choices_for(self.loaded, self.dataset, self.data_name), self.threat)

    def showing_progress(self) -> AbstractContextManager[object]:
        return show_progress(f"Trying {self.loaded.origin.title} with other standardisations")


def _refuse_unchosen_weights(loaded: LoadedModel) -> None:
    if isinstance(loaded.origin, CheckpointFile) and loaded.undecided:
        raise BadInput(loaded.undecided[0])


def _refuse_wrong_standardisation(trial: _Trial) -> None:
    loaded = trial.loaded
    origin = loaded.origin
    if not isinstance(origin, CheckpointFile) or origin.mean or loaded.is_published:
        return
    properties = properties_of(loaded, trial.dataset)
    if not _is_repeatable(properties):
        return
    with trial.showing_progress():
        evidence = _more_accurate(trial.comparison, trial.dataset)
        if not (evidence or properties.warnings):
            evidence = trial.comparison.more_robust
    if evidence:
        given = trial.comparison.given.standardisation
        kept = "no standardisation" if given == Standardisation() else "the one that the file stores"
        raise BadInput(
            f"{origin.file} needs another standardisation. {evidence}. Give the authors' --mean and --std, or "
            f"{given.flags} to insist on {kept}. In a list, the keys are mean and std"
        )


def _more_accurate(comparison: Comparison, dataset: Dataset) -> str | None:
    """Return the evidence, if another standardisation is far more accurate."""
    # Standardisations alone are tried first, since a launch may have no GPU and most files pass.
    if not comparison.clearly_better(comparison.other_standardisations):
        return None
    given, right = comparison.given, comparison.right
    better = comparison.clearly_better(comparison.choices)
    if better and _is_large_gain(right, better) and better[0][1].standardisation != given.standardisation:
        return _evidence(given, right, better, dataset)
    return None


def _with_warnings(trial: _Trial, size: int) -> LoadedModel:
    loaded, dataset = trial.loaded, trial.dataset
    properties = properties_of(loaded, dataset)
    notes: list[str] = []
    warnings: list[str] = []
    if isinstance(loaded.origin, CheckpointFile):
        with trial.showing_progress():
            notes, warnings = _check_file(loaded, dataset, trial.comparison, properties, size)
    loaded = replace(loaded, notes=[*dataset.notes, *loaded.notes, *notes], warnings=[*loaded.warnings, *warnings])
    for warning in (*loaded.warnings, *properties.warnings):
        print_stderr(f"warning: {loaded.origin.title}: {warning}.")
    return loaded


def _check_file(
    loaded: LoadedModel, dataset: Dataset, comparison: Comparison, properties: ModelProperties, size: int
) -> tuple[list[str], list[str]]:
    """Return notes and warnings about how a file of weights was loaded."""
    given, right = comparison.given, comparison.right
    scored = dataset.test[: max(len(right), size, MIN_IMAGES)]
    predictions = given.predictions(scored)
    right_on_test = predictions == scored.labels
    near_chance = min(60, 100 * NEAR_CHANCE / loaded.outputs)
    if loaded.outputs > dataset.classes:
        near_chance = max(near_chance, NEAR_CHANCE_POINTS)
    is_repeatable = _is_repeatable(properties)
    notes = [] if is_repeatable else [NOT_COMPARED]
    warnings = []
    if is_repeatable and (better := comparison.clearly_better(comparison.choices)):
        evidence = _evidence(given, right, better, dataset)
        if _is_large_gain(right, better) or any(choice.form != given.form for _, choice in better):
            warnings.append(f"this may not be the authors' network or standardisation. {evidence}. Check their code")
        else:
            notes.append(f"{evidence}. Check the authors' code.")
    elif percent_right(right) < near_chance and percent_right(right_on_test) < near_chance:
        warnings.append("clean accuracy is near chance: check --model, --dataset, and the authors' --mean and --std")
    warnings += _other_order(predictions, scored.labels, loaded, dataset.classes)
    is_unexplained = is_repeatable and not (warnings or properties.warnings)
    if is_unexplained and (gain := comparison.more_robust):
        warnings.append(f"this may not be the authors' standardisation. {gain}. Check their code")
    if is_repeatable and loaded.accuracies:
        warnings += _disagreement(loaded.accuracies, right_on_test, len(dataset.test))
    return notes, warnings


def _is_repeatable(properties: ModelProperties) -> bool:
    """Return whether choices can be compared. Another draw or batch alone would seem to correct some mistakes."""
    return not (properties.is_random or properties.mixes_images)


def _evidence(given: Choice, right: Tensor, better: Sequence[tuple[float, Choice]], dataset: Dataset) -> str:
    others = "; ".join(f"{percent:.1f}% with {choice.change_from(given)}" for percent, choice in better)
    _, split = trial_images(dataset)
    return f"On {len(right):,} clean {split} images the weights get {percent_right(right):.1f}% as loaded, but {others}"


def _is_large_gain(right: Tensor, better: Sequence[tuple[float, Choice]]) -> bool:
    accuracy = percent_right(right)
    return better[0][0] - accuracy >= min(LARGE_GAIN_POINTS, LARGE_GAIN_SHARE * (100 - accuracy))


def _other_order(predictions: Tensor, labels: Tensor, loaded: LoadedModel, classes: int) -> list[str]:
    """Return a warning if the model is clearly more accurate with its classes in another order.

    The order is found on half of the images and judged on the rest, since among so many one fits by chance.
    """
    confusions = torch.zeros(classes, loaded.outputs).index_put_(
        (labels[::2], predictions[::2]), torch.ones(()), accumulate=True
    )
    # A class stays where it is unless the images say otherwise.
    best = _best_matching(confusions + torch.eye(*confusions.shape) / 2)
    before = predictions[1::2] == labels[1::2]
    after = predictions[1::2] == best[labels[1::2]]
    if not is_clear(int((after & ~before).sum()), int((before & ~after).sum())):
        return []
    own = loaded.adaptation.get("order") or range(loaded.outputs)
    outputs = [own[position] for position in best.tolist()]
    names = loaded.class_names or range(classes)
    moved = sorted((output, names[label]) for label, output in enumerate(outputs) if output != own[label])
    flag = f"--outputs {','.join(map(str, outputs))}" if classes <= MAX_LISTED else "--outputs"
    return [
        "the model seems to have its classes in another order: if output "
        f"{first_few([f'{output} is class {name}' for output, name in moved])}, clean accuracy on test images is "
        f"{percent_right(after):.1f}%, not {percent_right(before):.1f}%. "
        f"Check the labels, and if they are right give {flag}"
    ]


def _best_matching(gains: Tensor) -> Tensor:
    """Return a different column for each row, so that their gains have the largest sum."""
    favourites = gains.argmax(1)
    if favourites.equal(torch.arange(len(gains))):
        return favourites
    from scipy.optimize import linear_sum_assignment  # slow to import, and seldom needed

    return torch.from_numpy(linear_sum_assignment(gains, maximize=True)[1])


def _disagreement(stored: dict[str, float], right: Tensor, total: int) -> list[str]:
    """Return a warning unless a stored accuracy explains that on the first of `total` test images."""
    measured = percent_right(right)
    of_test = {name: percent for name, percent in stored.items() if re.search("^(?!.*best).*(?<!la)test", name.lower())}
    stored = of_test or stored
    unseen_share = 1 - len(right) / total
    for percent in stored.values():
        standard_error = math.sqrt(percent * (100 - percent) * unseen_share / len(right))
        if abs(measured - percent) <= STANDARD_ERRORS * standard_error + (SLACK if of_test else LOOSE_SLACK):
            return []
    # A bare "acc" or "best_acc" is often a robust accuracy, and so lower.
    clean = re.compile("test|clean|nat|std|standard", re.IGNORECASE)
    figures = [
        f"{name} = {percent:.2f}%" for name, percent in stored.items() if percent > measured or clean.search(name)
    ]
    if not figures:
        return []
    return [
        f"the file stores {', '.join(figures)}, but clean accuracy is {measured:.2f}% on {len(right):,} test images: "
        "check --model, --weights, --mean and --std"
    ]
