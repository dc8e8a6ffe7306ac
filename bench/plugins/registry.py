"""Loading methods: the files in `methods/`, installed entry points, and `--plugin` files."""

import importlib
import pkgutil
import sys
from collections.abc import Iterable
from importlib.metadata import entry_points
from pathlib import Path

import methods
from bench.common.errors import BadInput
from bench.common.hashing import code_digest
from bench.common.usercode import MODULE_PREFIX, import_file, importing, module_name
from methods.core.registry import REGISTRY, Entry

ENTRY_POINT_GROUP = "fatbench.methods"

_code_hashes: dict[str, str] = {}


def load_methods(plugins: Iterable[Path] = ()) -> dict[str, Entry]:
    for module in pkgutil.iter_modules(methods.__path__):
        with importing(f"methods/{module.name}.py"):
            importlib.import_module(f"methods.{module.name}")
    for entry_point in entry_points(group=ENTRY_POINT_GROUP):
        with importing(f"the entry point {entry_point.value}"):
            entry_point.load()
    for path in plugins:
        _load_file(path)
    # Hashed now, so that an edit made later is not taken for the code that this process runs.
    for name in REGISTRY.keys() - _code_hashes.keys():
        _code_hashes[name] = code_digest(*_own_files(REGISTRY[name].method))
    return REGISTRY


def _load_file(path: Path) -> None:
    known = {name: entry.method for name, entry in REGISTRY.items() if _file_of(entry.method) == path.resolve()}
    if any(not method.__module__.startswith(MODULE_PREFIX) for method in known.values()):
        return  # it is in `methods/`, or installed
    for name, method in known.items():
        if method.__module__ != module_name(path):  # edited since, as happens between the cells of a notebook
            del REGISTRY[name]
            _code_hashes.pop(name, None)
            sys.modules.pop(method.__module__, None)
    module = import_file(path).__name__
    if not any(entry.method.__module__ == module for entry in REGISTRY.values()):
        raise BadInput(f'{path} registers no method: put @register("my-method") above the class')


def code_hash(method: str) -> str:
    """A hash of the files that define a method and the methods that it inherits from."""
    return _code_hashes[method]


def _own_files(method: type) -> list[Path]:
    ancestors = [cls for cls in method.__mro__ if cls not in (methods.Method, object)]
    return list(dict.fromkeys(map(_file_of, ancestors)))


def _file_of(cls: type) -> Path:
    file = getattr(sys.modules[cls.__module__], "__file__", None)
    if file is None:
        raise BadInput(f"{cls.__name__} is not defined in a file, so no worker could load it: move it to one")
    return Path(file).resolve()
