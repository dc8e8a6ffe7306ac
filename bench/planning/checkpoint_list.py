"""Reading a TOML file that lists external checkpoints. Its paths start from its own folder."""

import glob
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import NonNegativeInt, PositiveFloat, PositiveInt

from bench.core.errors import BadInput
from bench.core.formatting import format_for_set_flag
from bench.core.limits import MAX_RUNS
from bench.core.parsing import Listed, Settings, flatten_dict, read_toml, validate
from bench.core.references import is_file_reference
from bench.models.checkpoints import hub
from bench.models.checkpoints.reference import ZOO_PREFIX, CheckpointFile, ZooModel
from bench.planning.protocol import find_protocol, resolve_paths


class FileKeys(Settings):
    """The keys that say how to read a file. At the top of the list they hold for all files."""

    model: str | None = None
    mean: Listed[float] = ()
    std: Listed[PositiveFloat] = ()
    weights: str | None = None
    outputs: Listed[NonNegativeInt] = ()
    input_size: PositiveInt | None = None


class Top(FileKeys):
    protocol: str
    set: dict[str, Any] = {}  # noqa: RUF012 (pydantic copies it)
    plugins: Listed[str] = ()
    checkpoint: Any = None  # its sections are checked one by one, so that an error names its own


class Section(FileKeys):
    """One [[checkpoint]]."""

    file: str  # or a folder, a pattern, a hub's name, or robustbench:NAME
    title: str | None = None
    skip: bool = False


@dataclass(frozen=True)
class Item:
    """One checkpoint of a list."""

    label: str  # what a message calls it
    title: str
    origin: CheckpointFile | ZooModel


@dataclass(frozen=True)
class CheckpointList:
    file: Path
    protocol: Path
    assignments: list[str]
    plugins: list[Path]
    items: list[Item]
    problems: list[str]  # of the entries that are not among the items


@dataclass(frozen=True)
class _Match:
    name: str  # an absolute path, a hub's name, or robustbench:NAME
    keys: dict[str, Any]


def read_list(file: Path, zoo_cache: Path) -> CheckpointList:
    """Return what the file lists. A fault in an entry is kept among its problems, and any other raises BadInput."""
    folder = file.absolute().parent
    values = read_toml(file)
    if "protocol" not in values:
        raise BadInput(f'{file} names no protocol: begin it with a line such as protocol = "cifar10"')
    top = validate(Top, values, f"{file}: ")
    sections = [top.checkpoint] if isinstance(top.checkpoint, dict) else top.checkpoint
    if not (sections and isinstance(sections, list) and all(isinstance(section, dict) for section in sections)):
        raise BadInput(f'{file} lists no checkpoints: add [[checkpoint]], and under it file = "FILE, FOLDER or *.pt"')
    matches, problems = _matches(sections, folder)
    if len(matches) > MAX_RUNS:
        raise BadInput(f"{file} lists {len(matches):,} checkpoints, over the limit of {MAX_RUNS:,}: list fewer")
    items = []
    for match in matches:
        label = match.name.removeprefix(f"{folder}{os.sep}")
        title = " ".join(match.keys["title"].split())
        try:
            items.append(Item(label, title, _origin(match, top, folder, zoo_cache)))
        except BadInput as error:
            problems.append(f"{label}: {error}")
    if not (items or problems):
        raise BadInput(f"{file} skips all its checkpoints: remove one skip")
    assignments = [
        f"{key}={format_for_set_flag(value)}" for key, value in resolve_paths(flatten_dict(top.set), folder).items()
    ]
    plugins = [_path(plugin, folder) for plugin in top.plugins]
    return CheckpointList(file, find_protocol(top.protocol, folder), assignments, plugins, items, problems)


