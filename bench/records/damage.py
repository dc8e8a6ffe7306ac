"""Finding damaged files, from a copy that was cut short for instance, so that their work is done again.

`status` and `run` both use this module, so they agree.
"""

import os
import zipfile
from contextlib import suppress
from pathlib import Path

import safetensors

from bench.core.cli import print_stderr
from bench.core.errors import BadInput
from bench.core.formatting import comma_separated
from bench.plugins.sources import UserCode, imports_file
from bench.records.history import History
from bench.records.method_code import MethodCode
from bench.records.progress import Failure, Progress, Submitted
from bench.records.run_folder import RunFolder
from bench.records.scores import Outcome, Request, Score
from bench.records.specs import Spec, Training
from bench.records.storage import Record, Unreadable

RECORDS: dict[str, type[Record]] = {
    "spec.json": Spec,
    "train.json": Training,
    "method.json": MethodCode,
    "progress.json": Progress,
    "history.json": History,
    "failure.json": Failure,
    "jobs.json": Submitted,
    "requests/[!.]*.json": Request,
    "scores/[!.]*.json": Score,
    "shards/*/[!.]*.json": Outcome,
    "stages/[!.]*.json": Outcome,
}


def damaged_files(run: RunFolder) -> list[Path]:
    """Return the run's files that are there, but cannot be read."""
    damaged = []
    for pattern, kind in RECORDS.items():
        damaged += [file for file in sorted(run.path.glob(pattern)) if not is_readable(kind, file)]
    # Someone else's weights may be unreadable for lack of permission, which is no damage.
    damaged += [file for file in run.weights_files if os.access(file, os.R_OK) and not _is_whole_safetensors(file)]
    with suppress(FileNotFoundError, PermissionError):
        if not is_whole_archive(run.resume_file):
            damaged.append(run.resume_file)
    if run.spec_file.exists() and run.spec_file not in damaged:
        damaged += [file for file in damaged_model_files(run) if file.exists()]
    return damaged


def needs_training_again(run: RunFolder, damaged: list[Path]) -> bool:
    """Return whether the damage has destroyed something that only training again can restore."""
    return run.training_file.exists() and any(file in damaged for file in (run.training_file, *run.weights_files))


def move_damaged_files(run: RunFolder) -> None:
    """Rename each damaged file, and say so. If the run must be trained again, all of it goes to superseded/."""
    damaged = damaged_files(run)
    if needs_training_again(run, damaged):
        # Its scores belong to weights that are about to be replaced.
        names = comma_separated(damaged)
        print_stderr(f"warning: {names} is damaged: the run is moved to superseded/ and trained again")
        run.supersede()
        return
    for file in damaged:
        rename_damaged(file)


def rename_damaged(file: Path) -> None:
    """Rename a damaged file, and say so."""
    print_stderr(f"warning: {file} is damaged: it is renamed to {file.name}.damaged and made again")
    file.replace(file.with_name(f"{file.name}.damaged"))


def damaged_model_files(run: RunFolder) -> list[Path]:
    """Return the files of the run's copy of a user's model, if they do not have the hash that its spec gives."""
    spec = run.spec
    if spec.model_code is None or spec.external:
        return []
    with suppress(BadInput, FileNotFoundError):
        if UserCode.read_saved(run.model_file).hash == spec.model_files:
            return []
    return [run.model_file, imports_file(run.model_file)]


def is_readable(kind: type[Record], file: Path) -> bool:
    """Return whether the file is a whole record of this kind, or is not there."""
    try:
        kind.read(file)
    except Unreadable:
        return False
    return True


def is_whole_archive(file: Path) -> bool:
    """Return whether a file that torch has saved is complete. One that cannot be opened raises OSError."""
    with file.open("rb") as content:
        return zipfile.is_zipfile(content)


def _is_whole_safetensors(file: Path) -> bool:
    """Return whether a safetensors file is whole. Only its header and its length are read."""
    try:
        with safetensors.safe_open(file, "numpy"):
            return True
    except safetensors.SafetensorError:
        return False
