"""Harmless stand-ins for the classes and functions that a pickle names, for torch's allow-list."""

import sys
from collections import OrderedDict
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor


class Inert(list[Any]):
    """Stands in for any class or function that a file names, and only keeps the attributes that it is given."""

    def __init__(self, *_: object) -> None:
        pass

    def __setstate__(self, state: object) -> None:
        if isinstance(state, dict):
            vars(self).update(state)


class _NumpyType:
    """Stands in for a dtype. NumPy's own builders are not called, as they can be made to read any memory."""

    def __init__(self, code: str, *_: object) -> None:
        self.code = code

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.byte_order = state[1]

    def tensor(self, content: Any, shape: tuple[int, ...] = (), order: Literal["C", "F"] = "C") -> Tensor | None:
        """Return the values in `content`, or None if they are not numbers."""
        if self.code[0] not in "biuf":
            return None
        values = np.frombuffer(content, self.byte_order + self.code).reshape(shape, order=order)
        return torch.tensor(values.astype(self.code))


class NumpyArray:
    def __init__(self, *_: object) -> None:
        self.tensor: Tensor | None = None

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        _, shape, dtype, is_fortran, content = state
        self.tensor = dtype.tensor(content, shape, "F" if is_fortran else "C")


def _numpy_scalar(dtype: _NumpyType, content: object) -> Tensor | None:
    return dtype.tensor(content)


class InertMapping:
    """Stands in for any kind of dictionary. Torch's reader fills only the plain kinds."""

    def __new__(cls, *_: object) -> Any:
        return OrderedDict()


class _InertQueue:
    """Stands in for a deque. In torch 2.11 the reader appends only to plain lists."""

    def __new__(cls, *_: object) -> Any:
        return []


def stand_in(name: str, own_classes: type) -> Any:
    """Return what is called in place of something that the file names."""
    package = name.partition(".")[0]
    if package == "numpy":
        builders = {"dtype": _NumpyType, "_reconstruct": NumpyArray, "scalar": _numpy_scalar}
        return builders.get(name.rpartition(".")[2], Inert)
    if name == "collections.deque":
        return _InertQueue
    if name.lower().endswith("dict"):
        return InertMapping
    return Inert if package in (*sys.stdlib_module_names, "torch") else own_classes
