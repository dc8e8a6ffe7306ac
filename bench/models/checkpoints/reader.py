"""Reading any checkpoint as a flat list of what it holds, without running code from its pickle."""

import pickle
import re
import sys
import warnings
import zipfile
from collections import OrderedDict
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import numpy as np
import safetensors.torch
import torch
from torch import Tensor

from bench.core.errors import BadInput, error_summary
from bench.core.failures import raise_if_device_failure

SAVE_AGAIN = "save the weights alone, with torch.save(model.state_dict(), FILE)"
UNPACK = "unpack it, and give the checkpoint that is in it"
# What a file is, by how it starts.
OTHER_FILES = {
    rb"\Z": "is empty: fetch it again",
    rb"(?i)(\xef\xbb\xbf)?\s*<[!?a-z]": "is a web page, which a server sent in place of the weights: fetch it again",
    rb"version https://git-lfs": "is a Git LFS pointer, not the weights themselves: fetch them with git lfs pull",
    rb"\x1f\x8b\x08|BZh\d|\xfd7zXZ|7z\xbc\xaf|Rar!|\x28\xb5\x2f\xfd|(?s:.{257})ustar": f"is an archive: {UNPACK}",
    rb"\x89HDF": f"is an HDF5 file, as Keras writes: port the model to torch, and {SAVE_AGAIN}",
    rb"\x08[\x01-\x1f]\x12": f"is an ONNX model, which gives no gradients: {SAVE_AGAIN}",
    rb"\x93NUMPY": f"is a NumPy array: {SAVE_AGAIN}",
    rb"[\t\n\r -~]+\Z": "is text, not a checkpoint: read it, and fetch the weights again",
}
# What a zip file is, by the name of one of its members.
OTHER_ZIPS = {
    "/constants.pkl": "is a TorchScript program, and stored code is never run: "
    "if you trust it, save its weights with torch.save(torch.jit.load(FILE).state_dict(), NEW_FILE)",
    "/archive_format": f"is a program from torch.export, and stored code is never run: {SAVE_AGAIN}",
    ".npy": f"is a NumPy archive: {SAVE_AGAIN}",
}
SAFETENSORS = rb"(?s).{4}\0{4}\{"
LEGACY_PICKLES = 4  # before torch 1.6, three pickles came ahead of the content
MODULE_PARTS = ("_parameters", "_buffers", "_modules")


class Inert(list[Any]):
    """A placeholder for any class or function that a file names, and only keeps the attributes that it is given."""

    def __init__(self, *_: object) -> None:
        pass

    def __setstate__(self, state: object) -> None:
        if isinstance(state, dict):
            vars(self).update(state)


class _NumpyType:
    """A placeholder for a dtype. NumPy's own builders are not called, as they can be made to read any memory."""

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
    """A placeholder for any kind of dictionary. Torch's reader fills only the plain kinds."""

    def __new__(cls, *_: object) -> Any:
        return OrderedDict()


class _InertQueue:
    """A placeholder for a deque. In torch 2.11 the reader appends only to plain lists."""

    def __new__(cls, *_: object) -> Any:
        return []


def placeholder(name: str, own_classes: type) -> Any:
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


@dataclass(frozen=True)
class CheckpointItem:
    name: str  # the keys and positions that lead to it, joined by dots
    value: Any
    holder: str = ""  # the name of the dictionary, list or network that it is in


def read_entries(path: Path) -> list[CheckpointItem]:
    """Return every tensor, number, string and list of numbers in a safetensors or torch file."""
    if not path.is_file():
        raise BadInput(f"there is no checkpoint {path}: check the path")
    try:
        return list(_entries(_content(path), "", "", {}))
    except BadInput:
        raise
    except pickle.UnpicklingError:
        raise BadInput(f"{path} is not a file of plain weights, and pickled code is never run: {SAVE_AGAIN}") from None
    except Exception as error:
        raise_if_device_failure(error)
        raise BadInput(f"{path} is truncated or not a checkpoint ({error_summary(error)}): fetch it again") from None


