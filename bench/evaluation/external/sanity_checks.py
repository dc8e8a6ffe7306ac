"""Checks that an external checkpoint is run as its authors ran it, such as with the right standardisation.

Weights load into any network that has their names, and say nothing of how images were standardised. So other choices
are tried on clean training images, which leaves the test images out of any choice that the user then makes. Data that
has too few of those is checked on its test images. So is the order of classes, in which the two may differ.
"""

import math
import re
from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache

import torch
from scipy.optimize import linear_sum_assignment
from torch import Tensor, nn

from bench.core.cli import print_stderr
from bench.core.config import Threat
from bench.core.device import default_device
from bench.core.errors import BadInput
from bench.data.dataset import Dataset, Images
from bench.evaluation.attacks.pgd import ball_of
from bench.evaluation.external.choices import BATCH, MIN_IMAGES, Choice, choices_for, trial_images
from bench.evaluation.model_checks import ModelProperties, inspect_model
from bench.evaluation.scorer import INSPECTED_IMAGES
from bench.models.checkpoints.key_matching import first_few
from bench.models.checkpoints.loader import LoadedModel
from bench.models.checkpoints.metadata import Standardisation
from bench.models.checkpoints.reference import CheckpointFile

# Every other choice is tried on this many of the mistakes, and those that correct most go on to all the images.
SCREENED = 50
FINALISTS = 3
RUNNER_UP_POINTS = 3  # a choice that is further behind the best is not worth naming
STANDARD_ERRORS = 3
MAX_LISTED = 20  # classes whose order a warning spells out
# More contrast can lift a robust model's clean accuracy a little, so a gain below both of these is only noted.
LARGE_GAIN_POINTS = 5
LARGE_GAIN_SHARE = 1 / 3  # of the mistakes
ROBUST_GAIN_POINTS = 20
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


def refuse_if_undecided(loaded: LoadedModel, dataset: Dataset | None, data_name: str, threat: Threat) -> None:
    """Raise BadInput if the user must choose a file's copy of the weights or its standardisation before any scoring.

    A standardisation that the user gave, or that is published with the model, is never refused. Without `dataset`,
    none is checked.
    """
    origin = loaded.origin
    if not isinstance(origin, CheckpointFile):
        return
    if loaded.undecided:
        raise BadInput(loaded.undecided[0])
    if origin.mean or loaded.is_published or dataset is None or not _is_repeatable(properties_of(loaded, dataset)):
        return
    given, choices, images = choices_for(loaded, dataset, data_name)
    evidence = _more_accurate(given, choices, images, dataset)
    if not (evidence or properties_of(loaded, dataset).warnings):
        evidence = _more_robust(given, choices, images[:BATCH], threat)
    if evidence:
        kept = "no standardisation" if given.standardisation == Standardisation() else "the one that the file stores"
        raise BadInput(
            f"{origin.file} needs another standardisation. {evidence}. Give the authors' --mean and --std, or "
            f"{given.standardisation.flags} to insist on {kept}. In a list, the keys are mean and std"
        )


def _more_accurate(given: Choice, choices: Sequence[Choice], images: Images, dataset: Dataset) -> str | None:
    """Return the evidence, if another standardisation is far more accurate."""
    right = given.right(images)
    # Standardisations alone are tried first, since a launch may have no GPU and most files pass.
    if not _clearly_better(right, images, _other_standardisations(given, choices)):
        return None
    better = _clearly_better(right, images, choices)
    if better and _is_large_gain(right, better) and better[0][1].standardisation != given.standardisation:
        return _evidence(given, right, better, dataset)
    return None


def with_warnings(loaded: LoadedModel, dataset: Dataset, data_name: str, threat: Threat, size: int = 0) -> LoadedModel:
    """Return the model with all notes and warnings that belong beside its scores on `size` test images.

    The warnings are also printed at once, so that nobody waits for attacks on the wrong model.
    """
    properties = properties_of(loaded, dataset)
    notes: list[str] = []
    warnings: list[str] = []
    if isinstance(loaded.origin, CheckpointFile):
        notes, warnings = _check_file(loaded, dataset, data_name, threat, properties, size)
    loaded = replace(loaded, notes=[*dataset.notes, *loaded.notes, *notes], warnings=[*loaded.warnings, *warnings])
    for warning in (*loaded.warnings, *properties.warnings):
        print_stderr(f"warning: {loaded.origin.title}: {warning}.")
    return loaded


def _check_file(
    loaded: LoadedModel, dataset: Dataset, data_name: str, threat: Threat, properties: ModelProperties, size: int
) -> tuple[list[str], list[str]]:
    """Return notes and warnings about how a file of weights was loaded."""
    given, choices, images = choices_for(loaded, dataset, data_name)
    right = given.right(images)
    scored = dataset.test[: max(len(images), size, MIN_IMAGES)]
    predictions = given.predictions(scored)
    right_on_test = predictions == scored.labels
    near_chance = min(60, 100 * NEAR_CHANCE / loaded.outputs)
    if loaded.outputs > dataset.classes:
        near_chance = max(near_chance, NEAR_CHANCE_POINTS)
    is_repeatable = _is_repeatable(properties)
    notes = [] if is_repeatable else [NOT_COMPARED]
    warnings = []
    if is_repeatable and (better := _clearly_better(right, images, choices)):
        evidence = _evidence(given, right, better, dataset)
        if _is_large_gain(right, better) or any(choice.form != given.form for _, choice in better):
            warnings.append(f"this may not be the authors' network or standardisation. {evidence}. Check their code")
        else:
            notes.append(f"{evidence}. Check the authors' code.")
    elif _percent(right) < near_chance and _percent(right_on_test) < near_chance:
        warnings.append("clean accuracy is near chance: check --model, --dataset, and the authors' --mean and --std")
    warnings += _other_order(predictions, scored.labels, loaded, dataset.classes)
    is_unexplained = is_repeatable and not (warnings or properties.warnings)
    if is_unexplained and (gain := _more_robust(given, choices, images[:BATCH], threat)):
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
    return f"On {len(right):,} clean {split} images the weights get {_percent(right):.1f}% as loaded, but {others}"


