"""How tight TRADES's bound is (Zhang et al., ICML 2019, Theorem 3.1), on MNIST's 1 against 3 with the hinge loss."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

import torch
from torch import Tensor, nn

from bench.core.cli import print_stderr
from bench.core.config import Train
from bench.core.device import default_device
from bench.core.precision import tf32
from bench.core.seeding import seed_globals
from bench.data.dataset import Dataset, Images
from bench.evaluation.attacks.pgd import ascend
from bench.evaluation.target import Target
from bench.reporting.render.plotting import BLUE, COLUMN_INCHES, VERMILLION, drawing
from bench.reporting.render.table import Cell, Table
from bench.tools.analysis.output import publish
from bench.training.loader import AugmentedBatches
from bench.training.randomness import NoiseSource
from bench.training.trainer import Trainer
from methods import Method, Step
from methods.core.objectives import PLAIN
from methods.core.threat import LinfBall
from methods.trades import START_STD

EPS = 0.1
STEPS = 20
STEP = 0.1  # in units of eps
PUBLISHED_GAP = "0.0059 to 0.0068"


def hinge(margin: Tensor) -> Tensor:
    """Return the hinge loss of each margin, max(0, 1 - margin)."""
    return (1 - margin).relu()


class HingeTRADES(Method):
    """TRADES for a network with one output, whose sign is the class.

    `scale` is the paper's lambda. Without it, the network trains naturally.
    """

    scale: float | None = None

    def loss(self, step: Step) -> Tensor:
        scale = self.scale
        signs = (2 * step.labels - 1)[:, None]
        if scale is None:
            return hinge(signs * step.logits(step.images)).mean()
        images = self._attacked(step, scale)
        clean = step.logits(step.images)
        natural = hinge(signs * clean).mean()
        regulariser = hinge(clean * step.logits(images) / scale).mean()
        return natural + regulariser

    def _attacked(self, step: Step, scale: float) -> Tensor:
        """Return the images after PGD on the regulariser, from a small random start."""
        start = step.images + step.noise.normal(START_STD)
        attacked = step.project(start)
        with torch.no_grad():
            reference = step.logits(step.images, "eval")
            at_start = hinge(reference * step.logits(start, "eval") / scale)
            in_range = hinge(reference * step.logits(attacked, "eval") / scale)
        # Where the hinge is flat there is no gradient, so no step moves the image. That is soon true of most.
        moves = (at_start + in_range).flatten() > 0
        if not moves.any():
            return attacked
        images = start[moves]
        for _ in range(STEPS):
            gradient = step.input_gradient(
                images, "eval", lambda output: hinge(reference[moves] * output / scale).sum()
            )
            images = step.ball.project(images + STEP * step.eps * gradient.sign(), step.images[moves])
        attacked[moves] = images
        return attacked


class TwoLogits(nn.Module):
    """One output as two logits, so that PGD on cross-entropy pushes it towards the other sign."""

    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network

    def forward(self, images: Tensor) -> Tensor:
        output = self.network(images)
        return torch.cat([torch.zeros_like(output), output], 1)


@dataclass(frozen=True)
class Risks:
    """The terms of the bound, each a mean over the test images. Errors are shares, from 0 to 1."""

    natural_error: float
    robust_error: float
    hinge: float
    regulariser: float
    regulariser_label_attack: float  # with x' from an attack on the label, as in the authors' code


@tf32(False)
def risks(network: nn.Module, images: Tensor, labels: Tensor, scale: float) -> Risks:
    """Return the network's errors and losses, clean and under PGD.

    Args:
        network: A model with one output, which is positive for class 1.
        images: The test images, shaped (n, channels, height, width), in [0, 1].
        labels: Their true classes, 0 or 1, shaped (n,).
        scale: The paper's lambda, which divides the regulariser's margin.
    """
    target = Target(TwoLogits(network), images)

    def attacked(away_from: Tensor) -> Tensor:
        """Return the network's output on the images after PGD has pushed them away from these classes."""
        found = ascend(target, images, away_from, LinfBall(EPS), images, STEPS, STEP)
        return target(found)[:, 1]

    clean = target(images)[:, 1]
    signs = 2 * labels - 1
    against_label = attacked(labels)
    # The hinge falls as its argument grows, so the term is largest where f(x') is furthest from the sign of f(x).
    against_itself = attacked((clean > 0).long())
    wrong = signs * clean <= 0
    broken = signs * against_label <= 0
    return Risks(
        natural_error=_mean(wrong),
        robust_error=_mean(wrong | broken),
        hinge=_mean(hinge(signs * clean)),
        regulariser=_mean(hinge(clean * against_itself / scale)),
        regulariser_label_attack=_mean(hinge(clean * against_label / scale)),
    )


