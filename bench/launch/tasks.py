"""The description of work that every launcher passes to its workers. Nothing here imports torch."""

from collections.abc import Iterable
from pathlib import Path

from pydantic import AliasChoices, BaseModel, Field

from bench.core.config import Execution
from bench.models.checkpoints.reference import CheckpointRef
from bench.plugins.importer import UserFunction
from bench.plugins.sources import ModelSource, UserCode
from bench.records.run_folder import RunFolder
from bench.records.scores import Measurement
from bench.records.specs import Stage


class Context(BaseModel):
    """What all tasks of one experiment share. It holds paths, and the user's code as it was at launch."""

    data_name: str
    data_path: Path
    extra_path: Path | None = None  # of `data.extra`
    weights_path: Path | None = None  # of `model.weights`
    plugins: list[UserCode]
    attack_files: dict[str, UserFunction]
    model: ModelSource | None = None  # if it is the user's
    save_every: float
    execution: Execution = Execution()


# The context of each experiment that a launch works in, by its folder.
Contexts = dict[Path, Context]


class Task(BaseModel):
    """The stages and measurements that one worker is to do for one run."""

    run: Path
    stages: list[Stage]
    measurements: list[Measurement]
    code: str | None = None  # the hash of the method's code at launch
    # Of an external row. A manifest that is already on disk may have it under the second name.
    checkpoint: CheckpointRef | None = Field(default=None, validation_alias=AliasChoices("checkpoint", "entrant"))
    part: int = 0  # of the shards
    parts: int = 1
    processes: int = 1  # that its training is split among
    stop_after: int | None = None  # the epoch after which training pauses, so that there is nothing to score

    @property
    def folder(self) -> RunFolder:
        return RunFolder(self.run)

    @property
    def summary(self) -> str:
        return f"train to epoch {self.stop_after}" if self.stop_after else " and ".join(self.stages)


def most_processes(tasks: Iterable[Task]) -> int:
    """Return how many processes it takes to do any of the tasks."""
    return max((task.processes for task in tasks if "train" in task.stages), default=1)
