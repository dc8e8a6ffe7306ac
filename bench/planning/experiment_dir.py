"""Choosing the experiment's folder: where a protocol's runs go under `--results`."""

import os
import re
from contextlib import suppress
from pathlib import Path

from bench.core.migrate import former_names
from bench.planning.protocol import LoadedProtocol, is_packaged, packaged_protocols
from bench.records.differences import without_hash
from bench.records.run_folder import RunFolder
from bench.records.specs import Spec, slug
from bench.records.storage import Unreadable

# In characters, of up to 4 bytes each.
MAX_NAME_LENGTH = 56


def find_experiment_dir(results: Path, protocol: LoadedProtocol, identity: str) -> Path:
    """Return the protocol's own folder, unless its runs are under the name that its file had before a renaming."""
    own = _own_folder(results, protocol, identity)
    file = protocol.files[0]
    if any_spec(own) or is_packaged(file):
        return own
    for folder in folders_with(results, identity):
        spec = any_spec(folder)
        if spec and spec.protocol not in packaged_protocols() and not file.with_stem(spec.protocol).exists():
            return folder
    return own


def folders_with(results: Path, identity: str) -> list[Path]:
    """Return the experiments' folders whose runs have the `table_id` `identity`."""
    names = sorted(os.listdir(results)) if results.is_dir() else []  # noqa: PTH208 (a sweep has many, so make no paths)
    # A folder with another hash in its name need not be opened.
    folders = [results / name for name in names if identity in name or name == without_hash(name)]
    return [folder for folder in folders if (spec := any_spec(folder)) and spec.table_id == identity]


def _own_folder(results: Path, protocol: LoadedProtocol, identity: str) -> Path:
    """Return NAME, or NAME-HASH if --set changed the recipe or NAME holds runs under other settings."""
    for name in former_names(protocol.name):
        for former in (results / name, results / f"{name}-{identity}"):
            if (spec := any_spec(former)) and spec.table_id == identity:
                return former
    folder = _folder_named(slug(protocol.name), results, protocol, identity)
    if protocol.name.isascii():
        return folder
    # A folder with the name in ASCII stays in use if it holds this protocol's runs.
    if (spec := any_spec(folder)) and spec.protocol == protocol.name:
        return folder
    name = "".join(letter if letter.isprintable() else "_" for letter in protocol.name[:MAX_NAME_LENGTH])
    return _folder_named(re.sub(r"[^A-Za-z0-9.+@=\x80-\U0010ffff-]+", "_", name), results, protocol, identity)


def any_spec(folder: Path) -> Spec | None:
    """Return the spec of any run in an experiment's folder, for the settings that all of them share."""
    for file in folder.glob("runs/*/spec.json"):
        with suppress(Unreadable):
            return RunFolder(file.parent).spec
    return None


def _folder_named(name: str, results: Path, protocol: LoadedProtocol, identity: str) -> Path:
    plain = results / name
    hashed = results / f"{name}-{identity}"
    if existing := any_spec(plain):
        return plain if existing.table_id == identity else hashed
    return hashed if protocol.changed or hashed.exists() else plain
