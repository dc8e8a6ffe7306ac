"""A cluster profile: what a site wants to be told about a job. docs/slurm.md explains each key."""

import re
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, NonNegativeInt, PositiveInt, model_validator

from bench.common.errors import BadInput
from bench.common.validation import Settings, read_toml, validate

DEFAULT_MEMORY = "16G"
TABLES_MINUTES = 15
OWN_OPTIONS = {"array", "dependency", "error", "job-name", "no-requeue", "open-mode", "output", "requeue", "signal"}


def _minutes(value: Any) -> int:
    """From minutes, or from SLURM's own notation."""
    found = re.fullmatch(r"(?:(\d+)-)?(?:(\d+):(\d\d):(\d\d)|(\d+))", str(value))
    if not found:
        raise ValueError(f'{value!r} is not a time limit: give minutes, "HH:MM:SS" or "D-HH:MM:SS"')
    days, hours, minutes, seconds, alone = (int(part or 0) for part in found.groups())
    return days * 1440 + hours * 60 + minutes + bool(seconds) + (alone * 60 if found[1] else alone)


def _memory(value: Any) -> str:
    if not (found := re.fullmatch(r"(\d+) ?([KMGT])B?", str(value).upper())):
        raise ValueError(f'{value!r} is not an amount of memory with its unit, such as "16G"')
    return found[1] + found[2]


def _one_line(value: Any) -> Any:
    if isinstance(value, str) and not value.isprintable():
        raise ValueError("an option is one line of text")
    return str(value) if type(value) is int else value


Memory = Annotated[str, BeforeValidator(_memory)]
Word = Annotated[str, BeforeValidator(_one_line)]


class Profile(Settings):
    partition: Word | None = None
    account: Word | None = None
    qos: Word | None = None
    constraint: Word | None = None
    gres: Word | None = None
    gpus_per_node: Word | None = None
    cpus_per_task: PositiveInt = 4
    mem: Memory | None = None
    mem_per_cpu: Memory | None = None
    time: Annotated[int, BeforeValidator(_minutes), Field(gt=0)] = 240
    warning_seconds: NonNegativeInt = 120
    parallelism: PositiveInt | None = None
    max_queued: Annotated[int, Field(ge=3)] = 200
    scoring_tasks: PositiveInt = 1
    setup: Annotated[tuple[str, ...], BeforeValidator(lambda v: [v] if isinstance(v, str) else v)] = ()
    device: Literal["cuda", "cpu"] = "cuda"
    tables_partition: Word | None = None
    tables_need_gpu: bool = False
    extra: dict[Annotated[str, Field(pattern="^[a-z][a-z-]*$")], Literal[True] | Word] = Field(default_factory=dict)

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        for first, second in (("gres", "gpus_per_node"), ("mem", "mem_per_cpu")):
            if getattr(self, first) and getattr(self, second):
                raise ValueError(f"SLURM takes either {first} or {second}: remove one")
        if self.gpus_per_node == "0" and self.device == "cuda":
            raise ValueError('with no GPU, also set device = "cpu"')
        for option in self.extra:
            if option in OWN_OPTIONS or option.replace("-", "_") in type(self).model_fields:
                raise ValueError(f"extra.{option} is set by fatbench or by a key of its own: remove it from [extra]")
        return self

    def options(self, *, for_tables: bool = False) -> dict[str, str | int | bool]:
        """By sbatch's long names."""
        gpus = {"gpus-per-node": self.gpus_per_node} if self.gpus_per_node else {"gres": self.gres or "gpu:1"}
        memory = {"mem-per-cpu": self.mem_per_cpu} if self.mem_per_cpu else {"mem": self.mem or DEFAULT_MEMORY}
        site = {"partition": self.partition, "account": self.account, "qos": self.qos}
        gpu_job = {"constraint": self.constraint, **(gpus if self.gpus_per_node != "0" else {})}
        options: dict[str, Any] = site | memory | {"cpus-per-task": self.cpus_per_task, "time": self.time}
        if for_tables:
            options |= {"cpus-per-task": 1, "time": min(self.time, TABLES_MINUTES)}
            options |= {"partition": self.tables_partition or self.partition}
        if self.tables_need_gpu or not for_tables:
            options |= gpu_job
        fixed = {"nodes": 1, "ntasks": 1, "requeue": True}
        return {key: value for key, value in (fixed | options | self.extra).items() if value is not None}

    @property
    def warning(self) -> int:
        """SLURM may warn a minute early, so a short limit must keep most of its time for work."""
        return max(1, min(self.warning_seconds, self.time * 60 // 4))


def load_profile(path: Path) -> Profile:
    values = read_toml(path)
    try:
        return validate(Profile, values)
    except BadInput as error:
        raise BadInput(f"{path}: {error}") from None
