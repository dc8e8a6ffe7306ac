"""Logging each epoch of a run: to stderr, to its history file and to TensorBoard."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from importlib.util import find_spec
from typing import Any

from bench.core.cli import print_stderr
from bench.records.history import Epoch, History
from bench.records.run_folder import RunFolder


def open_logs(run: RunFolder, history: Sequence[Epoch]) -> AbstractContextManager[Any]:
    """Reset the logs to `history`, which drops epochs that a kill has lost. The context gives TensorBoard's writer."""
    History(epochs=list(history)).write(run.history_file, durable=False)
    if not find_spec("tensorboard"):
        return nullcontext()
    from torch.utils.tensorboard import SummaryWriter

    for earlier in run.tensorboard_folder.glob("events.*"):
        earlier.unlink()
    writer = SummaryWriter(str(run.tensorboard_folder))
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
