"""Reading the state that a run has saved in order to resume."""

import pickle
import zipfile
from pathlib import Path
from typing import Any

import torch

from bench.records.damage import is_whole_archive, set_aside
from bench.records.run_folder import RunFolder

KEYS = {"trainer", "generators", "ledger", "best"}


def saved_state(run: RunFolder) -> dict[str, Any] | None:
    """Return the run's saved state, on the CPU. A file that does not hold one is set aside, and gives None."""
    if not run.resume_file.exists():
        return None
    state = _load(run)
    if state is None:
        set_aside(run.resume_file)
    return state


def saved_code(run: RunFolder) -> str | None:
    """Return the hash of the method's code that wrote the run's saved state, if there is one."""
    state = _load(run) if run.resume_file.exists() else None
    return state["ledger"]["code"] if state else None


def _load(run: RunFolder) -> dict[str, Any] | None:
    if not is_whole_archive(run.resume_file):
        return None
    try:
        state = torch.load(run.resume_file, "cpu", weights_only=True)
    except pickle.UnpicklingError:
        return None
    except RuntimeError:
        if _is_intact(run.resume_file):
            raise  # the fault is the machine's, such as a lack of memory
        return None
    return state if isinstance(state, dict) and state.keys() >= KEYS else None


def _is_intact(file: Path) -> bool:
    """Return whether the file is an archive of torch's in which every checksum is right."""
    try:
        with zipfile.ZipFile(file) as archive:
            return any(name.endswith("/data.pkl") for name in archive.namelist()) and archive.testzip() is None
    except zipfile.BadZipFile:
        return False
