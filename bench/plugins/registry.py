"""The methods of one plan: the files in `methods/`, installed entry points, and its `--plugin` files."""

import importlib
import pkgutil
import sys
from collections.abc import Callable, Iterable
from functools import partial
from importlib.metadata import entry_points
from pathlib import Path
from types import ModuleType

import methods
from bench.core.errors import BadInput
from bench.core.migrate import LATER_BUILT_INS
from bench.plugins.code_hash import code_hash, file_of
from bench.plugins.importer import importing, load, modules_of, read_and_load, refuse_clashes
from bench.plugins.sources import UserCode
from methods.core.registry import REGISTERED, Entry

ENTRY_POINT_GROUP = "fatbench.methods"

Registry = dict[str, Entry]

# What each module's first import registered, through other modules too. A second import runs no code.
_brought_by: dict[ModuleType, list[Entry]] = {}


def read_plugins(paths: Iterable[Path]) -> list[UserCode]:
    """Return the code of the `--plugin` files, less those that are in `methods/` or are installed."""
    present = {file_of(entry.method) for entry in load_methods().values()}
    codes = []
    for path in paths:
        if path.resolve() not in present:
            known = len(REGISTERED)
            code = read_and_load(path)
            _brought_by.setdefault(load(code), REGISTERED[known:])
            codes.append(code)
    refuse_clashes(codes)
    return codes


def load_methods(plugins: Iterable[UserCode] = ()) -> Registry:
    """Return the methods by name. Nothing of `plugins` reaches the registry of another plan."""
    registry: Registry = {}
    for module in pkgutil.iter_modules(methods.__path__):
        with importing(f"methods/{module.name}.py"):
            _add(registry, _entries(partial(importlib.import_module, f"methods.{module.name}")))
    for entry_point in entry_points(group=ENTRY_POINT_GROUP):
        with importing(f"the entry point {entry_point.value}"):
            _add(registry, _entries(partial(importlib.import_module, entry_point.module)))
    for code in plugins:
        entries = _entries_of(code)
        if not entries:
            raise BadInput(f'{code.file} registers no method: put @register("my-method") above the class')
        _add(registry, entries)
    return registry


def is_later_built_in(entry: Entry) -> bool:
    """Return whether this is a packaged method whose name a user's plug-in may also have."""
    # By its own file, since the user's may have been dropped in methods/ too.
    return entry.name in LATER_BUILT_INS and entry.method.__module__ == f"methods.{entry.name.replace('-', '_')}"


def has_taken_a_name(entry: Entry) -> bool:
    """Return whether this is a user's method in the place of a packaged one."""
    return entry.name in LATER_BUILT_INS and not is_later_built_in(entry)


def refuse_unloadable(name: str) -> None:
    """Say why a method that this process has registered is not one of the plan's."""
    if any(entry.name == name for entry in REGISTERED):
        raise BadInput(
            f"{name} is registered in this process, but workers load only the files that they are given: keep the "
            'class in a file of its own, and name it with --plugin or plugins=["FILE.py"]'
        )


def _entries(import_it: Callable[[], ModuleType]) -> list[Entry]:
    known = len(REGISTERED)
    module = import_it()
    if module not in _brought_by:
        # The user's own script may have imported it first.
        own = [entry for entry in REGISTERED if f"{entry.method.__module__}.".startswith(f"{module.__name__}.")]
        _brought_by[module] = list(dict.fromkeys([*own, *REGISTERED[known:]]))
    return _brought_by[module]


def _entries_of(code: UserCode) -> list[Entry]:
    """Return what a plug-in registers, even in a file that something else has imported before it."""
    brought = _entries(partial(load, code))
    names = modules_of(code)
    modules = [sys.modules[name] for name in names if name in sys.modules]
    defined = {id(value) for module in modules for value in vars(module).values()}
    shared = [entry for entry in REGISTERED if id(entry.method) in defined and entry.method.__module__ in names]
    # A file that changes sys.path may have been run twice, and its last run counts.
    latest = {(entry.name, entry.method.__module__, entry.method.__name__): entry for entry in (*brought, *shared)}
    return list(latest.values())


def _add(registry: Registry, entries: Iterable[Entry]) -> None:
    for entry in entries:
        holder = registry.get(entry.name, entry)
        # Hashed now, so that an edit made later is not taken for the code that this process runs.
        has_same_code = code_hash(entry.method) == code_hash(holder.method)
        is_same = has_same_code and holder.method.__name__ == entry.method.__name__
        if is_same:
            registry[entry.name] = holder
        elif is_later_built_in(holder):
            registry[entry.name] = entry
        elif not is_later_built_in(entry):
            raise BadInput(
                f"{file_of(entry.method).name}: the name {entry.name!r} is already taken: register it under another"
            )
