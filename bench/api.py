"""fatbench from Python. This module and `methods.__all__` are the whole public API."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

import pandas as pd
from torch import nn

from bench.checkpoints.scores import as_json, score_model
from bench.common.console import user_path
from bench.common.errors import BadInput
from bench.common.validation import validate
from bench.data.sources import Source
from bench.launch.grid import Options, launch
from bench.leaderboard import export, publish
from bench.leaderboard.board import Board
from bench.models.execution import frozen_copy
from bench.models.weights import trained_model
from bench.models.zoo import check_model
from bench.plan.caveats import warn_of_caveats
from bench.plan.measurements import plan_measurements
from bench.plan.planner import make_plan, with_data
from bench.schema.settings import Eval, Threat
from bench.store.runs import RunFolder
from bench.system.generators import generators_kept

__all__ = ["BadInput", "evaluate", "leaderboards", "load_model", "run"]


@generators_kept()
def run(
    grid: str,
    *,
    protocol: str | Path,
    seeds: Sequence[int] | None = None,
    settings: Mapping[str, object] | None = None,
    plugins: Sequence[str | Path] = (),
    data: str | Path = "data",
    results: str | Path = "results",
    redo: bool = False,
) -> pd.DataFrame:
    """Train and score on this machine, as `bench.run` does, and return the leaderboard. `settings` is `--set`.

    A run that fails raises nothing: its row's `status` says so.
    """
    changes = {**(settings or {}), **({} if seeds is None else {"seeds": list(seeds)})}
    assignments = [f"{key}={_typed(value)}" for key, value in changes.items()]
    paths: dict[str, Any] = {
        "plugins": [*map(user_path, plugins)],
        "data": user_path(data),
        "results": user_path(results),
    }
    plan = with_data(lambda: make_plan(protocol, grid, assignments=assignments, **paths))
    warn_of_caveats(plan)
    launch(plan, Options(redo=redo, show=False))
    return _frame(publish.board_of(plan.table, plan.measurements[0]))


def leaderboards(*results: str | Path) -> dict[str, pd.DataFrame]:
    """The leaderboards in results folders, by name. Each has the columns of its CSV file, indexed by row."""
    return {board.name: _frame(board) for board in publish.read([*map(user_path, results or ["results"])])}


@generators_kept()
def load_model(run: str | Path, checkpoint: Literal["best", "last"] = "best") -> nn.Module:
    """A run's model, on the CPU and in eval mode. It takes images in [0, 1]."""
    return trained_model(RunFolder(user_path(run)), checkpoint)


@generators_kept(uses_gpu=True)
def evaluate(
    model: nn.Module,
    *,
    dataset: str | Path,
    eps: float | str,
    attacks: Sequence[str] = Eval().attacks,
    size: int | None = None,
    data: str | Path = "data",
) -> dict[str, Any]:
    """Score a model that takes images in [0, 1]. Returns what `bench.evaluate --json` prints."""
    settings, radius = validate(Eval, {"attacks": attacks, "size": size}), validate(Threat, {"eps": eps}).eps
    source = Source.find(str(dataset), user_path(data))
    source.fetch()
    loaded = source.load()
    model = frozen_copy(model).cpu()
    check_model(model, "the model", loaded.facts.shape, loaded.classes)
    measurements, files = plan_measurements(settings, radius, len(loaded.test), loaded.classes)
    return as_json(score_model(model, loaded, measurements, files))


def _typed(value: object) -> str:
    if isinstance(value, list | tuple):
        return ",".join(map(str, value))
    return "none" if value is None else str(value)


def _frame(board: Board) -> pd.DataFrame:
    return pd.DataFrame(export.lines(board)).set_index("row")
