"""Importing the user's own Python files: methods, models and attacks."""

import hashlib
import importlib.util
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
from types import ModuleType
from typing import Any

from bench.common.errors import BadInput, summary, unknown

MODULE_PREFIX = "fatbench_user_"


def names_file(name: str) -> bool:
    """Whether a model or an attack is given as FILE.py:NAME."""
    return ".py:" in name or name.endswith(".py")


def split_reference(reference: str) -> tuple[Path, str]:
    file, separator, name = reference.rpartition(".py:")
    if not separator or not name.isidentifier():
        raise BadInput(f"{reference} names no function: write it as FILE.py:NAME")
    return Path(f"{file}.py").expanduser(), name


def without_folder(reference: str) -> str:
    """The reference as a record holds it."""
    if not names_file(reference):
        return reference
    file, name = split_reference(reference)
    return f"{file.name}:{name}"


@contextmanager
def importing(what: object) -> Iterator[None]:
    """Turn whatever goes wrong in the user's module into one line that says where."""
    try:
        with redirect_stdout(sys.stderr):
            yield
    except (Exception, SystemExit) as error:
        frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.name == "<module>"]
        own = [frame for frame in frames if Path(frame.filename).name == Path(str(what)).name]
        where = f" at line {own[-1].lineno}" if own else ""
        raise BadInput(f"{what} does not import{where}: {summary(error)}") from error


def module_name(path: Path) -> str:
    """From the file's content."""
    if not path.is_file() or path.suffix != ".py":
        raise BadInput(f"{path} is not a Python file: check the path")
    return MODULE_PREFIX + hashlib.sha256(path.read_bytes()).hexdigest()[:16]


def import_file(path: Path) -> ModuleType:
    """Import a file once, however many paths lead to the same text."""
    name = module_name(path)
    if name not in sys.modules:
        spec = importlib.util.spec_from_file_location(name, path.absolute())
        assert spec is not None
        module = sys.modules[name] = importlib.util.module_from_spec(spec)
        try:
            with importing(path):
                # Not through the loader, whose bytecode cache can miss an edit made within the same second.
                exec(compile(path.read_bytes(), path.absolute(), "exec"), vars(module))
        except BadInput:
            del sys.modules[name]
            raise
    return sys.modules[name]


def import_function(reference: str) -> Callable[..., Any]:
    file, name = split_reference(reference)
    callables = {key: value for key, value in vars(import_file(file)).items() if callable(value)}
    if name not in callables:
        raise unknown(f"name in {file.name}", name, callables)
    return callables[name]
