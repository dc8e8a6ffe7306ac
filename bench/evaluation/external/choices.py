"""Other ways to run a file of weights: another standardisation, form, activation or order of channels."""

from collections.abc import Callable, Iterator
from contextlib import nullcontext
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from bench.core.config import Model
from bench.core.device import default_device
from bench.core.references import is_file_reference
from bench.data.dataset import Dataset, Images, to_unit_range
from bench.evaluation.attacks.pgd import pgd
from bench.evaluation.target import Target, margin
from bench.models.adapter import Adapter
from bench.models.checkpoints.hub import TRANSFORMERS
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


def _other_choices(given: Choice, loaded: LoadedModel, name: str, dataset: Dataset) -> Iterator[Choice]:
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


def trial_images(dataset: Dataset) -> tuple[Images, str]:
    """Return the images to try other choices on, and the name of their split."""
    has_enough = len(dataset.train) >= min(MIN_IMAGES, len(dataset.test))
    return (dataset.train, "training") if has_enough else (dataset.test, "test")


def _measured(dataset: Dataset) -> Standardisation:
    std, mean = torch.std_mean(to_unit_range(trial_images(dataset)[0][:MEASURED_IMAGES].pixels), (0, 2, 3))
    return Standardisation(tuple(mean.tolist()), tuple(std.clamp(min=1e-3).tolist()))


def _target(network: nn.Module, dataset: Dataset, channels: int) -> Target:
    example, _ = dataset.test[:2].floats(default_device())
    return Target(network, example.expand(-1, channels, -1, -1))


def choices_for(loaded: LoadedModel, dataset: Dataset, data_name: str) -> tuple[Choice, list[Choice], Images]:
    """Return how a file was loaded, the other choices, and the images to compare them on."""
    assert isinstance(loaded.origin, CheckpointFile)
    network = unwrapped(loaded.model)
    affordable = int(TRIAL_FLOPS / (1 + forward_flops(network, loaded.shape)))
    images = trial_images(dataset)[0][: min(max(affordable, MIN_IMAGES), MAX_IMAGES)]
    channels = loaded.shape[0]
    given = Choice(loaded.origin.model, _target(network, dataset, channels), channels, loaded.standardisation)
    return given, list(_other_choices(given, loaded, data_name, dataset)), images
