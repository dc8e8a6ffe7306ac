"""Running the user's code from the text that was read.

Each `UserCode` gets a package of its own, to which its imports of its own files are led. So two plug-ins may each
have a `utils.py`, and an edited file never meets the earlier version of another.
"""

import builtins
import importlib
import linecache
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType
from typing import Any

from pydantic import BaseModel

from bench.common.errors import BadInput, summary, unknown
from bench.common.hashing import digest
from bench.usercode.references import split_reference
from bench.usercode.sources import UserCode

PACKAGE_PREFIX = "fatbench_user_"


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
        """Return the function itself."""
        callables = {key: value for key, value in vars(load(self.code)).items() if callable(value)}
        if self.name not in callables:
            raise unknown(f"name in {self.code.file.name}", self.name, callables)
        return callables[self.name]


def read_and_load(path: Path) -> UserCode:
    """Return the code at `path`, having imported it. If that adds to `sys.path`, the files there are read too."""
    before = list(sys.path)
    importlib.invalidate_caches()
    code = UserCode.read(path)
    load(code)
    return code if sys.path == before else UserCode.read(path)


def load(code: UserCode) -> ModuleType:
    """Return the main module. It is run once in a process."""
    importer = _Importer(code)
    if importer.package not in sys.modules:
        sys.meta_path.insert(0, importer)
    with importing(code.file):
        return importlib.import_module(f"{importer.package}.{code.main}")


def forget(code: UserCode) -> None:
    """Make the next `load` run the code again."""
    prefix = f"{_Importer(code).package}."
    for name in [name for name in sys.modules if name.startswith(prefix)]:
        del sys.modules[name]


def origin_of(module: ModuleType) -> tuple[UserCode, str] | None:
    """Return the code that a module came from and its name there, or None if it is not the user's."""
    loader = getattr(module, "__loader__", None)
    return (loader.code, module.__name__.partition(".")[2]) if isinstance(loader, _Importer) else None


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


class _Importer(MetaPathFinder, Loader):
    def __init__(self, code: UserCode) -> None:
        self.code = code
        self.package = PACKAGE_PREFIX + digest(code.model_dump(mode="json"), 16)

    def find_spec(self, fullname: str, path: object = None, target: object = None) -> ModuleSpec | None:
        package, _, name = fullname.partition(".")
        if fullname == self.package:
            return ModuleSpec(fullname, self, is_package=True)
        if package != self.package or name not in self.code.modules:
            return None
        source = self.code.modules[name]
        spec = ModuleSpec(fullname, self, origin=str(source.file))
        spec.has_location = True  # so that __file__ leads to whatever lies beside the original
        if source.is_package or any(other.startswith(f"{name}.") for other in self.code.modules):
            spec.submodule_search_locations = [str(source.file.parent)]
        return spec

    def exec_module(self, module: ModuleType) -> None:
        if module.__name__ == self.package:
            return
        source = self.code.modules[module.__name__.partition(".")[2]]
        file = str(source.file)
        linecache.cache[file] = len(source.text), None, source.text.splitlines(keepends=True), file  # for tracebacks
        vars(module)["__builtins__"] = vars(builtins) | {"__import__": self._import}
        exec(compile(source.text, file, "exec"), vars(module))

    def _import(self, name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0) -> Any:
        top = name.partition(".")[0]
        if level or top not in self.code.modules:
            return builtins.__import__(name, globals, locals, fromlist, level)
        module = builtins.__import__(f"{self.package}.{name}", globals, locals, fromlist)
        return module if fromlist else sys.modules[f"{self.package}.{top}"]
