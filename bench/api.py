"""fatbench from Python. This module and `methods.__all__` are the whole public API."""

from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, Literal

import pandas as pd
from torch import nn
from torch.utils.data import Dataset

from bench.core.arguments import MODEL_OR_RUN, TRAINING_DATA, checks_arguments
from bench.core.cli import user_path
from bench.core.config import Eval, Threat
from bench.core.errors import BadInput, unknown_name_error
from bench.core.formatting import format_for_set_flag
from bench.core.limits import MAX_WORKERS
from bench.core.parsing import validate
from bench.core.seeding import fork_all_rngs
from bench.data.torch_datasets import store
from bench.evaluation.external.scores import score_model
from bench.launch.launcher import Options, launch
from bench.models.weights import trained_model
from bench.planning.inputs import check_corruptions
from bench.planning.measurements import plan_measurements
from bench.planning.new_runs import DefaultsChanged, check_new_runs
from bench.planning.plan_warnings import print_plan_warnings
from bench.planning.planner import download_missing, make_plan
from bench.planning.sweep import make_plans
from bench.records.history import Validation
from bench.records.run_folder import RunFolder
from bench.reporting.leaderboard import export, write
from bench.reporting.leaderboard.board import Board
from bench.reporting.model_scores import as_json
from bench.tools.analysis import inputs
from bench.tools.analysis.adversarial import Examples, adversarial_examples, attack_run
from bench.tools.analysis.class_scores import class_scores
from bench.tools.analysis.inputs import LabelledImages
from bench.tools.frames import board_frame, launched_frame
from bench.tools.same_results.keep import keep_unchanged_runs

__all__ = [
    "BadInput",
    "attack",
    "classes",
    "dataset",
    "evaluate",
    "histories",
    "leaderboards",
    "load_model",
    "run",
    "runs",
]


@fork_all_rngs()
@checks_arguments(dataset=TRAINING_DATA)
def run(
    grid: str,
    *,
    protocol: str | Path,
    seeds: Sequence[int] | None = None,
    settings: Mapping[str, object] | None = None,
    sweep: Mapping[str, Sequence[object]] | None = None,
    dataset: str | Path | tuple[Dataset, Dataset] | None = None,
    plugins: Sequence[str | Path] = (),
    data: str | Path = "data",
    results: str | Path = "results",
    workers: int | None = None,
    redo: bool = False,
    same_results: bool = False,
    new_defaults: bool = False,
) -> pd.DataFrame:
    """Train and score on this machine, as `bench.run` does, and return the leaderboard.

    Work that is already in `results` is not done again. A run that fails raises nothing: its row's `status` says so.

    Args:
        grid: The rows, as `--grid` takes them: "all", "table1", or names and patterns joined by commas.
        protocol: The name of a packaged protocol, such as "digits", or the path of a TOML file.
        seeds: Each row is trained once for each of these, from 0 to 2**32 - 1. The default is the protocol's.
        settings: Changes to the protocol by dotted key, as with `--set`: `{"train.epochs": 30}`, for example.
        sweep: Values to try by dotted key, as with `--sweep`: `{"train.lr": [0.1, 0.2]}`. Every combination is run.
        dataset: In place of the protocol's data: a name or a path, as `data.name` takes it, or two torch Datasets as
            (train, test). Those are saved once under `data`, in an .npz file that is named by its content.
        plugins: Python files that register further methods.
        data: The folder that data sets are looked for in and downloaded to.
        results: The folder that runs and tables are written to.
        workers: How many runs train at once. The default is one for each GPU, or for each core without one.
        redo: Whether to train a finished run again if its method's code has changed, or its weights were deleted.
        same_results: Whether to keep the runs of an edited method, if its old and new code agree on a miniature run.
        new_defaults: Whether to train anew where stored runs have the defaults of an earlier release. Without it,
            that raises BadInput, which gives the arguments that go on with those runs.

    Returns:
        The leaderboard, with the columns of its CSV file, indexed by the name of the row. Each swept key is a column.
            Where a sweep gives several leaderboards, they follow each other, and `table` has their names.

    Raises:
        BadInput: An argument cannot be used. The message names the cause and the fix.
    """
    if workers is not None and not 1 <= workers <= MAX_WORKERS:
        raise BadInput(f"workers is {workers}: give a number from 1 to {MAX_WORKERS:,}")
    changes = dict(settings or {})
    sweep = sweep or {}
    if seeds is not None:
        changes["seeds"] = seeds
    if dataset is not None:
        if "data.name" in changes or "data.name" in sweep:
            raise BadInput("both dataset and data.name choose the data: leave one of them out")
        changes["data.name"] = _data_name(dataset, user_path(data))
    assignments = [f"{key}={format_for_set_flag(value)}" for key, value in changes.items()]
    sweeps = [f"{key}={format_for_set_flag([*map(format_for_set_flag, values)])}" for key, values in sweep.items()]
    paths: dict[str, Any] = {
        "plugins": [*map(user_path, plugins)],
        "data": user_path(data),
        "results": user_path(results),
    }
    plan_all = partial(make_plans, partial(make_plan, protocol, grid, **paths), assignments, sweeps)
    plans = plan_all()
    if download_missing(plans):
        plans = plan_all()
    try:
        check_new_runs(plans, new_defaults=new_defaults)
    except DefaultsChanged as change:
        raise BadInput(
            f"{change} To go on with the stored runs, give protocol={change.protocol or str(protocol)!r} and "
            f"settings={dict(settings or {}) | change.settings}. To train new ones, give new_defaults=True."
        ) from None
    print_plan_warnings(*plans)
    if same_results:
        keep_unchanged_runs(plans, redo=redo)
    launch(plans, Options(workers=workers, redo=redo, show=False))
    return launched_frame(plans, list(sweep))


