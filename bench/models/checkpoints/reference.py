"""Where a checkpoint is, how to read it, and the hash that identifies it. Nothing here imports torch."""

import hashlib
from pathlib import Path
from typing import Any, ClassVar, Self

from pydantic import BaseModel, Field, NonNegativeInt, PositiveFloat, model_validator

from bench.core.config import Checkpoint, Model
from bench.core.errors import BadInput
from bench.core.hashing import short_hash
from bench.core.parsing import Listed, Settings
from bench.core.references import without_folder
from bench.plugins.sources import UserCode
from bench.records.run_folder import RunFolder

ZOO_PREFIX = "robustbench:"
MAX_INPUT_SIZE = 4096


class CheckpointFile(Settings):
    """How to read a checkpoint. Each key but `file` and `name` is a flag of `bench.evaluate`."""

    file: Path
    name: str | None = None  # of the hub's model or folder that the file is from
    model: str = Model().name
    mean: Listed[float] = ()
    std: Listed[PositiveFloat] = ()
    weights: str | None = None  # which copy, if the file holds several
    outputs: Listed[NonNegativeInt] = ()  # the output of each of the data's classes
    input_size: int | None = Field(None, gt=0, le=MAX_INPUT_SIZE)  # the side at which the network gets images

    @model_validator(mode="after")
    def _mean_with_std(self) -> Self:
        if bool(self.mean) != bool(self.std):
            raise ValueError("give both mean and std, or neither")
        return self

    @property
    def title(self) -> str:
        return self.name or self.file.stem

    @property
    def architecture(self) -> str:
        return without_folder(self.model)


class ZooModel(BaseModel):
    """A model of RobustBench's zoo."""

    name: str
    cache: Path
    architecture: ClassVar[str] = "RobustBench"

    @property
    def title(self) -> str:
        return self.name


class RunCheckpoint(BaseModel):
    """The best or last weights of a run."""

    run: RunFolder
    checkpoint: Checkpoint

    @property
    def title(self) -> str:
        return self.run.spec.row.title + (" (last)" if self.checkpoint == "last" else "")

    @property
    def architecture(self) -> str:
        return self.run.spec.shared.model.name


Origin = CheckpointFile | ZooModel | RunCheckpoint


class CheckpointRef(BaseModel):
    """A checkpoint's code and files as they were when it was loaded. Unlike a record, it holds paths."""

    origin: Origin
    code: UserCode | None  # of its model, if that is the user's
    contents: dict[Path, str]  # a hash of the checkpoint, and of each file that its model reads
    class_names: tuple[str, ...] = ()  # the data's
    adaptation: dict[str, Any] = {}  # what else decides its outputs: a published mean, a size, an order of classes

    @property
    def identity(self) -> str:
        """A hash of all that determines the model's outputs, and of no path."""
        origin = self.origin
        contents = sorted(set(self.contents.values()))
        if isinstance(origin, ZooModel):
            return short_hash([contents, origin.name], 16)
        if isinstance(origin, RunCheckpoint):
            return short_hash([contents, origin.run.spec.id], 16)
        model = [self.code.hash, origin.model.rpartition(":")[2]] if self.code else origin.model
        parts = [contents, self.contents[origin.file], model, origin.mean, origin.std, origin.weights]
        return short_hash([*parts, self.adaptation] if self.adaptation else parts, 16)

    def check_unchanged(self) -> None:
        """Raise if one of its files is not what it was at launch."""
        for file, content in self.contents.items():
            if not file.is_file() or content_hash(file) != content:
                raise BadInput(f"{file} has changed or gone since this was launched: restore it, or launch again")


def content_hash(file: Path) -> str:
    """Return a hash of a file's bytes."""
    with file.open("rb") as content:
        return hashlib.file_digest(content, "sha256").hexdigest()
