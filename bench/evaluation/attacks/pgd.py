"""Projected gradient descent (Madry et al., ICLR 2018). Images are in [0, 1]."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice

import torch
from torch import Tensor

from bench.core.config import Threat
from bench.evaluation.target import Loss, Target, cross_entropy
from methods.core.noise import Noise, Shape
from methods.core.threat import BALLS, Ball, to_pixel_range

# An image that is back where it was this many steps ago has a cycle of 1, 2 or 4 steps, which nearly all cycles have.
PERIOD = 4
# Each new batch size costs a GPU new kernel plans, so images are dropped only this share at a time or more.
MIN_DROPPED_SHARE = 1 / 16


def ball_of(threat: Threat) -> Ball:
    """Return the ball that a threat's settings describe."""
    return BALLS[threat.norm](threat.eps)


def ascend(
    target: Target,
    images: Tensor,
    labels: Tensor,
    ball: Ball,
    start: Tensor,
    steps: int,
    step: float,
    loss: Loss = cross_entropy,
    free: Tensor | None = None,
) -> Tensor:
    """Return the last iterate of projected steepest steps up the loss, shaped as `images`.

    An image whose iterates cycle is dropped early, when the remaining steps would end at its current iterate
    (arXiv 2503.19347).

    Args:
        target: The model.
        images: The centres of the balls, shaped (n, channels, height, width), in [0, 1].
        labels: Their true classes, shaped (n,).
        ball: The threat.
        start: The first iterate, shaped as `images`. It is projected first.
        steps: How many steps to take.
        step: The length of each, in units of eps.
        loss: The loss to maximise.
        free: Which pixels may move, shaped as `images`. The default is all.
    """
    current = ball.project(start, images)
    found = torch.empty_like(current)
    active = torch.arange(len(images), device=images.device)
    earlier = None
    for left in range(steps, 0, -1):
        if left % PERIOD == 0:
            moving = None if earlier is None else (current != earlier).flatten(1).any(1)
            if moving is not None and int((~moving).sum()) >= MIN_DROPPED_SHARE * len(active):
                found[active] = current
                active, current, labels, images = (tensor[moving] for tensor in (active, current, labels, images))
                if not len(active):
                    break
            earlier = current
        gradient = target.loss_gradient(current, labels, loss).nan_to_num_()
        if free is not None:
            gradient *= free[active]
        current = ball.project(current + step * ball.eps * ball.steepest(gradient), images)
    found[active] = current
    return found


@dataclass(frozen=True)
class _DrawnOnCpu:
    """Random numbers that are the same on every device. They get the device and dtype of `like`."""

    generator: torch.Generator
    like: Tensor

    def rand(self, shape: Shape) -> Tensor:
        return torch.rand(shape, generator=self.generator).to(self.like)

    def randn(self, shape: Shape) -> Tensor:
        return torch.randn(shape, generator=self.generator).to(self.like)


def random_starts(images: Tensor, ball: Ball, seed: int) -> Iterator[Tensor]:
    """Yield one random point in each image's ball after another, shaped as `images` and not clipped.

    They are drawn for all images and on the CPU, so that an image's start depends on neither the model nor the device.
    """
    noise = Noise(_DrawnOnCpu(torch.Generator().manual_seed(seed), images), images.shape)
    while True:
        yield images + ball.draw(noise)


def pgd(
    target: Target,
    images: Tensor,
    labels: Tensor,
    ball: Ball,
    seed: int,
    *,
    steps: int,
    restarts: int,
    step: float,
    loss: Loss = cross_entropy,
) -> Tensor:
    """Return, for each image, the end of the first restart that fools the model, or else of the last one.

    A broken image is not attacked again, and one that is wrong when clean is returned as it is. `seed` fixes the
    random starts, and the other arguments are those of `ascend`.
    """
    found = images.clone()
    robust = target.judge(images) == labels
    if target.draws > 1:  # a random model may get the same image right next time
        robust.fill_(True)
    for start in islice(random_starts(images, ball, seed), restarts):
        if not robust.any():
            break
        found[robust] = ascend(target, images[robust], labels[robust], ball, start[robust], steps, step, loss)
        robust[robust.clone()] = target.judge(found[robust]) == labels[robust]
    return found


def bim(target: Target, images: Tensor, labels: Tensor, ball: Ball, _seed: int, *, steps: int, step: float) -> Tensor:
    """Return the end of PGD with no random start (Kurakin et al., 2017). Small steps get further this way."""
    return ascend(target, images, labels, ball, images, steps, step)


def one_step(images: Tensor, gradient: Tensor, ball: Ball) -> Tensor:
    """Return FGSM's images (Goodfellow et al., ICLR 2015), given the gradient of the loss at the clean ones."""
    return to_pixel_range(images + ball.eps * ball.steepest(gradient.nan_to_num()))
