"""A user's Python file, read together with all of the user's files that it imports or loads.

They are read once. That text is what is hashed and what workers run, so no later edit can come between the two.
"""

import ast
import hashlib
import sys
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cache
from importlib.machinery import ModuleSpec, PathFinder
from importlib.metadata import packages_distributions
from importlib.util import decode_source, resolve_name
from pathlib import Path
from pkgutil import iter_modules

from pydantic import BaseModel

from bench.core.errors import BadInput, error_summary
from bench.core.files import write_text
from bench.core.hashing import extended_digest, syntax_digest, syntax_of

MAX_FILES = 1000
MAX_FILE_BYTES = 5_000_000
# A file such as repository/src/models/net.py imports from the folders above its own.
FOLDERS_ABOVE = 3
# The name of a main file that is in no package, and that none of the others imports.
ANONYMOUS_MAIN = "_main_"
IMPORT_FUNCTIONS = ("import_module", "__import__")
LIBRARY_FOLDERS = {"site-packages", "dist-packages"}
HARNESS_PACKAGES = ("bench", "methods")


class Module(BaseModel):
    file: Path  # for a package without an __init__.py, where that would be
    text: str

    @property
    def is_package(self) -> bool:
        return self.file.name == "__init__.py"

    @property
    def tree(self) -> ast.Module:
        return parse(self.text)

    @property
    def digest(self) -> str:
        """A hash that ignores comments, docstrings and layout."""
        return _digest(self.text)

    def imports(self, own_name: str) -> tuple[str, ...]:
        """Return the full name of every module that it may import, in functions too. PACKAGE.* means any submodule."""
        return _imports(self.text, own_name if self.is_package else own_name.rpartition(".")[0])


def parse(text: str) -> ast.Module:
    """Return a module's syntax. A broken one counts as its text, since it may never be imported."""
    try:
        return ast.parse(text)
    except (SyntaxError, ValueError):
        return ast.Module([ast.Assert(ast.Constant(text))], [])


@cache
def _digest(text: str) -> str:
    return syntax_digest(syntax_of(parse(text)))


@cache
def _imports(text: str, package: str) -> tuple[str, ...]:
    names = [package]
    for node in ast.walk(parse(text)):
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            with suppress(ImportError):  # importing it will say so
                base = resolve_name("." * node.level + (node.module or ""), package)
                names += [f"{base}.{alias.name}" for alias in node.names]
        elif isinstance(node, ast.Call) and node.args and ast.unparse(node.func).endswith(IMPORT_FUNCTIONS):
            names.append(_dynamic_import(node.args[0], package))
    paths = [name.split(".") for name in names if name]
    with_packages = (".".join(parts[:length]) for parts in paths for length in range(1, len(parts) + 1))
    return tuple(dict.fromkeys(with_packages))


class UserCode(BaseModel):
    main: str
    modules: dict[str, Module]  # by the names under which they import each other

    @classmethod
    def read(cls, path: Path) -> "UserCode":
        """Return the code of the file at `path`, or the code that `save` has put there."""
        if not path.is_file() or path.suffix != ".py":
            raise BadInput(f"{path} is not a Python file: check the path")
        path = path.absolute()
        if imports_file(path).exists():
            return cls.read_saved(path)._with_current_paths()
        module = read_module(path)
        main, root = _name_and_root(module)
        modules = {main: module}
        pending = [main]
        while pending:
            importer = pending.pop()
            for name in _with_wildcards(modules[importer].imports(importer), modules):
                is_main_package = name == main.partition(".")[0]
                if name not in modules and (found := _find(name, modules, root, is_main_package)):
                    modules[name] = found
                    pending.append(name)
            if len(modules) > MAX_FILES:
                raise BadInput(f"{path} imports over {MAX_FILES:,} files of yours, the limit: install them with pip")
        # If another file imports the main one, both must mean one module.
        main = next((name for name in reversed(modules) if modules[name].file.resolve() == path.resolve()), main)
        if main != ANONYMOUS_MAIN:
            modules.pop(ANONYMOUS_MAIN, None)
        return cls(main=main, modules=modules)

    @property
    def file(self) -> Path:
        return self.modules[self.main].file

    @property
    def hash(self) -> str:
        """A hash of all its files. It ignores comments, docstrings, layout and paths."""
        others = {name: module.digest for name, module in self.modules.items() if name != self.main}
        return extended_digest(self.modules[self.main].digest, others)

    def save(self, path: Path) -> None:
        """Write the main file at `path`, and any others into one file beside it that names no folder."""
        if len(self.modules) > 1:
            moved = {
                name: Module(file=relative_file(name, module), text=module.text)
                for name, module in self.modules.items()
            }
            write_text(imports_file(path), UserCode(main=self.main, modules=moved).model_dump_json(indent=1))
        write_text(path, self.modules[self.main].text)

    @classmethod
    def read_saved(cls, path: Path) -> "UserCode":
        """Return the code that `save` has put at `path`, without looking for any other."""
        if not imports_file(path).exists():
            return cls(main=ANONYMOUS_MAIN, modules={ANONYMOUS_MAIN: read_module(path)})
        try:
            code = cls.model_validate_json(imports_file(path).read_bytes())
        except ValueError:
            raise BadInput(f"{imports_file(path)} is damaged: the launch command makes it again") from None
        for module in code.modules.values():
            module.file = path.parent / module.file
        code.modules[code.main] = read_module(path)
        return code

    def _with_current_paths(self) -> "UserCode":
        """Point each saved module at the file that Python finds today, if any, so that it finds data beside it."""
        found: dict[str, Module] = {}
        for name in sorted(self.modules.keys() - {self.main}):
            if live := _find(name, found, self.file.parent, False):
                found[name] = live
                self.modules[name].file = live.file
        return self


