"""The ways in which a foreign checkpoint's authors may have run its weights."""

from collections.abc import Callable, Iterator
from contextlib import nullcontext
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from bench.core.config_inputs import Model
from bench.core.device import default_device
from bench.core.references import names_file
from bench.data.dataset import Dataset, Images, to_unit_range
from bench.evaluation.attacks.pgd import pgd
from bench.evaluation.target import Target, margin
from bench.models.checkpoints.loader import Foreign
from bench.models.checkpoints.metadata import Standardisation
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
        """Return whether each image survives a few steps of PGD. Only the standardisation is applied."""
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


def other_choices(given: Choice, foreign: Foreign, name: str, dataset: Dataset, example: Tensor) -> Iterator[Choice]:
    """Yield each choice that is worth trying in place of the given one, on the data set with this `name`."""
    networks = {given.form: given.network}
    weights = unwrapped(foreign.model).state_dict()
    for form in PREACT_FORMS if given.form in PREACT_FORMS else ():
        if form != given.form and PREACT_FORMS[form].get("final_bn") == PREACT_FORMS[given.form].get("final_bn"):
            network = build_network(Model(name=form), foreign.shape, dataset.classes)
            network.load_state_dict(weights)
            networks[form] = Target(network, example)
    usual = [*(USUAL.get(name) or [_measured(dataset)]), *ON_ANY_DATA]
    if given.channels == COLOURS:
        usual.append(IMAGENET)
    others = [each for each in usual if not each.is_close(given.standardisation)]
    for standardisation in (given.standardisation, *others):
        for form, target in networks.items():
            if (form, standardisation) != (given.form, given.standardisation):
                yield Choice(form, target, given.channels, standardisation)
    if dataset.facts.shape[0] == COLOURS:
        yield replace(given, is_bgr=True)
    if not names_file(given.form):  # the authors' own file has their activation
        yield from (replace(given, activation=activation) for activation in ACTIVATIONS)


def _measured(dataset: Dataset) -> Standardisation:
    std, mean = torch.std_mean(to_unit_range(dataset.train[:MEASURED_IMAGES].pixels), (0, 2, 3))
    return Standardisation(tuple(mean.tolist()), tuple(std.clamp(min=1e-3).tolist()))