def _is_large_gain(right: Tensor, better: Sequence[tuple[float, Choice]]) -> bool:
    accuracy = _percent(right)
    return better[0][0] - accuracy >= min(LARGE_GAIN_POINTS, LARGE_GAIN_SHARE * (100 - accuracy))


def _other_standardisations(given: Choice, choices: Sequence[Choice]) -> list[Choice]:
    return [each for each in choices if replace(each, standardisation=given.standardisation) == given]


def _clearly_better(right: Tensor, images: Images, choices: Sequence[Choice]) -> list[tuple[float, Choice]]:
    """Return the choices that are clearly more accurate than the given one, best first and with their accuracies."""
    mistakes = images[~right]
    successes = images[right]
    if not _is_clear(len(mistakes), 0):
        return []
    ranked = sorted(choices, key=lambda choice: -int(choice.right(mistakes[:SCREENED]).sum()))
    better = []
    for choice in ranked[:FINALISTS]:
        corrected = int(choice.right(mistakes).sum())
        broken = 0
        for start in range(0, len(successes), BATCH):
            if _is_clear(corrected, broken):
                broken += int((~choice.right(successes[start : start + BATCH])).sum())
        if _is_clear(corrected, broken):
            better.append((100 * (len(successes) + corrected - broken) / len(images), choice))
    better.sort(key=lambda found: -found[0])
    return [(percent, choice) for percent, choice in better if percent >= better[0][0] - RUNNER_UP_POINTS]


def _other_order(predictions: Tensor, labels: Tensor, loaded: LoadedModel, classes: int) -> list[str]:
    """Return a warning if the model is clearly more accurate with its classes in another order.

    The order is found on half of the images and judged on the rest, since among so many one fits by chance.
    """
    confusions = torch.zeros(classes, loaded.outputs).index_put_(
        (labels[::2], predictions[::2]), torch.ones(()), accumulate=True
    )
    # A class stays where it is unless the images say otherwise.
    best = torch.from_numpy(linear_sum_assignment(confusions + torch.eye(*confusions.shape) / 2, maximize=True)[1])
    before = predictions[1::2] == labels[1::2]
    after = predictions[1::2] == best[labels[1::2]]
    if not _is_clear(int((after & ~before).sum()), int((before & ~after).sum())):
        return []
    own = loaded.adaptation.get("order") or range(loaded.outputs)
    outputs = [own[position] for position in best.tolist()]
    names = loaded.class_names or range(classes)
    moved = sorted((output, names[label]) for label, output in enumerate(outputs) if output != own[label])
    flag = f"--outputs {','.join(map(str, outputs))}" if classes <= MAX_LISTED else "--outputs"
    return [
        "the model seems to have its classes in another order: if output "
        f"{first_few([f'{output} is class {name}' for output, name in moved])}, clean accuracy on test images is "
        f"{_percent(after):.1f}%, not {_percent(before):.1f}%. Check the labels, and if they are right give {flag}"
    ]


def _more_robust(given: Choice, choices: Sequence[Choice], images: Images, threat: Threat) -> str | None:
    """Return the evidence, if another standardisation is as accurate and far more robust, as can be so on MNIST."""
    floor = _percent(given.right(images)) - RUNNER_UP_POINTS
    as_accurate = [each for each in _other_standardisations(given, choices) if _percent(each.right(images)) >= floor]
    if not as_accurate:
        return None
    ball = ball_of(threat)
    own = _percent(given.robust(images, ball))
    robust = {choice: _percent(choice.robust(images, ball)) for choice in as_accurate if own < 100 - ROBUST_GAIN_POINTS}
    best = max(robust, key=robust.__getitem__, default=None)
    if best is None or robust[best] - own < ROBUST_GAIN_POINTS:
        return None
    return (
        f"Under a short attack on {len(images)} images the weights keep {own:.0f}% as loaded, "
        f"but {robust[best]:.0f}% with {best.change_from(given)}"
    )


def _is_clear(corrected: int, broken: int) -> bool:
    """Return whether McNemar's test for paired outcomes finds a gain."""
    return corrected - broken > STANDARD_ERRORS * math.sqrt(corrected + broken)


def _disagreement(stored: dict[str, float], right: Tensor, total: int) -> list[str]:
    """Return a warning unless a stored accuracy explains that on the first of `total` test images."""
    measured = _percent(right)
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


def _percent(right: Tensor) -> float:
    return 100 * int(right.sum()) / len(right)
