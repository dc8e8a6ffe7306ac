"""A method's random numbers, on a stream that nothing else draws from."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from torch import Tensor

Shape = Sequence[int]


class RandomSource(Protocol):
    """Fresh tensors, on the run's device and of its floating-point type."""

    def rand(self, shape: Shape) -> Tensor: ...

    def randn(self, shape: Shape) -> Tensor: ...


@dataclass(frozen=True)
class Noise:
    """The random numbers of a method, which it finds in `step.noise` and `setup.noise`.

    Every draw is a new tensor on the run's device. It has the shape of the current batch unless it is given another.
    """

    _source: RandomSource
    _shape: Shape

    def unit(self, shape: Shape | None = None) -> Tensor:
        """Return values that are uniform on [0, 1).

        Args:
            shape: The shape of the result. The default is the batch's, (batch, channels, height, width).
        """
        return self._source.rand(self._shape if shape is None else shape)

    def uniform(self, radius: float, shape: Shape | None = None) -> Tensor:
        """Return values that are uniform on [-radius, radius].

        Args:
            radius: The largest size of a value, at least 0. It is not scaled by eps: `step.eps` fills the ball.
            shape: The shape of the result. The default is the batch's, (batch, channels, height, width).
        """
        return self.unit(shape).mul_(2).sub_(1).mul_(radius)

    def signs(self, size: float, shape: Shape | None = None) -> Tensor:
        """Return values that are each -size or +size, with equal chance.

        Args:
            size: The size of every value, at least 0. It is not scaled by eps.
            shape: The shape of the result. The default is the batch's, (batch, channels, height, width).
        """
        zeros_and_ones = self.unit(shape).ge_(0.5)
        return zeros_and_ones.mul_(2).sub_(1).mul_(size)

    def normal(self, std: float, shape: Shape | None = None) -> Tensor:
        """Return Gaussian values with mean 0.

        Args:
            std: Their standard deviation, at least 0. It is not scaled by eps.
            shape: The shape of the result. The default is the batch's, (batch, channels, height, width).
        """
        return self._source.randn(self._shape if shape is None else shape).mul_(std)
