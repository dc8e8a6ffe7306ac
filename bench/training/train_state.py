"""A run's history, timings and best epoch so far, and reading them back from resume.pt."""

import math
import pickle
import zipfile
from pathlib import Path
from typing import Any, Literal

import torch
from pydantic import BaseModel

from bench.core.precision import Precision
from bench.records.damage import is_whole_archive, rename_damaged
from bench.records.history import Epoch, Validation
from bench.records.run_folder import RunFolder
from bench.records.specs import Slice

Candidate = Literal["network", "average"]
KEYS = {"trainer", "generators", "ledger", "best"}


class TrainState(BaseModel):
    code: str
    precision: Precision
    threads: int
    slices: list[Slice] = []
    history: list[Epoch] = []
    validation_seconds: float = 0
    warmup_seconds: float = 0
    best_epoch: int = 0
    best_accuracy: float = -1
    best_clean: float = -1
    losses: list[float] = []  # this and `logged` cover the current epoch only
    logged: dict[str, list[float]] = {}

    @property
    def train_seconds(self) -> float:
        return sum(part.train_seconds for part in self.slices)

    def add_steps(
        self, losses: list[float], logged: list[tuple[str, float]], seconds: float, *, outside_load: bool
    ) -> None:
        self.losses += losses
        for name, value in logged:
            self.logged.setdefault(name, []).append(value)
        current = self.slices[-1]
        changes = {"train_seconds": current.train_seconds + seconds, "outside_load": outside_load}
        self.slices[-1] = current.model_copy(update=changes)

    def add_peak(self, allocated_bytes: int) -> None:
        current = self.slices[-1]
        self.slices[-1] = current.model_copy(update={"peak_bytes": max(current.peak_bytes or 0, allocated_bytes)})

    def end_epoch(
        self, epoch: int, lr: float, validation: Validation | None, candidate: Candidate | None = None
    ) -> None:
        means = {name: sum(values) / len(values) for name, values in self.logged.items()}
        self.history.append(
            Epoch(
                epoch=epoch,
                loss=sum(self.losses) / len(self.losses),
                lr=lr,
                train_seconds=round(self.train_seconds, 3),
                logged={name: mean if math.isfinite(mean) else None for name, mean in means.items()},
                probed=candidate,
                **(validation._asdict() if validation else {}),
            )
        )
        self.losses = []
        self.logged = {}


def saved_state(run: RunFolder) -> dict[str, Any] | None:
    """Return the run's saved state, on the CPU. A damaged file is renamed, and gives None."""
    if not run.resume_file.exists():
        return None
    state = _load(run)
    if state is None:
        rename_damaged(run.resume_file)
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
            raise  # the file is fine, so the machine failed, as by running out of memory
        return None
    return state if isinstance(state, dict) and state.keys() >= KEYS else None


def _is_intact(file: Path) -> bool:
    """Return whether the file is a torch.save archive with correct checksums."""
    try:
        with zipfile.ZipFile(file) as archive:
            return any(name.endswith("/data.pkl") for name in archive.namelist()) and archive.testzip() is None
    except zipfile.BadZipFile:
        return False