@checks_arguments()
def leaderboards(*results: str | Path) -> dict[str, pd.DataFrame]:
    """Return the leaderboards that are stored in results folders.

    Args:
        *results: The folders to read. The default is "results".

    Returns:
        Each leaderboard by its name. It has the columns of its CSV file, and is indexed by the name of the row.
    """
    return {board.name: board_frame(board) for board in _boards(results)}


@checks_arguments()
def runs(*results: str | Path) -> pd.DataFrame:
    """Return a line for each run that is stored in results folders.

    Args:
        *results: The folders to read. The default is "results".

    Returns:
        `table`, `row`, `title`, `seed` and `run`, which is the folder that `load_model` takes. Each score in percent,
            as in `sa` and `pgd50_10`, with an ending such as `_last` or `_eps16_255` if it is in a leaderboard of its
            own. `train_seconds`, `timed_on`, `cost`, `best_epoch`, `collapse_epoch`, `stopped_early` and `failure`.
            `method`, `variant`, `objective`, and each setting by its key for `--set`, as in `threat.eps` and
            `methods.trades.beta`.
    """
    return pd.DataFrame(export.run_lines(_boards(results)))


@checks_arguments()
def histories(*results: str | Path) -> pd.DataFrame:
    """Return a line for each run and epoch. A run that is still training has its epochs so far.

    Args:
        *results: The folders to read. The default is "results".

    Returns:
        `table`, `row`, `title`, `seed` and `run`, as in `runs`. `epoch`, `loss`, `lr`, and `train_seconds` so far. The
            validation pass's `clean`, `fgsm` and `robust` in percent, `gradient_norm` and `gradient_alignment`, which
            are NaN after an epoch without one. Each value that the method logs, and each setting in which the tables
            differ.
    """
    lines = export.history_lines(_boards(results))
    columns = dict.fromkeys([*export.HISTORY_COLUMNS, *(key for line in lines for key in line)])
    return pd.DataFrame(lines, columns=list(columns)).astype(dict.fromkeys(Validation._fields, float))


@checks_arguments()
def classes(*results: str | Path, data: str | Path = "data") -> pd.DataFrame:
    """Return a line for each run, score and class, from the stored verdict on each image. Nothing is attacked.

    Args:
        *results: The folders to read. The default is "results".
        data: The folder that the runs' data sets are in, for their labels.

    Returns:
        `table`, `row`, `title`, `seed` and `run`, as in `runs`. `score` is named as a column of `runs` is, or is
            "worst" for the worst case that ranks its leaderboard. The class's `label` and `name`, its number of scored
            `images`, and its `accuracy` in percent. A class with no scored image has no line.

    Raises:
        BadInput: The data under `data` is not what the runs were scored on.
    """
    return class_scores(_boards(results), user_path(data))


