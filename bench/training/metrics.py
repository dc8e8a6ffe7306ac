"""Showing a run while it trains: a line in its log, its history so far, and TensorBoard's files."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib.util import find_spec
from typing import Any

from bench.core.cli import say
from bench.records.history import Epoch, History
from bench.records.run_folder import RunFolder


class MetricsLogger:
    """Where a run of `epochs` epochs tells of each. `writer` is TensorBoard's, or None."""

    def __init__(self, run: RunFolder, epochs: int, writer: Any) -> None:
        self._run = run
        self._epochs = epochs
        self._writer = writer

    def add(self, history: Sequence[Epoch]) -> None:
        """Tell of the last epoch of `history`."""
        epoch = history[-1]
        History(epochs=list(history)).write(self._run.history_file, durable=False)
        spec = self._run.spec
        say(f"{spec.label}: epoch {epoch.epoch}/{self._epochs}: {_described(epoch)}")
        if spec.row.collapse_epoch(history) == epoch.epoch:
            say(f"warning: {spec.label} has collapsed at epoch {epoch.epoch}")
        self.plot(epoch)

    def plot(self, epoch: Epoch) -> None:
        """Give an epoch's numbers to TensorBoard."""
        if self._writer is None:
            return
        for name, value in epoch.values.items():
            if name != "epoch" and value is not None:
                self._writer.add_scalar(name, value, epoch.epoch)
        self._writer.flush()


@contextmanager
def metrics_logger(run: RunFolder, epochs: int, history: Sequence[Epoch]) -> Iterator[MetricsLogger]:
    """Yield the journal of a run that goes on from `history`. Later epochs were lost, and are forgotten."""
    History(epochs=list(history)).write(run.history_file, durable=False)
    if not find_spec("tensorboard"):
        yield MetricsLogger(run, epochs, None)
        return
    from torch.utils.tensorboard import SummaryWriter

    for earlier in run.tensorboard_folder.glob("events.*"):
        earlier.unlink()
    with SummaryWriter(str(run.tensorboard_folder)) as writer:
        journal = MetricsLogger(run, epochs, writer)
        for epoch in history:
            journal.plot(epoch)
        yield journal


def _described(epoch: Epoch) -> str:
    said_otherwise = ("epoch", "train_seconds", "clean", "fgsm", "robust")
    numbers = {name: value for name, value in epoch.values.items() if name not in said_otherwise}
    shown = ", ".join(f"{name} {value:.4g}" for name, value in numbers.items() if value is not None)
    return "; ".join(filter(None, [shown, epoch.accuracies, f"{epoch.train_seconds:,.1f} s"]))