def _mean(values: Tensor) -> float:
    return float(values.double().mean())


def tightness(mnist: Dataset, scales: Sequence[float], epochs: int, out: Path) -> None:
    """Train a natural network and one for each lambda in `scales`, and write both sides of the bound into `out`."""
    train = _ones_and_threes(mnist.train)
    images, labels = _ones_and_threes(mnist.test).floats(default_device())
    optimum = risks(_trained(train, None, epochs), images, labels, scale=1)
    table = Table(
        "Tightness of TRADES's bound",
        ["lambda", "Left", "Right", "Right - left", "Right - left, label attack"],
        [
            f"MNIST 1 against 3, eps {EPS}, {epochs} epochs, {len(labels):,} test images, PGD{STEPS}.",
            "Left is robust error minus the best natural error. Right is the excess hinge loss plus the regulariser.",
            f"The optima come from a naturally trained network: error {optimum.natural_error:.4f}, "
            f"hinge loss {optimum.hinge:.4f}.",
            f"Published (Zhang et al., ICML 2019): right - left from {PUBLISHED_GAP}.",
        ],
    )
    numbers = []
    for scale in scales:
        found = risks(_trained(train, scale, epochs), images, labels, scale)
        left = found.robust_error - optimum.natural_error
        excess = found.hinge - optimum.hinge
        right = excess + found.regulariser
        other = excess + found.regulariser_label_attack
        numbers.append({"lambda": scale, "left": left, "right": right, "right_label_attack": other, **asdict(found)})
        cells = [Cell(f"{value:.4f}") for value in (left, right, right - left, other - left)]
        table.rows.append([Cell(f"{scale:g}"), *cells])

    with drawing(out / "tightness", COLUMN_INCHES, 2.2) as figure:
        axes = figure.add_subplot(xlabel="lambda", ylabel="Excess risk", xticks=scales)
        axes.plot(scales, [line["right"] for line in numbers], "s-", color=VERMILLION, ms=3, label="right: the bound")
        axes.plot(scales, [line["left"] for line in numbers], "o-", color=BLUE, ms=3, label="left: robust error")
        axes.axhline(0, color="black", linewidth=0.4)
        figure.legend(loc="outside upper center", ncols=2)
    publish(out / "tightness", table, numbers)


def _ones_and_threes(images: Images) -> Images:
    """Return the images of 1 as class 0 and the images of 3 as class 1."""
    chosen = images[(images.labels == 1) | (images.labels == 3)]
    return Images(chosen.pixels, (chosen.labels == 3).long())


def _trained(images: Images, scale: float | None, epochs: int) -> nn.Module:
    print_stderr("Training the natural network" if scale is None else f"Training with lambda = {scale:g}")
    seed_globals(0)
    device = default_device()
    network = nn.Sequential(
        *(nn.Conv2d(1, 10, 5), nn.MaxPool2d(2), nn.ReLU()),
        *(nn.Conv2d(10, 20, 5), nn.Dropout2d(0.5), nn.MaxPool2d(2), nn.ReLU()),
        *(nn.Flatten(), nn.Linear(320, 50), nn.ReLU(), nn.Dropout(0.5), nn.Linear(50, 1)),
    ).to(device)
    recipe = Train(epochs=epochs, lr=0.01, weight_decay=0, milestones=(), crop_padding=0, flip=False)
    batches = AugmentedBatches(images, recipe, 0, device)
    noise = NoiseSource.seeded(0, device)
    trainer = Trainer(
        network, HingeTRADES(scale=scale), batches, noise, objective=PLAIN, train=recipe, eps=EPS, classes=2
    )
    for _ in range(trainer.length):
        trainer.advance()
        trainer.drain()
    return network