def classes_named(path: Path) -> set[str]:
    """Return the full name of each class and function that a checkpoint's pickle names. It must be readable."""
    with path.open("rb") as file:
        start = file.read(512)
    if re.match(SAFETENSORS, start):
        return set()
    return _named_in_zip(path) if start.startswith(b"PK") else _named_in_pickles(path)


def _content(path: Path) -> object:
    with path.open("rb") as file:
        start = file.read(512)
    if re.match(SAFETENSORS, start):
        return safetensors.torch.load_file(path)
    is_zip = start.startswith(b"PK")
    for sign, verdict in OTHER_FILES.items():
        if not is_zip and re.match(sign, start):
            raise BadInput(f"{path} {verdict}")
    named = classes_named(path)
    with suppress(pickle.UnpicklingError):
        return _unpickled(path, named, Inert)
    return _unpickled(path, named, InertMapping)  # a class of the authors' may be a kind of dictionary


def _unpickled(path: Path, named: set[str], own_classes: type) -> object:
    allowed = torch.serialization.safe_globals([(placeholder(name, own_classes), name) for name in named])
    with allowed, warnings.catch_warnings(action="ignore"), path.open("rb") as file:
        return torch.load(file, map_location="cpu", weights_only=True)


def _named_in_zip(path: Path) -> set[str]:
    with zipfile.ZipFile(path) as archive:
        members = archive.namelist()
    for ending, verdict in OTHER_ZIPS.items():
        if any(member.endswith(ending) for member in members):
            raise BadInput(f"{path} {verdict}")
    if not any(member.endswith("/data.pkl") for member in members):
        raise BadInput(f"{path} is a zip archive: {UNPACK}")
    return set(torch.serialization.get_unsafe_globals_in_checkpoint(path))


def _named_in_pickles(path: Path) -> set[str]:
    from torch._weights_only_unpickler import get_globals_in_pkl  # private, so only this feature depends on it

    with path.open("rb") as file:
        if get_globals_in_pkl(file):
            raise pickle.UnpicklingError("torch did not write this pickle")
        return {name for _ in range(LEGACY_PICKLES - 1) for name in get_globals_in_pkl(file)}


def _entries(value: Any, name: str, holder: str, seen: dict[int, object]) -> Iterator[CheckpointItem]:
    if isinstance(value, NumpyArray):
        value = value.tensor
    is_numbers = type(value) in (list, tuple) and all(isinstance(item, int | float) for item in value)
    if is_numbers or isinstance(value, Tensor | int | float | str):
        yield CheckpointItem(name, value, holder)
        return
    children = _children(value)
    if id(value) in seen and not all(isinstance(child, Tensor) for child in children.values()):
        return  # objects may refer to each other in a circle
    seen[id(value)] = value  # kept, so that nothing else is given its id
    for key, child in children.items():
        yield from _entries(child, f"{name}.{key}" if name else str(key), name, seen)


def _children(value: object) -> Mapping[Any, Any]:
    if _is_module(value):
        return _module_state(value)
    if isinstance(value, Mapping) and value:
        return value
    if isinstance(value, list | tuple) and value:
        return dict(enumerate(value))
    return vars(value) if isinstance(value, Inert | OrderedDict) else {}


def _is_module(value: object) -> bool:
    return isinstance(value, Inert | OrderedDict) and all(part in vars(value) for part in MODULE_PARTS)


def _module_state(module: object) -> dict[str, Any]:
    """Return the state dict of a network that was pickled whole. Each layer's other attributes stand apart in it."""
    attributes = vars(module)
    passing = attributes.get("_non_persistent_buffers_set", ())
    buffers = {key: value for key, value in attributes["_buffers"].items() if key not in passing}
    state = {**attributes["_parameters"], **buffers}
    others = (attributes | attributes["_buffers"]).items()
    state["attributes"] = {key: value for key, value in others if key not in (*state, *MODULE_PARTS)}
    for name, layer in attributes["_modules"].items():
        if _is_module(layer):
            state |= {f"{name}.{key}": value for key, value in _module_state(layer).items()}
    return state