def _matches(sections: list[dict[str, Any]], folder: Path) -> tuple[list[_Match], list[str]]:
    """Return the checkpoints that the sections name, and the faults of the sections.

    A section for one file takes that file's place in any folder or pattern, and its keys override theirs.
    """
    grouped: dict[str, dict[str, Any]] = {}
    named = []
    problems = []
    for number, values in enumerate(sections, 1):
        try:
            if "file" not in values:
                raise BadInput('it names no file: add file = "FILE, FOLDER or *.pt"')
            section = validate(Section, values)
            keys = section.model_dump(exclude_unset=True, exclude_none=True)
            if not (files := _group(section, folder)):
                named.append(_single(section, folder, keys))
            for name, title in files.items():
                grouped[name] = {"title": title} | grouped.get(name, {}) | keys
        except BadInput as error:
            problems.append(f"[[checkpoint]] {number}: {error}")
    singled_out = {match.name for match in named}
    matches = [_Match(name, keys) for name, keys in grouped.items() if name not in singled_out]
    for match in named:
        inherited = grouped.get(match.name, {}) | {"skip": False}
        matches.append(_Match(match.name, {"title": _default_title(match.name)} | inherited | match.keys))
    return [match for match in matches if not match.keys.get("skip")], problems


def _single(section: Section, folder: Path, keys: dict[str, Any]) -> _Match:
    is_name = section.file.startswith(ZOO_PREFIX) or hub.is_hub_name(section.file, folder)
    return _Match(section.file if is_name else str(_path(section.file, folder)), keys)


def _group(section: Section, folder: Path) -> dict[str, str]:
    """Return the files of a folder or a pattern with their default titles, or nothing if the section names one."""
    path = _path(section.file, folder)
    if hub.is_hub_folder(path):
        return {}
    if path.is_dir():
        found = hub.weight_files(path)
    elif glob.has_magic(section.file) and not path.exists():
        # Unlike Path.glob, this takes an absolute pattern and passes over hidden files.
        names = glob.glob(str(_path(section.file, Path())), root_dir=folder, recursive=True)  # noqa: PTH207
        found = [folder / name for name in names]
    else:
        return {}
    files = sorted(file for file in found if not file.is_dir())
    if not files:
        raise BadInput(f"there are no checkpoints at {path}: paths start from the list's own folder")
    if section.title is not None:
        raise BadInput(f"{section.file} is not one file, so it takes no title: give each file a section of its own")
    # Not from what the files have in common, or one more file would rename the others' rows.
    root = path if path.is_dir() else next(parent for parent in path.parents if parent.is_dir())
    return {str(file): Path(os.path.relpath(file, root)).with_suffix("").as_posix() for file in files}


def _path(name: str, folder: Path) -> Path:
    return folder / os.path.expanduser(name)  # noqa: PTH111 (Path.expanduser raises for an unknown user)


def _default_title(name: str) -> str:
    path = Path(name)
    if not path.is_absolute():
        return name.removeprefix(ZOO_PREFIX)
    return path.name if path.is_dir() else path.stem


def _origin(match: _Match, top: Top, folder: Path, zoo_cache: Path) -> CheckpointFile | ZooModel:
    if not match.keys["title"].strip():
        raise BadInput("its title is empty: give one, or leave the key out")
    own = {key: value for key, value in match.keys.items() if key in FileKeys.model_fields}
    if match.name.startswith(ZOO_PREFIX):
        if own:
            raise BadInput(f"it comes with its model: leave out {', '.join(own)}")
        return ZooModel(name=match.name.removeprefix(ZOO_PREFIX), cache=zoo_cache.absolute())
    is_hub_name = not Path(match.name).is_absolute()
    keys = top.model_dump(include={"outputs"} if is_hub_name else set(FileKeys.model_fields), exclude_none=True) | own
    if is_file_reference(keys.get("model", "")):
        keys["model"] = str(_path(keys["model"], folder))
    if is_hub_name:
        return hub.checkpoint_at(hub.download(match.name), keys, name=match.name)
    return hub.checkpoint_at(Path(match.name), keys)
