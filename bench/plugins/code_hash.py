"""The hash of a method's code, which tells whether a stored run was trained by today's method."""

import ast
import sys
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from importlib.util import find_spec
from itertools import starmap
from pathlib import Path
from typing import NamedTuple

from bench.core.errors import BadInput
from bench.core.hashing import extended_digest, syntax_digest, syntax_of
from bench.core.migrate import RELEASED_HASHES, SAME_RESULTS_AS
from bench.plugins.importer import served_modules
from bench.plugins.sources import Module, parse, read_module
from methods import Method

# These keywords of `register` change where a method runs and with which settings, not what it computes from them.
UNHASHED_KEYWORDS = ("defaults", "graphs", "norms", "search", "splits")


def code_hash(method: type) -> str:
    """Return a hash of the files that define `method` and its ancestors, and of all that these import.

    Installed packages and `methods/core` are left out. The result is cached, so later edits do not change it.
    """
    return _code_hash(method)


def hashed_modules(method: type) -> dict[str, Module]:
    """Return the modules behind `code_hash` by name, as they were when it was taken."""
    return {source.name: source.module for sources in _sources(method) for source in sources}


@cache
def _code_hash(method: type) -> str:
    main, helpers = ([_as_hashed(source.module.text) for source in sources] for sources in _sources(method))
    today = extended_digest(syntax_digest(*main), sorted(map(syntax_digest, helpers)))
    return RELEASED_HASHES.get(today, today)


@cache
def _sources(method: type) -> tuple[list["_Source"], list["_Source"]]:
    """Return the files of the method and its ancestors, and the others that these import."""
    ancestors = [_source_of(cls) for cls in method.__mro__ if cls not in (Method, object)]
    main = {source.module.file: source for source in ancestors}
    helpers: dict[Path, _Source] = {}
    pending = list(ancestors)
    while pending:
        for source in _imported_by(pending.pop()):
            if source.module.file not in main.keys() | helpers.keys():
                helpers[source.module.file] = source
                pending.append(source)
    return list(main.values()), list(helpers.values())


def file_of(cls: type) -> Path:
    """Return the file in which a class is defined."""
    file = getattr(sys.modules.get(cls.__module__), "__file__", None)
    if file is None:
        raise BadInput(f"{cls.__name__} is not defined in a file, so no worker could load it: move it to one")
    return Path(file).resolve()


class _Source(NamedTuple):
    name: str
    module: Module


def _source_of(cls: type) -> _Source:
    name = cls.__module__
    return _Source(name, served_modules(name).get(name) or read_module(file_of(cls)))


def _imported_by(source: _Source) -> Iterator[_Source]:
    for name in source.module.imports(source.name):
        if found := served_modules(name):
            yield from starmap(_Source, found.items())
        elif name.startswith("methods.") and name.split(".")[1] != "core":
            with suppress(ModuleNotFoundError):  # it names something in a module
                if (spec := find_spec(name)) and spec.origin:
                    yield _Source(name, read_module(Path(spec.origin).resolve()))


@cache  # many methods share a file
def _as_hashed(text: str) -> str:
    """Return the syntax to hash. A packaged method whose edits changed no result is hashed as it was released."""
    module = parse(text)
    for node in ast.walk(module):
        if isinstance(node, ast.Call) and node.keywords and ast.unparse(node.func).endswith("register"):
            node.keywords = [keyword for keyword in node.keywords if keyword.arg not in UNHASHED_KEYWORDS]
    syntax = syntax_of(module)
    earlier = SAME_RESULTS_AS.get(syntax_digest(syntax))
    return syntax_of(ast.parse(earlier.read_bytes())) if earlier else syntax
