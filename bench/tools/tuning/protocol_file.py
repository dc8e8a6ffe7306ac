"""Writing the protocol file that holds the winners."""

import json
import os
import re
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from bench.core.errors import BadInput
from bench.core.files import write_text
from bench.core.parsing import flatten_dict, read_toml
from bench.planning.protocol import ROW_PREFIX, LoadedProtocol, is_packaged, resolve_paths
from bench.planning.tuned import SEARCH_PREFIX, TUNING, TuningTable
from bench.records.tuning import TuningBudget

HEADER = "# Written by bench.tune. To change anything, extend this file: the same command writes it again."


def check_out_file(file: Path, protocol: LoadedProtocol, rows: Collection[str], budget: TuningBudget) -> None:
    """Refuse to write `file` if that would lose anything but a part of the same tuning."""
    if file.suffix != ".toml" or file.is_dir():
        raise BadInput(f"--out {file} must be the name of a .toml file, such as tuned.toml")
    if any(folder.exists() and not folder.is_dir() for folder in file.parents):
        raise BadInput(f"{file.parent} is not a folder: choose another --out")
    if not file.exists():
        return
    existing = read_toml(file)
    tuning = existing.pop(TUNING, None)
    if file.resolve() in protocol.files or not isinstance(tuning, dict):
        raise BadInput(f"{file} is a protocol of yours, which would be overwritten: choose another --out")
    if flatten_dict(existing) != _settings(file, protocol):
        raise BadInput(f"{file} has other settings than this command's, which would be lost: choose another --out")
    if dropped := [name for name in tuning.get("rows", {}) if name not in rows]:
        raise BadInput(f"{file} also has winners for {', '.join(dropped)}: add them to --grid, or choose another --out")
    is_judged_alike = (tuning.get("images"), tuning.get("stop_share")) == (budget.images, budget.stop_share)
    if not (is_judged_alike and tuning.get("trials", 0) <= budget.trials):
        raise BadInput(f"{file} has the winners of more trials, or of another rule: choose another --out")


def write_protocol(file: Path, protocol: LoadedProtocol, tuning: TuningTable) -> None:
    """Write a protocol that extends the one which was tuned, with the command's `--set` values and the trials."""
    lines = [HEADER]
    for key, value in _settings(file, protocol).items():
        lines.append(f"{'.'.join(map(_key, key.split('.')))} = {_toml(value)}")
    budget = tuning.model_dump(mode="json", exclude={"rows"}, exclude_none=True)
    lines += ["", f"[{TUNING}]", *_assignments(budget)]
    for name, search in tuning.rows.items():
        fields = search.model_dump(mode="json", exclude={"trials"}, exclude_none=True)
        lines += ["", f"[{TUNING}.rows.{_key(name)}]", *_assignments(fields), "trials = ["]
        for number, trial in enumerate(search.trials, 1):
            remark = "  # the winner" if number == search.winner else ""
            lines.append(f"    {_toml(trial.model_dump(mode='json', exclude_defaults=True))},{remark}")
        lines.append("]")
    file.parent.mkdir(parents=True, exist_ok=True)
    write_text(file, "\n".join(lines) + "\n")


def _settings(file: Path, protocol: LoadedProtocol) -> dict[str, Any]:
    """Return what `file` sets beside the tuning, by dotted key. Paths start from its folder."""
    parent = protocol.files[0]
    values = flatten_dict(protocol.settings.model_dump(mode="json"))
    typed = {key: "none" if values[key] is None else values[key] for key in protocol.typed if key != "tuned"}
    # A value that `resolve_paths` changes is a path.
    anchored = resolve_paths(dict(typed), Path.cwd())
    typed = {key: _relative(anchored[key], value, file.parent) for key, value in typed.items()}
    of_rows = {f"{ROW_PREFIX}{key}": value for key, value in flatten_dict(protocol.row_overrides).items()}
    ranges = {SEARCH_PREFIX + key: value for key, value in protocol.typed_search.items()}
    extends = protocol.name if is_packaged(parent) else _from(file.parent, str(parent))
    return {"extends": extends, **typed, **of_rows, **ranges}


def _relative(anchored: Any, typed: Any, folder: Path) -> Any:
    if isinstance(typed, list):
        return [_relative(*pair, folder) for pair in zip(anchored, typed, strict=True)]
    return typed if anchored == typed else _from(folder, anchored)


def _from(folder: Path, path: str) -> str:
    """Return a path as a file in `folder` must give it."""
    return os.path.join(os.curdir, os.path.relpath(path, folder.resolve()))  # noqa: PTH118 (Path drops the ./)


def _assignments(values: Mapping[str, Any]) -> list[str]:
    return [f"{_key(key)} = {_toml(value)}" for key, value in values.items()]


def _key(key: str) -> str:
    return key if re.fullmatch(r"[\w-]+", key, re.ASCII) else _toml(key)


def _toml(value: Any) -> str:
    """Return a value as TOML, which spells text, numbers and booleans as JSON does."""
    if isinstance(value, Mapping):
        return f"{{ {', '.join(_assignments(value))} }}"
    if isinstance(value, list):
        return f"[{', '.join(map(_toml, value))}]"
    return json.dumps("none" if value is None else value, ensure_ascii=False)
