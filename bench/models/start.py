"""What a user's factory starts from besides its code: the weights that it loads, and the settings that it reads."""

import hashlib
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import safetensors.torch
from torch import Tensor, nn

from bench.common.hashing import Hashes, digest
from bench.models.zoo import build_model
from bench.schema.records import DataFacts, ModelInputs
from bench.schema.settings import Model
from bench.system.generators import generators_kept, seed_cpu
from bench.usercode.loading import UserFunction, forget
from bench.usercode.sources import UserCode

SETTINGS_SUFFIXES = (".json", ".yaml", ".yml", ".toml", ".ini", ".cfg")
# Tensors this small, such as the means of an image's channels, are written in the code.
MAX_WRITTEN_VALUES = 4

_listeners: list[set[Path]] = []


@dataclass(frozen=True)
class Start:
    code: UserCode
    weights: dict[str, Tensor]  # those that no seed changes, if any of them is more than a constant
    inputs: ModelInputs


def starting_point(settings: Model, facts: DataFacts) -> Start:
    """Return what the factory that `settings` names starts from, as two builds under different seeds show."""
    with generators_kept():
        code = UserFunction.read(settings.name).code
        first, _ = _built(code, settings, facts, seed=1)
        # Libraries read their own files on a first call, so only the second build's count.
        second, files = _built(code, settings, facts, seed=2)
    fixed = {name: tensor for name, tensor in first.items() if name in second and tensor.equal(second[name])}
    if not any(tensor.numel() > MAX_WRITTEN_VALUES and len(tensor.unique()) > 1 for tensor in fixed.values()):
        fixed = {}
    inputs = ModelInputs(
        code=code.hashes.whole,
        weights=_content_hash(safetensors.torch.save(fixed)) if fixed else None,
        settings=digest(sorted(_content_hash(file.read_bytes()) for file in files)) if files else None,
    )
    return Start(code, fixed, inputs)


def model_hashes(start: Start) -> Hashes:
    """Return the hash of the model's main file, and that of all that it is built from."""
    code = start.code.hashes
    loaded = [each for each in (start.inputs.weights, start.inputs.settings) if each]
    return Hashes(code.main, Hashes.of(code.whole, loaded).whole)


def tensors_of(model: nn.Module) -> dict[str, Tensor]:
    """Return the model's weights and all its buffers, by name."""
    named = [*model.named_parameters(), *model.named_buffers()]
    return {name: tensor.detach() for name, tensor in named if not nn.parameter.is_lazy(tensor)}


def _built(code: UserCode, settings: Model, facts: DataFacts, seed: int) -> tuple[dict[str, Tensor], set[Path]]:
    seed_cpu(seed)
    forget(code)  # it may load things as it is imported
    with _settings_files_read() as files:
        model = build_model(settings, facts.shape, facts.classes)
    tensors = {name: tensor.to("cpu", copy=True).contiguous() for name, tensor in tensors_of(model).items()}
    return tensors, {file for file in files if _is_the_user_s(file)}


def _content_hash(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:16]


def _is_the_user_s(file: Path) -> bool:
    is_a_library_s = any(part in ("site-packages", "dist-packages", ".cache") for part in file.parts)
    return file.is_file() and not is_a_library_s and not file.name.endswith(".imports.json")


@contextmanager
def _settings_files_read() -> Iterator[set[Path]]:
    _listen()
    _listeners.append(set())
    try:
        yield _listeners[-1]
    finally:
        _listeners.pop()


@cache
def _listen() -> None:
    """Add the audit hook, once. Python cannot remove one, so it stays, and does nothing unless someone listens."""

    def note(event: str, arguments: tuple[Any, ...]) -> None:
        if _listeners and event == "open":
            file, _, flags = arguments
            if str(file).lower().endswith(SETTINGS_SUFFIXES) and not flags & (os.O_WRONLY | os.O_RDWR):
                _listeners[-1].add(Path(file).absolute())

    sys.addaudithook(note)
