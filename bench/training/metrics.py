"""Logging a run: each epoch to stderr, its history file and TensorBoard, which also gets its settings and scores."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from importlib.util import find_spec
from typing import Any

from bench.core.cli import print_stderr
from bench.core.config import OFFICIAL
from bench.core.formatting import format_value
from bench.core.parsing import flatten_dict
from bench.records.columns import DIAGNOSTICS, column_key, is_attack
from bench.records.history import Epoch, History
from bench.records.run_folder import RunFolder, leaderboard_name
from bench.records.score_warnings import worst_accuracy
from bench.records.scores import Measurement
from bench.records.specs import Spec


def open_logs(run: RunFolder, history: Sequence[Epoch]) -> AbstractContextManager[Any]:
    """Reset the logs to `history`, which drops epochs that a kill has lost. The context gives TensorBoard's writer."""
    History(epochs=list(history)).write(run.history_file, durable=False)
    if not find_spec("tensorboard"):
        return nullcontext()
    for earlier in run.tensorboard_folder.glob("events.*"):
        earlier.unlink()
    writer = _open_writer(run)
    for epoch in history:
        _add_scalars(writer, epoch)
    return writer


def log_epoch(run: RunFolder, history: Sequence[Epoch], epochs: int, writer: Any) -> None:
    """Log the last epoch of `history`, out of `epochs`. `writer` is from `open_logs`, and None without TensorBoard."""
    epoch = history[-1]
    History(epochs=list(history)).write(run.history_file, durable=False)
    print_stderr(f"{run.spec.label}: epoch {epoch.epoch}/{epochs}: {_summary(epoch)}")
    if run.spec.row.overfitting_epoch(history) == epoch.epoch:
        print_stderr(f"warning: {run.spec.label} has overfit catastrophically at epoch {epoch.epoch}")
    if writer:
        _add_scalars(writer, epoch)


def log_scores(run: RunFolder, measurements: Sequence[Measurement]) -> None:
    """Give TensorBoard the scores that the run has so far, of `measurements` and of those that are requested.

    Each call writes a file of its own, so jobs that score one run at the same time need no lock.
    """
    if run.spec.external or not find_spec("tensorboard"):
        return
    requested = run.requested()
    values = {}
    for measurement in (*measurements, *requested):
        if score := run.score(measurement):
            value = score.mean_value if measurement.name in DIAGNOSTICS else score.accuracy
            values[_score_tag(measurement.name, measurement, run.spec)] = value
    attacks: dict[str, list[Measurement]] = {}
    for measurement in requested:
        if is_attack(measurement.name):
            attacks.setdefault(_score_tag("worst", measurement, run.spec), []).append(measurement)
    for tag, wanted in attacks.items():
        if not run.unscored(wanted):
            values[tag] = worst_accuracy(filter(None, map(run.score, wanted)))
    with _open_writer(run) as writer:
        for tag, value in values.items():
            if value is not None:
                writer.add_scalar(tag, value, 0)


def _score_tag(column: str, measurement: Measurement, spec: Spec) -> str:
    """Return a tag such as score/pgd20_last: the column's name in `api.runs`, in the measurement's leaderboard."""
    ending = leaderboard_name(measurement, spec).removeprefix("leaderboard").replace("-", "_")
    return f"score/{column_key(column)}{ending}"


def _open_writer(run: RunFolder) -> Any:
    """Start a new event file with the run's settings."""
    from tensorboard.plugins.hparams.summary_v2 import hparams_pb
    from torch.utils.tensorboard import SummaryWriter

    writer: Any = SummaryWriter(str(run.tensorboard_folder))
    # Not `add_hparams`, with which TensorBoard shows only the settings and scores that one arbitrary run has.
    name = f"{run.experiment_dir.name}/{run.path.name}"
    writer.file_writer.add_summary(hparams_pb(_hparams(run.spec), trial_id=name))
    return writer


def _hparams(spec: Spec) -> dict[str, bool | int | float | str]:
    row = spec.row
    settings = {"row": row.name, "seed": spec.seed, "method": row.method, "objective": row.objective}
    settings |= {"variant": row.variant or OFFICIAL} | flatten_dict(spec.recipe.model_dump(mode="json"))
    settings |= {f"methods.{row.method}.{key}": value for key, value in row.settings.items()}
    return {
        key: value if isinstance(value, int | float | str) else format_value(value) for key, value in settings.items()
    }


def _add_scalars(writer: Any, epoch: Epoch) -> None:
    for name, value in epoch.values.items():
        if name != "epoch" and value is not None:
            writer.add_scalar(name, value, epoch.epoch)
    writer.flush()


def _summary(epoch: Epoch) -> str:
    shown_separately = ("epoch", "train_seconds", "clean", "fgsm", "robust")
    numbers = {name: value for name, value in epoch.values.items() if name not in shown_separately}
    shown = ", ".join(f"{name} {value:.4g}" for name, value in numbers.items() if value is not None)
    return "; ".join(filter(None, [shown, epoch.accuracies, f"{epoch.train_seconds:,.1f} s"]))
