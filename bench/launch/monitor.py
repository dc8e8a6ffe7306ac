"""The progress of a launch, on stderr: a live display on a terminal, and plain lines elsewhere."""

from collections.abc import Sequence
from pathlib import Path
from time import monotonic

from rich.console import Console, Group
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.text import Text

from bench.core.formatting import format_duration
from bench.launch.estimate import rough_training_passes, scoring_passes
from bench.launch.status import next_stage, progress_text
from bench.launch.tasks import Task
from bench.records.differences import differences, shared_settings
from bench.records.specs import Spec

# Without a terminal, the wait between two lines doubles from the first of these to the second.
FIRST_LINE_SECONDS = 3
PLAIN_LINE_SECONDS = 60
MAX_LIVE_LINES = 16


class Monitor:
    """A context manager that shows how far a launch's tasks are, and how long the rest may take."""

    def __init__(self, tasks: Sequence[Task]) -> None:
        self._console = Console(stderr=True, soft_wrap=True, highlight=False)
        self._live = Live(console=self._console, transient=True, auto_refresh=False)
        specs = {task.run: task.folder.spec for task in tasks}
        self._work = {task.run: (rough_training_passes(task, specs[task.run]), scoring_passes(task)) for task in tasks}
        self._total = sum(map(sum, self._work.values()))
        self._labels = _labels(specs)
        self._ended = 0
        self._done = 0.0
        self._start = self._last_line = monotonic()
        self._line_seconds = FIRST_LINE_SECONDS

    def __enter__(self) -> "Monitor":
        if self._console.is_terminal:
            self._live.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._live.stop()

    def finished(self, task: Task, cause: str | None, log: Path | None) -> None:
        """Report that a task has ended. `cause` is why it failed, or None if it did not."""
        self._ended += 1
        work = sum(self._work[task.run])
        if cause is None:
            self._done += work
            outcome = f"paused after epoch {task.stop_after}" if task.stop_after else "done"
        else:
            self._total -= work
            outcome = f"FAILED: {cause}" + (f" (log: {log})" if log else "")
        left = self._time_left(self._done) if self._ended < len(self._work) else ""
        line = f"[{self._ended}/{len(self._work)}{left}] {self._labels[task.run]}: {outcome}"
        self._console.print(Text(line, style="red" if cause else ""))
        self._last_line = monotonic()

    def show(self, running: Sequence[Task]) -> None:
        if not self._console.is_terminal and monotonic() - self._last_line < self._line_seconds:
            return
        done = self._done + sum(map(self._work_done, running))
        headline = f"[{self._ended}/{len(self._work)}{self._time_left(done)}]"
        lines = [f"{self._labels[task.run]}: {progress_text(task.folder)}" for task in running[:MAX_LIVE_LINES]]
        if self._console.is_terminal:
            bar = ProgressBar(self._total or 1, done, width=60)
            self._live.update(Group(*map(Text, lines), Text(headline), bar), refresh=True)
        else:
            self._console.print(Text(f"{headline} {'; '.join(lines) or 'waiting'}"))
            self._line_seconds = min(2 * self._line_seconds, PLAIN_LINE_SECONDS)
            self._last_line = monotonic()

    def _work_done(self, task: Task) -> float:
        training, scoring = self._work[task.run]
        progress = task.folder.progress()
        stage = next_stage(task.folder)
        fraction = progress.fraction if progress and progress.stage == stage else 0
        return training * fraction if stage == "train" else training + scoring * fraction

    def _time_left(self, done: float) -> str:
        if not done:
            return ""
        elapsed = monotonic() - self._start
        remaining = max(0, self._total - done)
        return f", about {format_duration(elapsed * remaining / done)} left"


def _labels(specs: dict[Path, Spec]) -> dict[Path, str]:
    """Return each run's label, with the swept settings of its experiment if there are several."""
    one_of_each = {run.parent: spec for run, spec in specs.items()}
    swept = dict(zip(one_of_each, differences([*map(shared_settings, one_of_each.values())]), strict=True))
    return {run: ", ".join(filter(None, [spec.label, swept[run.parent]])) for run, spec in specs.items()}
