"""Importing the user's code from the text that was read, and saying where in it an error arose.

Its modules keep their own names, so a model, a method and an attack that import one file share it, as in any program.
"""

import importlib
import linecache
import re
import sys
import sysconfig
import traceback
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, redirect_stdout
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType
from typing import Any

from pydantic import BaseModel

from bench.core.errors import BadInput, error_summary, unknown_name_error
from bench.core.failures import raise_if_device_failure
from bench.core.hashing import short_hash
from bench.core.references import split_reference
from bench.plugins.opened_files import files_opened
from bench.plugins.sources import ANONYMOUS_MAIN, LIBRARY_FOLDERS, Module, UserCode, read_module

NON_USER_FOLDERS = (Path(__file__).parent.parent, Path(sysconfig.get_path("stdlib")))
DEVICE_ERROR = re.compile(
    r"no NVIDIA driver|compiled with CUDA|No CUDA GPUs|on a CUDA device|invalid device|torch\.cuda\.\w+Tensor"
    r"|driver on your system|(same|expected|for mps) device|CUDA.? backend"
)
DEVICE_FIX = (
    "The code fixes a device, as .cuda() does, but the harness moves the model itself: keep constants in buffers, "
    "make new tensors on the input's device, and give torch.load map_location='cpu'"
)
MAIN_PREFIX = "fatbench_user_"


def with_location(error: BaseException) -> str:
    """Return the error in one line, with the last line of the user's own code that it came through."""
    own = [frame for frame in traceback.extract_tb(error.__traceback__) if _is_user_file(Path(frame.filename))]
    if not own:
        return error_summary(error)
    frame = own[-1]
    return f"{error_summary(error)}, from `{frame.line}` at line {frame.lineno} of {Path(frame.filename).name}"


def is_about_devices(error: BaseException) -> bool:
    """Return whether the error is caused by a missing device, or by tensors on different devices."""
    return bool(DEVICE_ERROR.search(error_summary(error)))


def _is_user_file(file: Path) -> bool:
    is_library = bool(LIBRARY_FOLDERS & set(file.parts)) or any(map(file.is_relative_to, NON_USER_FOLDERS))
    return file.suffix == ".py" and not is_library


class _Importer(MetaPathFinder, Loader):
    """Serves the modules of all the code that has been loaded, ahead of the files on disk."""

    def __init__(self) -> None:
        self.served: dict[str, Module] = {}
        self.opened: dict[str, set[Path]] = {}  # the data files that each module read as it was imported

    def serve(self, modules: dict[str, Module]) -> None:
        if self not in sys.meta_path:
            sys.meta_path.insert(0, self)
        # A module keeps references to what it has imported, so one stale module makes all of them stale.
        if any(self._text_in_use(name) not in (None, module.text) for name, module in modules.items()):
            for name in self.served.keys() | modules.keys():
                sys.modules.pop(name, None)
            self.served = {}
        self.served |= modules

    def find_spec(self, fullname: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if fullname not in self.served:
            return None
        source = self.served[fullname]
        spec = ModuleSpec(fullname, self, origin=str(source.file))
        spec.has_location = True  # so that paths relative to __file__ work
        if source.is_package:
            spec.submodule_search_locations = [str(source.file.parent)]
        return spec

    def exec_module(self, module: ModuleType) -> None:
        source = self.served[module.__name__]
        file = str(source.file)
        linecache.cache[file] = len(source.text), None, source.text.splitlines(keepends=True), file  # for tracebacks
        with files_opened() as self.opened[module.__name__]:
            exec(compile(source.text, file, "exec"), vars(module))

    def _text_in_use(self, name: str) -> str | None:
        """Return the source of the loaded module of this name. The caller's own script may have imported it."""
        if name in self.served:
            return self.served[name].text
        if name not in sys.modules:
            return None
        file = Path(getattr(sys.modules[name], "__file__", None) or "")
        return read_module(file).text if file.suffix == ".py" and file.exists() else ""


_importer = _Importer()
_registered_sources: dict[Path, UserCode] = {}


class UserFunction(BaseModel):
    code: UserCode
    name: str

    @classmethod
    def read(cls, reference: str) -> "UserFunction":
        """Return the function that FILE.py:NAME stands for, once it is known to import."""
        file, name = split_reference(reference)
        function = cls(code=read_and_load(file), name=name)
        function.load()
        return function

    def load(self) -> Callable[..., Any]:
        callables = {key: value for key, value in vars(load(self.code)).items() if callable(value)}
        if self.name not in callables:
            raise unknown_name_error(f"name in {self.code.file.name}", self.name, callables)
        return callables[self.name]


def read_and_load(path: Path) -> UserCode:
    """Return the code at `path`, having imported it. If that changes `sys.path`, its imports are looked for again."""
    if path in _registered_sources:
        return _registered_sources[path]
    before = list(sys.path)
    importlib.invalidate_caches()
    code = UserCode.read(path)
    try:
        load(code)
    except BadInput:
        if sys.path == before:
            raise
    if sys.path != before:
        code = UserCode.read(path)
        load(code)
    return code


def register_source(path: Path, code: UserCode) -> None:
    """Make `read_and_load(path)` return `code`. Unlike its saved copy at `path`, it has its files' original paths."""
    _registered_sources[path] = code


def load(code: UserCode) -> ModuleType:
    """Return the main module. It is run once, unless other code has since taken the name of one of its files."""
    _importer.serve(modules_of(code))
    with importing(code.file):
        return importlib.import_module(_import_name(code, code.main))


def modules_of(code: UserCode) -> dict[str, Module]:
    """Return the code's modules by their names in `sys.modules`."""
    return {_import_name(code, name): module for name, module in code.modules.items()}


def served_modules(pattern: str) -> dict[str, Module]:
    """Return the loaded user modules that match a name, or PACKAGE.*."""
    package, _, leaf = pattern.rpartition(".")
    served = _importer.served
    if leaf == "*" and package:
        return {name: module for name, module in served.items() if name.rpartition(".")[0] == package}
    return {pattern: served[pattern]} if pattern in served else {}


def opened_on_import(code: UserCode) -> set[Path]:
    """Return the data files that the code read as it was imported."""
    return {file for name in modules_of(code) for file in _importer.opened.get(name, ())}


def refuse_clashes(codes: Iterable[UserCode]) -> None:
    """Refuse code in which one name stands for two different files, since a process can have only one of them."""
    seen: dict[str, Module] = {}
    for code in codes:
        for name, module in modules_of(code).items():
            if seen.setdefault(name, module).text != module.text:
                raise BadInput(f"{seen[name].file} and {module.file} are both imported as {name}: rename one")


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
        if is_about_devices(error):
            cause = f"{with_location(error)}. {DEVICE_FIX}."
        else:
            raise_if_device_failure(error)
            cause = error_summary(error)
        raise BadInput(f"{what} does not import{where}: {cause}") from error


def _import_name(code: UserCode, name: str) -> str:
    if name != ANONYMOUS_MAIN:
        return name
    return MAIN_PREFIX + short_hash(code.modules[name].model_dump(mode="json"), 16)
