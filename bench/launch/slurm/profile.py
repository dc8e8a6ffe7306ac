"""A cluster profile: what a site wants to be told about a job. docs/slurm.md explains each key."""

from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from bench.core.errors import BadInput
from bench.core.parsing import Settings, read_toml, validate
from bench.launch.slurm import values
from bench.launch.slurm.extra import GPU_COUNTS, GPU_OPTIONS, read_extra, stands_for
from bench.launch.slurm.values import MAX_COUNT

TABLES_MINUTES = 15
# SLURM keeps these two in 16 bits.
MAX_CPUS = 65_533
MAX_WARNING_SECONDS = 65_535
MAX_SCORING_TASKS = 1000


def _number(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("give a number, not true or false")
    return value


def _asks_for_something(value: Any) -> bool:
    return value is not False and value not in (None, "none", "")


Count = Annotated[int, BeforeValidator(_number)]
Memory = Annotated[str, BeforeValidator(values.memory)]
Word = Annotated[str, BeforeValidator(values.word)]


class Profile(Settings):
    """What a site wants to be told about a job. A key that is None is not passed to sbatch."""

    partition: Word | None = None
    account: Word | None = None
    qos: Word | None = None
    constraint: Word | None = None
    gres: Annotated[str, BeforeValidator(values.resources)] | None = "gpu:1"
    gpus_per_node: Annotated[str, BeforeValidator(values.gpus)] | None = None
    cpus_per_task: Annotated[Count, Field(ge=1, le=MAX_CPUS)] | None = 4
    mem: Memory | None = "16G"
    mem_per_cpu: Memory | None = None
    time: Annotated[int, BeforeValidator(values.minutes)] | None = 240
    warning_seconds: Annotated[Count, Field(ge=0, le=MAX_COUNT)] = 120
    parallelism: Annotated[Count, Field(ge=1, le=MAX_COUNT)] | None = None
    max_queued: Annotated[Count, Field(ge=3, le=MAX_COUNT)] = 200
    scoring_tasks: Annotated[Count, Field(ge=1, le=MAX_SCORING_TASKS)] = 1
    setup: Annotated[tuple[str, ...], BeforeValidator(lambda v: [v] if isinstance(v, str) else v)] = ()
    device: Literal["cuda", "cpu"] = "cuda"
    tables_partition: Word | None = None
    tables_need_gpu: bool = False
    extra: Annotated[dict[str, str | bool], BeforeValidator(read_extra)] = Field(default_factory=dict)

    @model_validator(mode="before")
    @classmethod
    def _defaults_give_way(cls, given: dict[str, Any]) -> dict[str, Any]:
        """Return the keys, with a default turned off where the profile asks for its resource in another way."""
        extra = given["extra"] if isinstance(given.get("extra"), dict) else {}
        asked = {key for key, value in (given | extra).items() if _asks_for_something(value)}
        rivals = {
            "gres": {"gpus_per_node", *GPU_COUNTS},
            "mem": {"mem_per_cpu", "mem-per-gpu"},
            "cpus_per_task": {"cpus-per-gpu"},
        }
        return {key: None for key, others in rivals.items() if asked & others} | given

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        asks_gres_for_gpus = any(map(values.is_gpu, (self.gres or "").split(",")))
        exclusive = (
            {"gres": asks_gres_for_gpus, "gpus_per_node": self.gpus_per_node},
            {"mem": self.mem, "mem_per_cpu": self.mem_per_cpu, "extra.mem-per-gpu": self.extra.get("mem-per-gpu")},
            {"cpus_per_task": self.cpus_per_task, "extra.cpus-per-gpu": self.extra.get("cpus-per-gpu")},
        )
        for choices in exclusive:
            chosen = [key for key, value in choices.items() if value]
            if len(chosen) > 1:
                raise ValueError(f"SLURM takes either {chosen[0]} or {chosen[1]}: remove one")
        if self.gpus_per_node == "0" and self.device == "cuda":
            raise ValueError('with no GPU, also set device = "cpu"')
        for option in self.extra:
            name = stands_for(option, self._resources()) or option
            if (key := name.replace("-", "_")) in type(self).model_fields:
                raise ValueError(f"extra.{option} has a key of its own: set {key} above [extra]")
        return self

    def options(self, *, for_tables: bool = False) -> dict[str, str | int | bool]:
        """Return a job's options by sbatch's long names. True stands for an option without a value."""
        options: dict[str, str | int | bool] = {"nodes": 1, "ntasks": 1, "requeue": True}
        options |= self._resources() | self.extra
        options = {option: value for option, value in options.items() if value is not False}
        return self._for_tables(options) if for_tables else options

    def _for_tables(self, usual: dict[str, str | int | bool]) -> dict[str, str | int | bool]:
        """Return the options of the short job that only writes the tables."""
        options = dict(usual)
        options.pop("time-min", None)  # sbatch refuses one above the limit
        options["time"] = min(self.time or TABLES_MINUTES, TABLES_MINUTES)
        if self.tables_partition:
            options["partition"] = self.tables_partition
        if not self.tables_need_gpu:
            if "mem-per-gpu" in options:
                options["mem"] = options["mem-per-gpu"]
            for option in ("constraint", "gres", "gpus-per-node", *GPU_OPTIONS):
                options.pop(option, None)
        if "cpus-per-gpu" not in options:
            options["cpus-per-task"] = 1
        return options

    def _resources(self) -> dict[str, str | int]:
        options = {
            "partition": self.partition,
            "account": self.account,
            "qos": self.qos,
            "mem": self.mem,
            "mem-per-cpu": self.mem_per_cpu,
            "cpus-per-task": self.cpus_per_task,
            "time": self.time,
            "constraint": self.constraint,
            "gres": self.gres,
            "gpus-per-node": None if self.gpus_per_node == "0" else self.gpus_per_node,
        }
        return {option: value for option, value in options.items() if value is not None and value != ""}

    @property
    def warning(self) -> int:
        """Return the seconds of notice. SLURM may warn a minute early, so a short limit keeps most of its time."""
        seconds = min(self.warning_seconds, MAX_WARNING_SECONDS)
        if self.time:
            seconds = min(seconds, self.time * 60 // 4)
        return max(1, seconds)


def load_profile(path: Path) -> Profile:
    """Return the checked profile in a TOML file."""
    given = read_toml(path)
    try:
        return validate(Profile, given)
    except BadInput as error:
        raise BadInput(f"{path}: {error}") from None
