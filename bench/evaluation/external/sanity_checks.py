"""Checks that an external checkpoint is run as its authors ran it, such as with the right standardisation.

Weights load into any network that has their names, and say nothing of how images were standardised. So other choices
are tried on clean training images, which leaves the test images out of any choice that the user then makes. Data that
has too few of those is checked on its test images. So is the order of classes, in which the two may differ.
"""

import math
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

import torch
from scipy.optimize import linear_sum_assignment
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from bench.core.cli import print_stderr
from bench.core.config import Model, Threat
from bench.core.device import default_device
from bench.core.errors import BadInput
from bench.core.references import is_file_reference
from bench.data.dataset import Dataset, Images, to_unit_range
from bench.evaluation.attacks.pgd import ball_of, pgd
from bench.evaluation.model_checks import ModelProperties, inspect_model
from bench.evaluation.scorer import INSPECTED_IMAGES
from bench.evaluation.target import Target, margin
from bench.models.adapter import Adapter
from bench.models.checkpoints.hub import TRANSFORMERS
from bench.models.checkpoints.key_matching import first_few
from bench.models.checkpoints.loader import LoadedModel
from bench.models.checkpoints.metadata import Standardisation
from bench.models.checkpoints.reference import CheckpointFile
from bench.models.execution import copy_model, forward_flops
from bench.models.zoo import COLOURS, PREACT_FORMS, Normalized, build_network, unwrapped
from methods.core.threat import Ball

