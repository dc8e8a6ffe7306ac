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
    """Every draw has the shape of the current batch unless it is given another."""

    _source: RandomSource
    _shape: Shape

    def unit(self, shape: Shape | None = None) -> Tensor:
        """Uniform on [0, 1)."""
        return self._source.rand(self._shape if shape is None else shape)

    def uniform(self, radius: float, shape: Shape | None = None) -> Tensor:
        """Uniform on [-radius, radius]."""
        return self.unit(shape).mul_(2).sub_(1).mul_(radius)

    def signs(self, size: float, shape: Shape | None = None) -> Tensor:
        """-size or +size, with equal chance."""
        return self.unit(shape).ge_(0.5).mul_(2).sub_(1).mul_(size)

    def normal(self, std: float, shape: Shape | None = None) -> Tensor:
        """Gaussian, with mean 0."""
        return self._source.randn(self._shape if shape is None else shape).mul_(std)
