"""The methods of one plan: the files in `methods/`, installed entry points, and its `--plugin` files."""

import importlib
import pkgutil
import sys
from collections.abc import Collection, Iterable
from importlib.metadata import entry_points
from pathlib import Path
from types import ModuleType

import methods
from bench.core.errors import BadInput
from bench.core.migrate import LATER_BUILT_INS
from bench.plugins.code_hash import code_hash, file_of
from bench.plugins.importer import importing, load, modules_of, read_and_load, refuse_clashes, served_modules
from bench.plugins.sources import UserCode
from methods.core.registry import REGISTERED, Entry

ENTRY_POINT_GROUP = "fatbench.methods"

Registry = dict[str, Entry]

# What each module's first import registered, including through its own imports. A second import runs no code.
_registered_on_import: dict[ModuleType, list[Entry]] = {}


def read_plugins(paths: Iterable[Path]) -> list[UserCode]:
    """Return the code of the `--plugin` files, except those that are in `methods/` or are installed."""
    present = {file_of(entry.method) for entry in load_methods().values()}
    codes = []
    for path in paths:
        if path.resolve() not in present:
            before = len(REGISTERED)
            code = read_and_load(path)
            _plugin_entries(code, before)
            codes.append(code)
    refuse_clashes(codes)
    return codes


def load_methods(plugins: Iterable[UserCode] = ()) -> Registry:
    """Return the methods by `Entry.key`. Nothing of `plugins` reaches the registry of another plan."""
    registry: Registry = {}
    for module in pkgutil.iter_modules(methods.__path__):
        with importing(f"methods/{module.name}.py"):
            _add(registry, _package_entries(f"methods.{module.name}"))
    for entry_point in entry_points(group=ENTRY_POINT_GROUP):
        with importing(f"the entry point {entry_point.value}"):
            _add(registry, _package_entries(entry_point.module))
    for code in plugins:
        _add(registry, _plugin_entries(code, len(REGISTERED)))
    return registry


def is_later_built_in(entry: Entry) -> bool:
    """Return whether this is a packaged method whose name a user's plug-in may also have."""
    # By its own file, since the user's may have been dropped in methods/ too.
    return entry.name in LATER_BUILT_INS and entry.method.__module__ == f"methods.{entry.name.replace('-', '_')}"


def shadows_built_in(entry: Entry) -> bool:
    """Return whether this is a user's method that has the name of a packaged one."""
    return entry.name in LATER_BUILT_INS and not is_later_built_in(entry)


def refuse_unloadable(name: str) -> None:
    """Raise BadInput if this process has registered the method, but workers could not load it."""
    if any(entry.name == name for entry in REGISTERED):
        raise BadInput(
            f"{name} is registered in this process, but workers load only the files that they are given: keep the "
            'class in a file of its own, and name it with --plugin or plugins=["FILE.py"]'
        )


def _package_entries(name: str) -> list[Entry]:
    before = len(REGISTERED)
    module = importlib.import_module(name)
    defining = {entry.method.__module__ for entry in REGISTERED}
    return _entries_of(module, before, {each for each in defining if f"{each}.".startswith(f"{name}.")})


def _plugin_entries(code: UserCode, before: int) -> list[Entry]:
    if entries := _entries_of(load(code), before, modules_of(code)):
        return entries
    raise BadInput(f'{code.file} registers no method: put @register("my-method") above the class')


def _entries_of(module: ModuleType, before: int, own_modules: Collection[str]) -> list[Entry]:
    """Return the methods that a module provides.

    Args:
        module: It has just been imported.
        before: The length of `REGISTERED` before that import.
        own_modules: The names of its modules. Their methods count even if something else imported them first.
    """
    imported = _registered_on_import.setdefault(module, REGISTERED[before:])
    own = [entry for entry in REGISTERED if entry.method.__module__ in own_modules and _is_current(entry.method)]
    # A file that changes sys.path may have been run twice, and its last run counts.
    latest = {(entry.key, entry.method.__module__, entry.method.__name__): entry for entry in (*imported, *own)}
    return list(latest.values())


def _is_current(method: type) -> bool:
    """Return False for a class from an earlier version of a user's file, which has since been imported again."""
    name = method.__module__
    return name in sys.modules and (
        not served_modules(name) or any(value is method for value in vars(sys.modules[name]).values())
    )


def _add(registry: Registry, entries: Iterable[Entry]) -> None:
    for entry in entries:
        existing = registry.get(entry.key, entry)
        # Hashed now, so that an edit made later is not taken for the code that this process runs.
        has_same_code = code_hash(entry.method) == code_hash(existing.method)
        is_same = has_same_code and existing.method.__name__ == entry.method.__name__
        if is_same:
            registry[entry.key] = existing
        elif is_later_built_in(existing):
            registry[entry.key] = entry
        elif not is_later_built_in(entry):
            raise BadInput(
                f"{file_of(entry.method).name}: the name {entry.key!r} is already taken: register it under another"
            )