BATCH = 100
MEASURED_IMAGES = 3000
ATTACK_STEPS = 5
ATTACK_STEP = 0.4  # in units of eps
CIFAR10 = Standardisation((0.4914, 0.4822, 0.4465), (0.2471, 0.2435, 0.2616))
CIFAR10_NARROW = Standardisation(CIFAR10.mean, (0.2023, 0.1994, 0.2010))
IMAGENET = Standardisation((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
USUAL = {
    "mnist": [Standardisation((0.1307,), (0.3081,))],
    "cifar10": [CIFAR10, CIFAR10_NARROW],
    "cifar100": [Standardisation((0.5071, 0.4865, 0.4409), (0.2673, 0.2564, 0.2762)), CIFAR10, CIFAR10_NARROW],
    "tiny-imagenet": [Standardisation((0.4802, 0.4481, 0.3975), (0.2302, 0.2265, 0.2262))],
}
# None, images in [-1, 1], and images in [0, 255].
ON_ANY_DATA = [Standardisation(), Standardisation((0.5,), (0.5,)), Standardisation(std=(1 / 255,))]
ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "SiLU": functional.silu,
    "GELU": functional.gelu,
    "ELU": functional.elu,
    "Softplus": functional.softplus,
}
# A cheap network is tried on more images, as many as these FLOPs allow.
MIN_IMAGES = 300
MAX_IMAGES = 3000
TRIAL_FLOPS = 1e10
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


class _InPlaceOfRelu(TorchFunctionMode):
    def __init__(self, activation: str) -> None:
        super().__init__()
        self.activation = ACTIVATIONS[activation]

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self.activation(args[0]) if func in (functional.relu, Tensor.relu_) else func(*args, **(kwargs or {}))


@dataclass(frozen=True)
class Choice:
    """One way to run the weights."""

    form: str
    network: Target
    channels: int
    standardisation: Standardisation
    activation: str | None = None  # in place of ReLU
    is_bgr: bool = False

    def right(self, images: Images) -> Tensor:
        """Return whether each image is classified rightly."""
        return self.predictions(images) == images.labels

    def robust(self, images: Images, ball: Ball) -> Tensor:
        """Return whether each image is robust to a few steps of PGD. Only the standardisation is applied."""
        pixels, labels = images.floats(default_device())
        mean = self.standardisation.mean * (self.channels // len(self.standardisation.mean))
        target = Target(Normalized(self.network.model, mean, self.standardisation.std), pixels)
        found = pgd(target, pixels, labels, ball, 0, steps=ATTACK_STEPS, restarts=1, step=ATTACK_STEP, loss=margin)
        return (target.judge(found) == labels).cpu()

    @torch.no_grad()
    def predictions(self, images: Images) -> Tensor:
        """Return the class that each image is given."""
        device = default_device()
        mean = torch.tensor(self.standardisation.mean, device=device).view(-1, 1, 1)
        std = torch.tensor(self.standardisation.std, device=device).view(-1, 1, 1)
        found = []
        for start in range(0, len(images), BATCH):
            pixels, _ = images[start : start + BATCH].floats(device)
            if self.is_bgr:
                pixels = pixels.flip(1)
            with _InPlaceOfRelu(self.activation) if self.activation else nullcontext():
                logits = self.network((pixels.expand(-1, self.channels, -1, -1) - mean) / std)
            found.append(logits.argmax(1))
        return torch.cat(found).cpu()

    def change_from(self, given: "Choice") -> str:
        """Return what would turn the given choice into this one, as flags where there are any for it."""
        flags = [f"--model {self.form}"] if self.form != given.form else []
        if self.standardisation != given.standardisation:
            flags.append(self.standardisation.flags)
        if self.activation:
            flags.append(f"{self.activation} in place of ReLU")
        if self.is_bgr:
            flags.append("the channels in the order blue, green, red")
        return " ".join(flags)


def other_choices(given: Choice, loaded: LoadedModel, name: str, dataset: Dataset) -> Iterator[Choice]:
    """Yield each choice that is worth trying in place of the given one, on the data set with this `name`."""
    networks = {given.form: given.network}
    for form in PREACT_FORMS if given.form in PREACT_FORMS else ():
        if form != given.form and PREACT_FORMS[form].get("final_bn") == PREACT_FORMS[given.form].get("final_bn"):
            networks[form] = _target(_in_form(loaded, form), dataset, given.channels)
    usual = [*(USUAL.get(name) or [_measured(dataset)]), *ON_ANY_DATA]
    if given.channels == COLOURS:
        usual.append(IMAGENET)
    others = [each for each in usual if not each.is_close(given.standardisation)]
    for standardisation in (given.standardisation, *others):
        for form, target in networks.items():
            if (form, standardisation) != (given.form, given.standardisation):
                yield Choice(form, target, given.channels, standardisation)
    if loaded.is_published and given.form.startswith((TRANSFORMERS, "timm:")):
        return  # the hub's settings name the network too
    if dataset.info.shape[0] == COLOURS:
        yield replace(given, is_bgr=True)
    if not is_file_reference(given.form):  # the authors' own file has their activation
        yield from (replace(given, activation=activation) for activation in ACTIVATIONS)


def _in_form(loaded: LoadedModel, form: str) -> nn.Module:
    """Return the weights in another form of PreActResNet, which is fitted to the data in the same way."""
    given = unwrapped(loaded.model)
    weights = (given.network if isinstance(given, Adapter) else given).state_dict()
    network = build_network(Model(name=form), loaded.shape, len(weights["linear.bias"]))
    network.load_state_dict(weights)
    if not isinstance(given, Adapter):
        return network
    adapter = copy_model(given)
    adapter.network = network
    return adapter


def _trial_images(dataset: Dataset) -> tuple[Images, str]:
    """Return the images to try other choices on, and the name of their split."""
    has_enough = len(dataset.train) >= min(MIN_IMAGES, len(dataset.test))
    return (dataset.train, "training") if has_enough else (dataset.test, "test")


def _measured(dataset: Dataset) -> Standardisation:
    std, mean = torch.std_mean(to_unit_range(_trial_images(dataset)[0][:MEASURED_IMAGES].pixels), (0, 2, 3))
    return Standardisation(tuple(mean.tolist()), tuple(std.clamp(min=1e-3).tolist()))


def _target(network: nn.Module, dataset: Dataset, channels: int) -> Target:
    example, _ = dataset.test[:2].floats(default_device())
    return Target(network, example.expand(-1, channels, -1, -1))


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
    given, choices, images = _trial(loaded, dataset, data_name)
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


def _trial(loaded: LoadedModel, dataset: Dataset, data_name: str) -> tuple[Choice, list[Choice], Images]:
    """Return how a file was loaded, the other choices, and the images to compare them on."""
    assert isinstance(loaded.origin, CheckpointFile)
    network = unwrapped(loaded.model)
    affordable = int(TRIAL_FLOPS / (1 + forward_flops(network, loaded.shape)))
    images = _trial_images(dataset)[0][: min(max(affordable, MIN_IMAGES), MAX_IMAGES)]
    channels = loaded.shape[0]
    given = Choice(loaded.origin.model, _target(network, dataset, channels), channels, loaded.standardisation)
    return given, list(other_choices(given, loaded, data_name, dataset)), images


def _check_file(
    loaded: LoadedModel, dataset: Dataset, data_name: str, threat: Threat, properties: ModelProperties, size: int
) -> tuple[list[str], list[str]]:
    """Return notes and warnings about how a file of weights was loaded."""
    given, choices, images = _trial(loaded, dataset, data_name)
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
    _, split = _trial_images(dataset)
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
