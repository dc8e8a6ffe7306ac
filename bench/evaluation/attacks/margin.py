"""A search on the logit margin that spends its steps on the closest pairs of image and wrong class.

A pair's margin is the true logit minus that class's, so an image is broken once one of its margins is below 0. The
search relies on gradients, and is therefore never scored without the test in masking.py.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from bench.evaluation.attacks.pgd import random_starts
from bench.evaluation.target import Target, class_margins, margin
from methods.core.threat import Ball, per_image


@dataclass(frozen=True)
class Stage:
    steps: int
    first_step: float = 2  # in units of eps. Later steps follow a cosine down to 0
    momentum: float = 0
    pairs: float = 0  # how many of the closest pairs it attacks, as a multiple of the robust examples
    from_clean: bool = False  # otherwise from a random point of the ball


UNTARGETED = Stage(steps=5, first_step=1)
# Restarts with and without momentum end in different optima, so they alternate.
CLOSEST_PAIRS = (
    Stage(pairs=5, steps=3, first_step=1, from_clean=True),
    Stage(pairs=1, steps=10, momentum=0.5),
    Stage(pairs=0.5, steps=20),
    Stage(pairs=0.3, steps=30, momentum=0.5),
    Stage(pairs=0.1, steps=30),
    Stage(pairs=0.05, steps=100, momentum=0.5),
)


@torch.no_grad()
def margin_search(target: Target, images: Tensor, labels: Tensor, ball: Ball, seed: int) -> Tensor:
    """Return the point of each image's ball with the lowest margin that the search met, shaped as `images`."""
    search = _Search(target, images, labels, ball)
    search.run(UNTARGETED, search.robust())
    for number, stage in enumerate(CLOSEST_PAIRS):
        owners, classes = search.closest_pairs(stage.pairs)
        if not len(owners):
            break
        own_seed = len(CLOSEST_PAIRS) * seed + number
        starts = None if stage.from_clean else next(random_starts(images[owners], ball, own_seed))
        search.run(stage, owners, classes, starts)
    return search.found


class _Search:
    """The state of a search. Only `robust` waits for the device, and it is called between stages.

    Attributes:
        margins: The lowest margin met for each image and class, shaped (n, classes). It is infinite at the label.
        found: The iterate at which each image had its lowest margin.
    """

    def __init__(self, target: Target, images: Tensor, labels: Tensor, ball: Ball) -> None:
        self.target = target
        self.images = images
        self.labels = labels
        self.ball = ball
        self.found = images.clone()
        self.margins = class_margins(target(images), labels)

    def robust(self) -> Tensor:
        """Return the indices of the images that are not broken yet."""
        return (self.margins.amin(1) >= 0).nonzero().flatten()

    def closest_pairs(self, share: float) -> tuple[Tensor, Tensor]:
        """Return the images and the classes of the pairs of lowest margin, `share` pairs for each robust example."""
        robust = self.robust()
        classes = self.margins.shape[1]
        count = math.ceil(min(share, classes - 1) * len(robust))
        pairs = torch.cartesian_prod(robust, torch.arange(classes, device=robust.device))
        closest = pairs[self.margins[robust].flatten().topk(count, largest=False).indices]
        return closest[:, 0], closest[:, 1]

    def run(self, stage: Stage, owners: Tensor, classes: Tensor | None = None, starts: Tensor | None = None) -> None:
        """Attack the images with the indices `owners`, each toward one of `classes`, or else its closest class."""
        for first in range(0, len(owners), self.target.call_size):
            part = slice(first, first + self.target.call_size)
            start = self.images[owners[part]] if starts is None else starts[part]
            self._descend(stage, owners[part], None if classes is None else classes[part], start)

    def _descend(self, stage: Stage, owners: Tensor, classes: Tensor | None, start: Tensor) -> None:
        centres = self.images[owners]
        labels = self.labels[owners]

        def loss(logits: Tensor, labels: Tensor) -> Tensor:
            if classes is None:
                return margin(logits, labels)
            return logits.gather(1, classes[:, None]).sum() - logits.gather(1, labels[:, None]).sum()

        current = self.ball.project(start, centres)
        direction = torch.zeros_like(current)
        best = current
        lowest = torch.full_like(self.margins[owners], torch.inf)

        def note(logits: Tensor) -> tuple[Tensor, Tensor]:
            margins = class_margins(logits, labels)
            return lowest.minimum(margins), current.where(per_image(margins.amin(1) < lowest.amin(1)), best)

        for step in range(stage.steps):
            logits, gradient = self.target.logits_and_gradient(current, labels, loss)
            lowest, best = note(logits)
            direction = _with_momentum(direction, gradient.nan_to_num_(), stage.momentum)
            length = stage.first_step * self.ball.eps * (1 + math.cos(math.pi * step / stage.steps)) / 2
            current = self.ball.project(current.add(self.ball.steepest(direction), alpha=length), centres)
        self._keep(owners, *note(self.target(current)))

    def _keep(self, owners: Tensor, margins: Tensor, iterates: Tensor) -> None:
        """Record what some pairs' attacks met. An image may own several of the pairs."""
        before = self.margins.amin(1)
        self.margins.scatter_reduce_(0, owners[:, None].expand_as(margins), margins, "amin")
        after = self.margins.amin(1)
        pairs = torch.arange(len(owners), device=owners.device)
        candidates = pairs.where(margins.amin(1) == after[owners], 0)
        lowest_pair = torch.zeros_like(self.labels).scatter_reduce_(0, owners, candidates, "amax")
        has_improved = (after < before)[owners]
        self.found[owners] = iterates[lowest_pair[owners]].where(per_image(has_improved), self.found[owners])


def _with_momentum(direction: Tensor, gradient: Tensor, momentum: float) -> Tensor:
    if not momentum:
        return gradient
    size = gradient.flatten(1).abs().mean(1).clamp_min(torch.finfo(gradient.dtype).tiny)
    return (gradient / per_image(size)).add_(direction, alpha=momentum)
