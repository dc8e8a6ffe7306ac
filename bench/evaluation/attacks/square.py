"""Square Attack (Andriushchenko et al., ECCV 2020) from pyautoattack: on images of any size, and cut short.

Under L2 the library starts from a grid of tiles whose side is a fifth of the height, and fails if that crosses the
border.
"""

from collections.abc import Callable
from dataclasses import dataclass

from pyautoattack.square import SquareAttack
from torch import Tensor
from torch.nn import functional

from bench.core.config import LIBRARY_NORMS
from methods.core.threat import Ball

TILES = 5  # down an image


@dataclass(frozen=True)
class ShortSquare:
    """The first queries of AutoAttack's Square. It returns its best point for every image, broken or not."""

    queries: int

    def __call__(
        self, model: Callable[[Tensor], Tensor], images: Tensor, labels: Tensor, ball: Ball, _seed: int
    ) -> Tensor:
        attack = SquareAttack(model, LIBRARY_NORMS[ball.norm], self.queries, ball.eps, resc_schedule=False)
        attack.init_hyperparam(images)
        return fitted_square(attack, images).attack_single_run(images, labels)[1]


def fitted_square(attack: SquareAttack, images: Tensor) -> SquareAttack:
    """Return the attack, or its padded form if it would fail on images of this size."""
    height, width = images.shape[2:]
    return PaddedSquare(attack, height) if attack.norm == "L2" and not tiles_fit(height, width) else attack


def tiles_fit(height: int, width: int) -> bool:
    """Return whether the library's own attack runs under L2 on images of this size."""
    side = height // TILES
    if side == 0:
        return False
    offset = height % TILES // 2
    return side == 1 or width < side or offset <= min(height % side, width % side)


class PaddedSquare(SquareAttack):
    """The same search, on images that are padded below to a height at which the tiles always fit.

    The model never sees the padding, and no part of eps is spent on it.
    """

    def __init__(self, attack: SquareAttack, height: int) -> None:
        self.__dict__.update(vars(attack))
        self._height = height

    def attack_single_run(self, x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
        queries, found = super().attack_single_run(self._padded(x), y)
        return queries, self._cropped(found)

    def margin_and_loss(self, x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
        return super().margin_and_loss(self._cropped(x), y)

    def normalize(self, x: Tensor) -> Tensor:
        return self._padded(super().normalize(self._cropped(x)))

    def _padded(self, images: Tensor) -> Tensor:
        return functional.pad(images, (0, 0, 0, -self._height % TILES))

    def _cropped(self, images: Tensor) -> Tensor:
        return images[:, :, : self._height].contiguous()
