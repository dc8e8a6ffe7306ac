"""Square Attack under L2 on images of any size.

The library starts from a grid of tiles whose side is a fifth of the height, and fails if the grid crosses the border.
"""

from pyautoattack.square import SquareAttack
from torch import Tensor
from torch.nn import functional

TILES = 5  # down an image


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