def imports_file(path: Path) -> Path:
    """Return where the imports of a saved main file are."""
    return path.with_suffix(".imports.json")


def relative_file(name: str, module: Module) -> Path:
    """Return where Python would look for the module, from a folder on its path."""
    path = Path(*name.split("."))
    return path / "__init__.py" if module.is_package else path.with_suffix(".py")


def read_module(file: Path) -> Module:
    """Return a Python file as it is now."""
    if file.stat().st_size > MAX_FILE_BYTES:
        raise BadInput(f"{file} is over {MAX_FILE_BYTES // 10**6} MB, the limit for a Python file: check the path")
    try:
        return Module(file=file, text=decode_source(file.read_bytes()))
    except (SyntaxError, UnicodeDecodeError) as error:
        raise BadInput(f"{file} does not import: {error_summary(error)}. Save it again as UTF-8.") from error


def _dynamic_import(name: ast.expr, package: str) -> str:
    """Return the module that `import_module(name)` loads, or PACKAGE.* if only the start of its name is written."""
    start = name.values[0] if isinstance(name, ast.JoinedStr) and name.values else getattr(name, "left", name)
    if not (isinstance(start, ast.Constant) and isinstance(start.value, str)):
        return ""
    text = start.value if start is name else start.value[: start.value.rfind(".") + 1] + "*"
    return package + text if text.startswith(".") else text


def _with_wildcards(names: Iterable[str], known: dict[str, Module]) -> Iterator[str]:
    for name in names:
        package, _, leaf = name.rpartition(".")
        if leaf != "*":
            yield name
        elif package in known and known[package].is_package:
            yield from (found.name for found in iter_modules([str(known[package].file.parent)], f"{package}."))


def _name_and_root(main: Module) -> tuple[str, Path]:
    """Return the main file's module name, and the folder that this name starts from."""
    file = main.file
    depth = max((node.level for node in ast.walk(main.tree) if isinstance(node, ast.ImportFrom)), default=0)
    if not depth:
        return ANONYMOUS_MAIN, file.parent
    depth = min(depth, len(file.parents) - 1)
    while depth < len(file.parents) - 1 and (file.parents[depth] / "__init__.py").exists():
        depth += 1
    root = file.parents[depth]
    return ".".join(file.relative_to(root).with_suffix("").parts).removesuffix(".__init__"), root


def _find(name: str, known: dict[str, Module], root: Path, root_first: bool) -> Module | None:
    """Return the module if it is the user's. As for any import, what is on Python's path hides what is in `root`."""
    package, _, leaf = name.rpartition(".")
    if package:
        parent = known.get(package)
        spec = PathFinder.find_spec(leaf, [str(parent.file.parent)]) if parent and parent.is_package else None
    elif root_first:
        spec = PathFinder.find_spec(name, [str(root)])
    elif name in sys.stdlib_module_names or name in HARNESS_PACKAGES:
        return None
    else:
        spec = _top_level(name, root)
        if spec and _is_installed(spec, root):
            return None
    if spec is None:
        return None
    if spec.origin is None:
        return Module(file=_location(spec) / "__init__.py", text="")
    return read_module(Path(spec.origin).absolute()) if spec.origin.endswith(".py") else None


def _top_level(name: str, root: Path) -> ModuleSpec | None:
    """Return what a name means on Python's path, in `root`, or failing those in the project that `root` is part of."""
    spec = PathFinder.find_spec(name, [*sys.path, str(root)])
    if spec and spec.origin:
        return spec
    above = root.parents[:FOLDERS_ABOVE]
    # Any folder counts as a package, such as a cache called models. The one that holds the main file comes first.
    own = [str(folder) for folder in above if root.is_relative_to(folder / name)]
    if spec and (not own or _location(spec).parent == root):
        return spec
    return PathFinder.find_spec(name, own or [*map(str, above)])


def _location(spec: ModuleSpec) -> Path:
    """Return a package's folder, or a module's file."""
    return Path(next(iter(spec.submodule_search_locations or [str(spec.origin)]))).absolute()


def _is_installed(spec: ModuleSpec, root: Path) -> bool:
    """Return whether pip put the module there. A project that is worked in counts as the user's, even if installed."""
    folder = _location(spec).parent
    if folder == Path.cwd():
        return False
    if folder.name in LIBRARY_FOLDERS or any(folder.glob("*.dist-info")):
        return True
    return spec.name in _installed_names() and not root.is_relative_to(_location(spec))


@cache
def _installed_names() -> set[str]:
    return set(packages_distributions())


class ModelSource(BaseModel):
    """A user's model: its code, and the files that it loads."""

    code: UserCode
    loaded: dict[Path, str]  # a hash of each file's content

    @classmethod
    def of(cls, code: UserCode, files: set[Path]) -> "ModelSource":
        return cls(code=code, loaded={file: _content_hash(file) for file in sorted(files)})

    @property
    def hash(self) -> str:
        return extended_digest(self.code.hash, sorted(self.loaded.values()))

    def check_unchanged(self) -> None:
        """Raise if a file that the model loads is not what it was at launch."""
        for file, content in self.loaded.items():
            if not file.is_file() or _content_hash(file) != content:
                raise BadInput(
                    f"{file}, which the model loads, has changed since this run was launched: restore it, or launch "
                    "again for new runs"
                )


def _content_hash(file: Path) -> str:
    with file.open("rb") as content:
        return hashlib.file_digest(content, "sha256").hexdigest()[:16]
