"""The records that track work on a run: how far it is, why it failed, and which SLURM jobs it was handed to."""

from bench.core.migrate import UNRECORDED
from bench.records.scores import Measurement
from bench.records.specs import Stage
from bench.records.storage import Record, RecordPart


class Progress(Record):
    stage: Stage
    detail: str
    fraction: float
    seconds_left: float | None = None
    code: str | None = None
    train_seconds: float = 0
    lost_seconds: float = 0
    harness: str = UNRECORDED
    paused_after: int | None = None  # the epoch at which --stop-after saved it


class Failure(Record):
    stage: Stage
    cause: str
    measurement: Measurement | None = None  # if scoring failed in one
    is_lost_job: bool = False  # SLURM ended its job or cannot start it, so the run itself may be sound


class JobIdentity(RecordPart):
    """Identifies a job that the user has named, since SLURM reuses ids."""

    name: str  # as a hash, since it may name a person
    submitted: str  # in seconds since 1970


class Submitted(Record):
    """The SLURM jobs that a run was last handed to, each with its log, relative to the experiment's folder."""

    train: dict[str, str] = {}
    score: dict[str, str] = {}
    measurements: list[Measurement] = []
    code: str | None = None  # of the method, as it was copied for the training job
    emitted: tuple[str, int] | None = None  # the name and index of a task that the user is to submit
    folder: str | None = None  # a hash of the path that the jobs work in
    origins: dict[str, JobIdentity] = {}  # of the jobs that the user has named