@fork_all_rngs()
@checks_arguments()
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
@checks_arguments()
def evaluate(
    model: nn.Module,
    *,
    dataset: str | Path | Dataset,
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
        dataset: The name of a known data set, such as "cifar10", the path of an .npz file or a folder of images, or a
            torch Dataset of test images.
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
    fitted = inputs.fit_model(model, dataset, user_path(data), resize, outputs)
    measurements, files = plan_measurements(settings, threat, len(fitted.dataset.test), fitted.logits)
    check_corruptions(fitted.dataset, measurements)
    return as_json(score_model(fitted.model, fitted.dataset, measurements, files, notes=fitted.notes))


@fork_all_rngs(uses_gpu=True)
@checks_arguments(model=MODEL_OR_RUN)
def attack(
    model: nn.Module | str | Path,
    name: str = "pgd20",
    *,
    dataset: str | Path | Dataset | None = None,
    eps: float | str | None = None,
    size: int | None = None,
    data: str | Path = "data",
    checkpoint: Literal["best", "last"] | None = None,
    norm: Literal["linf", "l2"] | None = None,
    resize: int | None = None,
    outputs: Sequence[int] | None = None,
) -> Examples:
    """Attack a model's test images as scoring does, on the GPU if there is one, and return the images.

    Every image is checked to lie in the ball and in [0, 1]. One that is wrong when clean comes back unchanged. An
    attack of several stages, such as "aa" or "margin", gives the image of the stage that broke it. An image that
    resists comes back as the attack left it, which for the stages of AutoAttack is unchanged.

    Args:
        model: A model as `evaluate` takes it, which needs `dataset` and `eps`. Or a run's folder, which brings its
            data and its leaderboard's settings, so that the verdicts are the stored ones on the same kind of device.
        name: One attack, as `eval.attacks` names it. "aa-audited" is an estimate of "aa", and is refused.
        dataset: As in `evaluate`.
        eps: As in `evaluate`. For a run, the default is the radius that it was trained at.
        size: How many of the test images to attack. The default is all, or for a run those that were scored.
        data: The folder that data sets are looked for in and downloaded to.
        checkpoint: Of a run. The default is "best", unless its leaderboards have only "last".
        norm: As in `evaluate`. The default is "linf".
        resize: As in `evaluate`.
        outputs: As in `evaluate`.

    Returns:
        A named tuple of tensors on the CPU, in the order of `api.dataset`. `clean` and `adversarial` are floats in
            [0, 1], shaped (n, channels, height, width). The others are shaped (n,): `labels`, the `predictions` on the
            adversarial images, whether the model is `correct` on the clean image, and whether it is `robust` too.
            `indices` is as in `api.dataset`.

    Raises:
        BadInput: An argument cannot be used, or the model does not fit the data.
    """
    if not isinstance(model, nn.Module):
        for key, value in {"dataset": dataset, "norm": norm, "resize": resize, "outputs": outputs}.items():
            if value is not None:
                raise BadInput(f"a run has its own data and norm: leave out {key}, or attack api.load_model(run)")
        return attack_run(RunFolder(user_path(model)), name, checkpoint, eps, size, user_path(data))
    if checkpoint is not None:
        raise BadInput("checkpoint chooses among a run's weights, and this model is not a run: leave it out")
    if dataset is None or eps is None:
        raise BadInput("a model needs both dataset and eps: give them, or give a run's folder in place of the model")
    settings = validate(Eval, {"size": size})
    threat = validate(Threat, {"norm": norm or "linf", "eps": eps})
    fitted = inputs.fit_model(model, dataset, user_path(data), resize, outputs or ())
    measurement, files = inputs.plan_attack(name, settings, threat, fitted.dataset, fitted.logits)
    return adversarial_examples(fitted.model, fitted.source, fitted.dataset.test, measurement, files)


@fork_all_rngs()
@checks_arguments()
def dataset(
    source: str | Path | Dataset,
    split: Literal["train", "val", "test"] = "test",
    *,
    size: int | None = None,
    data: str | Path = "data",
    resize: int | None = None,
) -> LabelledImages:
    """Return images as they are scored, so that image i belongs to character i of a record's `correct` and `robust`.

    Args:
        source: A run's folder, or a data set as `evaluate` takes it. The user's own data is in one fixed shuffle.
        split: "test" or "train". For a run, "train" is the images that it trained on, and "val" those held out.
        size: How many images to return, from the first. The default is all of them.
        data: The folder that data sets are looked for in and downloaded to.
        resize: For a folder of images, the side of the centre crop, as `data.resize` gives it.

    Returns:
        A named tuple. `images` is floats in [0, 1] shaped (n, channels, height, width), `labels` is shaped (n,), and
            `class_names` has a name for each label, which is its number where no other is known. `indices` has each
            image's index in the user's Dataset or arrays before their shuffle. For a packaged data set it counts along
            the split.

    Raises:
        BadInput: An argument cannot be used, or the data is not that of the run.
    """
    if split not in ("train", "val", "test"):
        raise unknown_name_error("split", split, ["train", "val", "test"])
    return inputs.labelled_images(source, split, validate(Eval, {"size": size}).size, user_path(data), resize)


def _data_name(given: str | Path | Sequence[Dataset], data: Path) -> str | Path:
    """Return the `data.name` of a data set. Two torch Datasets are saved under `data` for that."""
    if not isinstance(given, Sequence) or isinstance(given, str):
        return given
    if len(given) != 2:
        raise BadInput(f"dataset was given a list of {len(given)}, but takes {TRAINING_DATA.words}")
    return store(given[0], given[1], data)


def _boards(results: Sequence[str | Path]) -> list[Board]:
    return write.read([user_path(folder) for folder in results or ["results"]])
