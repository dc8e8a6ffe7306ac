"""fatbench from Python. This module and `methods.__all__` are the whole public API."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

import pandas as pd
from torch import nn

from bench.core.arguments import checks_arguments
from bench.core.cli import user_path
from bench.core.config import Data, Eval, Threat
from bench.core.errors import BadInput, unknown_name_error
from bench.core.formatting import format_for_set_flag
from bench.core.parsing import validate
from bench.core.seeding import fork_all_rngs
from bench.data.sources import DataSource
from bench.evaluation.external.scores import score_model
from bench.launch.launcher import Options, launch
from bench.models.adapter import adapt
from bench.models.execution import frozen_copy
from bench.models.weights import trained_model
from bench.models.zoo import check_model, with_preprocessing
from bench.planning.inputs import check_corruptions
from bench.planning.measurements import plan_measurements
from bench.planning.new_runs import DefaultsChanged, check_new_runs
from bench.planning.plan_warnings import print_plan_warnings
from bench.planning.planner import make_plan, with_data
from bench.records.history import Validation
from bench.records.run_folder import RunFolder
from bench.reporting.leaderboard import export, write
from bench.reporting.leaderboard.board import Board
from bench.reporting.model_scores import as_json

__all__ = ["BadInput", "evaluate", "histories", "leaderboards", "load_model", "run", "runs"]


@fork_all_rngs()
@checks_arguments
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
    new_defaults: bool = False,
) -> pd.DataFrame:
    """Train and score on this machine, as `bench.run` does, and return the leaderboard.

    Work that is already in `results` is not done again. A run that fails raises nothing: its row's `status` says so.

    Args:
        grid: The rows, as `--grid` takes them: "all", "table1", or names and patterns joined by commas.
        protocol: The name of a packaged protocol, such as "digits", or the path of a TOML file.
        seeds: Each row is trained once for each of these, from 0 to 2**32 - 1. The default is the protocol's.
        settings: Changes to the protocol by dotted key, as with `--set`: `{"train.epochs": 30}`, for example.
        plugins: Python files that register further methods.
        data: The folder that data sets are looked for in and downloaded to.
        results: The folder that runs and tables are written to.
        redo: Whether to train a finished run again if its method's code has changed, or its weights were deleted.
        new_defaults: Whether to train anew where stored runs have the defaults of an earlier release. Without it,
            that raises BadInput, which gives the arguments that go on with those runs.

    Returns:
        The leaderboard, with the columns of its CSV file, indexed by the name of the row.

    Raises:
        BadInput: An argument cannot be used. The message names the cause and the fix.
    """
    changes = dict(settings or {})
    if seeds is not None:
        changes["seeds"] = list(seeds)
    assignments = [f"{key}={format_for_set_flag(value)}" for key, value in changes.items()]
    paths: dict[str, Any] = {
        "plugins": [*map(user_path, plugins)],
        "data": user_path(data),
        "results": user_path(results),
    }
    plan = with_data(lambda: make_plan(protocol, grid, assignments=assignments, **paths))
    try:
        check_new_runs([plan], new_defaults=new_defaults)
    except DefaultsChanged as change:
        raise BadInput(
            f"{change} To go on with the stored runs, give protocol={change.protocol or str(protocol)!r} and "
            f"settings={dict(settings or {}) | change.settings}. To train new ones, give new_defaults=True."
        ) from None
    print_plan_warnings(plan)
    launch([plan], Options(redo=redo, show=False))
    return _frame(write.board_of(plan.experiment_dir, plan.measurements[0]))


@checks_arguments
def leaderboards(*results: str | Path) -> dict[str, pd.DataFrame]:
    """Return the leaderboards that are stored in results folders.

    Args:
        *results: The folders to read. The default is "results".

    Returns:
        Each leaderboard by its name. It has the columns of its CSV file, and is indexed by the name of the row.
    """
    return {board.name: _frame(board) for board in _boards(results)}


@checks_arguments
def runs(*results: str | Path) -> pd.DataFrame:
    """Return a line for each run that is stored in results folders.

    Args:
        *results: The folders to read. The default is "results".

    Returns:
        `table`, `row`, `title`, `seed` and `run`, which is the folder that `load_model` takes. Each score in percent,
        as in `sa` and `pgd50_10`, with an ending such as `_last` or `_eps16_255` if it is in a leaderboard of its own.
        `train_seconds`, `timed_on`, `cost`, `best_epoch`, `overfitting_epoch`, `stopped_early` and `failure`. `method`,
        `variant`, `objective`, and each setting by its key for `--set`, as in `threat.eps` and `methods.trades.beta`.
    """
    return pd.DataFrame(export.run_lines(_boards(results)))


@checks_arguments
def histories(*results: str | Path) -> pd.DataFrame:
    """Return a line for each run and epoch. A run that is still training has its epochs so far.

    Args:
        *results: The folders to read. The default is "results".

    Returns:
        `table`, `row`, `title`, `seed` and `run`, as in `runs`. `epoch`, `loss`, `lr`, and `train_seconds` so far. The
        validation pass's `clean`, `fgsm` and `robust` in percent, `gradient_norm` and `gradient_alignment`, which are
        NaN after an epoch without one. Each value that the method logs, and each setting in which the tables differ.
    """
    lines = export.history_lines(_boards(results))
    columns = dict.fromkeys([*export.HISTORY_COLUMNS, *(key for line in lines for key in line)])
    return pd.DataFrame(lines, columns=list(columns)).astype(dict.fromkeys(Validation._fields, float))


@fork_all_rngs()
@checks_arguments
def load_model(run: str | Path, checkpoint: Literal["best", "last"] = "best") -> nn.Module:
    """Return a run's trained model, on the CPU and in eval mode.

    Args:
        run: The run's folder, RESULTS/TABLE/runs/RUN.
        checkpoint: "best" for the weights that the protocol's selection rule chose, or "last" for the final ones.

    Returns:
        A model that takes images shaped (n, channels, height, width) in [0, 1], and gives logits shaped (n, classes).

    Raises:
        BadInput: The folder is not a run, or its weights are missing or damaged.
    """
    if checkpoint not in ("best", "last"):
        raise unknown_name_error("checkpoint", checkpoint, ["best", "last"])
    return trained_model(RunFolder(user_path(run)), checkpoint)


@fork_all_rngs(uses_gpu=True)
@checks_arguments
def evaluate(
    model: nn.Module,
    *,
    dataset: str | Path,
    eps: float | str,
    attacks: Sequence[str] = Eval().attacks,
    size: int | None = None,
    data: str | Path = "data",
    norm: Literal["linf", "l2"] = "linf",
    resize: int | None = None,
    outputs: Sequence[int] = (),
) -> dict[str, Any]:
    """Score a model on the test images of a data set, on the GPU if there is one.

    Args:
        model: It takes images shaped (n, channels, height, width) in [0, 1], and gives logits shaped (n, classes).
            It may have more outputs than the data has classes, or one logit for two. It is copied, and left as it is.
        dataset: The name of a known data set, such as "cifar10", or the path of an .npz file or a folder of images.
        eps: The radius in pixel units, where images are in [0, 1]: a number, or a fraction such as "8/255".
        attacks: The attacks, as `eval.attacks` names them. Clean accuracy is always measured too.
        size: How many of the test images to score, at least 1. The default is all of them.
        data: The folder that data sets are looked for in and downloaded to.
        norm: The norm in which `eps` is measured.
        resize: For a folder of images, the side of the centre crop to score, as `data.resize` gives it.
        outputs: The output of each of the data's classes, counted from 0, where their names do not show it.

    Returns:
        What `bench.evaluate --json` prints. Accuracies are in percent: "sa" is the clean one, each attack has its own
        key, such as "pgd50_10", and "worst" counts the images that are robust to every attack. "alarms" lists the
        warnings.

    Raises:
        BadInput: An argument cannot be used, or the model does not fit the data.
    """
    settings = validate(Eval, {"attacks": attacks, "size": size})
    threat = validate(Threat, {"norm": norm, "eps": eps})
    source = DataSource.find(str(dataset), user_path(data), validate(Data, {"resize": resize}).resize)
    source.fetch()
    loaded = source.load()
    shape = loaded.info.shape
    network, logits, notes = adapt(
        frozen_copy(model).cpu(), shape, loaded.classes, loaded.class_names or (), given=outputs
    )
    model = with_preprocessing(network, shape)
    check_model(model, "the model", shape, logits)
    measurements, files = plan_measurements(settings, threat, len(loaded.test), logits)
    check_corruptions(loaded, measurements)
    return as_json(score_model(model, loaded, measurements, files, notes=notes))


def _boards(results: Sequence[str | Path]) -> list[Board]:
    return write.read([user_path(folder) for folder in results or ["results"]])


def _frame(board: Board) -> pd.DataFrame:
    return pd.DataFrame(export.lines(board)).set_index("row")
