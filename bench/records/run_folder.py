"""Where each file of a run lives: RESULTS/EXPERIMENT/runs/RUN/."""

import time
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from bench.core.config import Checkpoint
from bench.core.errors import BadInput, without_paths
from bench.core.formatting import format_eps
from bench.records.history import Epoch, History
from bench.records.progress import Failure, Progress, Submitted
from bench.records.scores import Measurement, Request, Score
from bench.records.specs import Spec, Stage, Training, slug


@dataclass(frozen=True)
class _Child:
    """An attribute that gives the path of a file or folder in the run's folder."""

    name: str

    def __get__(self, run: "RunFolder | None", owner: type) -> Path:
        return run.path / self.name if run else Path(self.name)


@dataclass(frozen=True)
class RunFolder:
    path: Path

    spec_file = _Child("spec.json")
    training_file = _Child("train.json")
    progress_file = _Child("progress.json")
    history_file = _Child("history.json")
    failure_file = _Child("failure.json")
    submitted_file = _Child("jobs.json")
    resume_file = _Child("resume.pt")
    model_file = _Child("model.py")  # a copy of the user's, so that the weights can always be loaded
    method_file = _Child("method.json")  # a copy of its method's code, for --same-results
    no_graphs_file = _Child("no-graphs.txt")  # the error of a failed capture; it turns CUDA graphs off
    log_file = _Child("log.txt")
    tensorboard_folder = _Child("tensorboard")
    locks = _Child("claims")

    @classmethod
    def of(cls, spec: Spec, experiment_dir: Path) -> "RunFolder":
        return cls(experiment_dir / "runs" / f"{slug(spec.row.name)}-seed{spec.seed}-{spec.id}")

    @property
    def experiment_dir(self) -> Path:
        return self.path.parent.parent

    def weights_file(self, checkpoint: Checkpoint) -> Path:
        return self.path / f"{checkpoint}.safetensors"

    @property
    def weights_files(self) -> list[Path]:
        return [self.weights_file("best"), self.weights_file("last")]

    def score_file(self, measurement: Measurement) -> Path:
        """Return the file of the score that answers `measurement`, or where its own will be if there is none."""
        files = [self.own_score_file(answer) for answer in measurement.satisfied_by]
        return next((file for file in files if file.exists()), files[0])

    def own_score_file(self, measurement: Measurement) -> Path:
        return self.path / "scores" / f"{measurement.key}.json"

    def shard_file(self, measurement: Measurement, index: int) -> Path:
        return self.path / "shards" / measurement.key / f"{index}.json"

    def stage_file(self, key: str) -> Path:
        """Return the file for a piece of scoring that several measurements can use, such as a stage of AutoAttack."""
        return self.path / "stages" / f"{key}.json"

    def score_files(self) -> list[Path]:
        return sorted(self.path.glob("scores/[!.]*.json"))

    def request_file(self, leaderboard: str) -> Path:
        return self.path / "requests" / f"{leaderboard}.json"

    def request_files(self) -> list[Path]:
        return sorted(self.path.glob("requests/[!.]*.json"))

    @cached_property
    def spec(self) -> Spec:
        if spec := Spec.read(self.spec_file):
            return spec
        raise BadInput(f"{self.path} is not a run: it has no spec.json. Runs are in RESULTS/PROTOCOL/runs/.")

    def training(self) -> Training | None:
        return Training.read(self.training_file)

    def progress(self) -> Progress | None:
        return Progress.read(self.progress_file)

    def paused_after(self) -> int:
        """Return the epoch at which `--stop-after` has paused the run, or 0 if it is not paused."""
        progress = self.progress() if self.resume_file.exists() else None
        return (progress.paused_after or 0) if progress else 0

    def history(self) -> list[Epoch]:
        """Return the epochs so far, whether or not training is over."""
        # In this order, since history.json is deleted only after train.json is written.
        so_far = History.read(self.history_file)
        if training := self.training():
            return training.history
        return so_far.epochs if so_far else []

    def failure(self) -> Failure | None:
        return Failure.read(self.failure_file)

    def submitted(self) -> Submitted:
        return Submitted.read(self.submitted_file) or Submitted()

    def requested(self) -> list[Measurement]:
        return [m for file in self.request_files() if (request := Request.read(file)) for m in request.measurements]

    def score(self, measurement: Measurement) -> Score | None:
        return Score.read(self.score_file(measurement))

    def save_score(self, score: Score) -> None:
        score.write(self.own_score_file(score.measurement))

    def is_trained(self) -> bool:
        return self.training_file.exists() or self.spec.external is not None

    def unscored(self, measurements: list[Measurement]) -> list[Measurement]:
        return [measurement for measurement in measurements if not self.score_file(measurement).exists()]

    def request(self, measurements: list[Measurement]) -> None:
        """Record that these scores are wanted, in one request for each leaderboard that they belong in."""
        by_leaderboard: dict[str, list[Measurement]] = {}
        for measurement in measurements:
            by_leaderboard.setdefault(leaderboard_name(measurement, self.spec), []).append(measurement)
        for name, wanted in by_leaderboard.items():
            Request(time=time.time(), measurements=wanted).write(self.request_file(name))

    def fail(
        self, stage: Stage, cause: str, measurement: Measurement | None = None, *, is_lost_job: bool = False
    ) -> None:
        cause = without_paths(cause)[:500]
        Failure(stage=stage, cause=cause, measurement=measurement, is_lost_job=is_lost_job).write(self.failure_file)

    def supersede(self) -> None:
        """Move the run out of its leaderboard, and keep it."""
        archive = self.experiment_dir / "superseded"
        archive.mkdir(exist_ok=True)
        earlier = sum(path.name.startswith(self.path.name) for path in archive.iterdir())
        self.path.rename(archive / f"{self.path.name}-{earlier + 1}")


def leaderboard_name(measurement: Measurement, spec: Spec) -> str:
    """Return the name of the leaderboard that a measurement belongs in.

    Scores at another eps, of the last checkpoint or on held-out images get a leaderboard of their own.
    """
    parts = ["leaderboard"]
    if measurement.eps != spec.shared.threat.eps:
        parts.append(f"eps{format_eps(measurement.eps).replace('/', '_')}")
    parts += [part for part in (measurement.checkpoint, measurement.split) if part not in ("best", "test")]
    return "-".join(parts)


def timing_file(experiment_dir: Path) -> Path:
    """Return the file of the experiment's `Timing` record."""
    return experiment_dir / "timing.json"


def run_paths(experiment_dir: Path) -> dict[str, Path]:
    """Return the folders of the experiment's runs by ID.

    A run keeps its folder when its row is renamed, as when a setting moves into the protocol.
    """
    return {path.name.rpartition("-")[2]: path for path in experiment_dir.glob("runs/*")}


def find_runs(folder: Path) -> list[RunFolder]:
    """Return the runs in a results folder, or in one experiment's folder."""
    specs = [*folder.glob("runs/*/spec.json"), *folder.glob("*/runs/*/spec.json")]
    return [RunFolder(spec.parent) for spec in sorted(specs)]
