"""Recording the files of weights and settings that the user's code reads."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache, wraps
from pathlib import Path
from typing import Any

from bench.plugins.sources import LIBRARY_FOLDERS

WEIGHTS_SUFFIXES = (".pt", ".pth", ".ckpt", ".bin", ".safetensors", ".npy", ".npz", ".pkl", ".h5")
SETTINGS_SUFFIXES = (".json", ".yaml", ".yml", ".toml", ".ini", ".cfg")

_listeners: list[set[Path]] = []


@contextmanager
def files_opened() -> Iterator[set[Path]]:
    """Yield a set that collects the weights and settings files that are opened for reading."""
    _install_hook()
    _listeners.append(set())
    try:
        yield _listeners[-1]
    finally:
        _listeners.pop()


def _record(name: object, *, holds_weights: bool = False) -> None:
    file = Path(str(name)).absolute()
    suffix = file.suffix.lower()
    is_settings = suffix in SETTINGS_SUFFIXES and ".cache" not in file.parts  # where libraries keep their own
    is_data = holds_weights or suffix in WEIGHTS_SUFFIXES or is_settings
    if is_data and not LIBRARY_FOLDERS & set(file.parts) and file.is_file():
        for files in _listeners:
            files.add(file)


@cache
def _install_hook() -> None:
    """Install the audit hook, once. Python cannot remove it, so it does nothing outside `files_opened`."""

    def on_event(event: str, arguments: tuple[Any, ...]) -> None:
        if _listeners and event == "open" and not arguments[2] & (os.O_WRONLY | os.O_RDWR):
            opener = sys._getframe(1).f_globals.get("__name__")
            _record(arguments[0], holds_weights=opener == "torch.serialization")

    sys.addaudithook(on_event)

    # Safetensors opens its files outside Python, unseen by that hook.
    import safetensors.torch

    safe_open = safetensors.safe_open

    @wraps(safe_open, updated=())
    def recording_open(filename: Any, *arguments: Any, **options: Any) -> Any:
        _record(filename, holds_weights=True)
        return safe_open(filename, *arguments, **options)

    for module in (safetensors, safetensors.torch):
        vars(module)["safe_open"] = recording_open
