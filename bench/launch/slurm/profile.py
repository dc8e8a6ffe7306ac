"""A cluster profile: the sbatch options of a site's jobs, parsed as sbatch would. docs/slurm.md explains each key."""

import datetime
import math
import re
from collections.abc import Collection
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from bench.core.errors import BadInput
from bench.core.parsing import Settings, read_toml, validate

TABLES_MINUTES = 15
# SLURM keeps these two in 16 bits.
MAX_CPUS = 65_533
MAX_WARNING_SECONDS = 65_535
MAX_SCORING_TASKS = 1000
NO_TIME_LIMIT = 0  # as sbatch spells it
MAX_DAYS = 3650
MAX_TERABYTES = 1024
MAX_GPUS = 1024
MAX_COUNT = 2**31 - 1  # SLURM keeps most counts in 32 bits
KILOBYTES = {"K": 1, "M": 2**10, "G": 2**20, "T": 2**30}
# The forms that `man sbatch` lists.
TIME_FORMS = (
    r"(?P<minutes>\d+)(?::(?P<seconds>\d+))?",
    r"(?P<hours>\d+):(?P<minutes>\d+):(?P<seconds>\d+)",
    r"(?P<days>\d+)-(?P<hours>\d+)(?::(?P<minutes>\d+)(?::(?P<seconds>\d+))?)?",
)
SECONDS_IN = {"days": 86_400, "hours": 3600, "minutes": 60, "seconds": 1}

# Options of [extra] that fatbench sets itself.
OWN_OPTIONS = ("array", "dependency", "error", "job-name", "no-requeue", "open-mode", "output", "requeue", "signal")
# With these, sbatch does not run the job's script.
NO_JOB = ("help", "usage", "version", "wrap")
# With these, sbatch does not answer with the sentence from which submitit reads a job's id.
NO_ANSWER = ("parsable", "quiet", "test-only")
GPU_COUNTS = ("gpus", "gpus-per-socket", "gpus-per-task")
# A job without a GPU must not be given these.
GPU_OPTIONS = (*GPU_COUNTS, "cpus-per-gpu", "gpu-bind", "gpu-freq", "gres-flags", "mem-per-gpu", "ntasks-per-gpu")

# Options in neither list, such as those of a site's plug-ins, are passed on as they are written.
SWITCHES = re.compile(
    "contiguous|exclusive|get-user-env|hold|ignore-pbs|no-kill|overcommit|oversubscribe|parsable|propagate|quiet|"
    "reboot|spread-job|test-only|use-min-nodes|verbose|wait"
)
NEED_A_VALUE = re.compile(
    "acctg-freq|batch|bbf?|begin|chdir|cluster-constraint|clusters|comment|container|core-spec|cpu-freq|deadline|"
    "delay-boot|distribution|exclude|export|export-file|extra-node-info|gid|gpu-bind|gpu-freq|gpus|gres-flags|hint|"
    "input|licenses|mail-type|mail-user|mcs-label|mem-bind|mincpus|network|nodefile|nodelist|power|prefer|priority|"
    "profile|reservation|switches|thread-spec|time-min|tmp|uid|wait-all-nodes|wckey|[a-z]+-per-[a-z]+|"
    "kill-on-invalid-dep|nodes|ntasks"
)
COUNTS = re.compile("core-spec|mincpus|nice|nodes|ntasks|priority|switches|thread-spec|(?!mem-)[a-z]+-per-[a-z]+")


def _parse_time(value: Any) -> int:
    """Return a time limit in whole minutes, rounded up as SLURM does."""
    text = str(value).strip()
    if text.upper() in ("UNLIMITED", "INFINITE", "-1"):
        return NO_TIME_LIMIT
    for form in TIME_FORMS:
        if found := re.fullmatch(form, text):
            seconds = sum(float(number) * SECONDS_IN[unit] for unit, number in found.groupdict("0").items())
            if seconds > MAX_DAYS * SECONDS_IN["days"]:
                raise ValueError(f'the most is {MAX_DAYS} days: lower it, or write "unlimited"')
            return math.ceil(seconds / 60)
    raise ValueError(
        f'{value!r} is not a time limit: give minutes, "MM:SS", "HH:MM:SS", "D-HH", "D-HH:MM" or "D-HH:MM:SS"'
    )


def _parse_memory(value: Any) -> str:
    """Return an amount of memory as sbatch spells it."""
    text = str(value).strip().upper()
    if text == "0":  # all of the node's
        return text
    found = re.fullmatch(r"(\d+) ?([KMGT])B?", text)
    if not found:
        raise ValueError(f'{value!r} is not an amount of memory with its unit: give a whole number, as in "16G"')
    amount, unit = found.groups()
    if float(amount) * KILOBYTES[unit] > MAX_TERABYTES * KILOBYTES["T"]:
        raise ValueError(f"the most is {MAX_TERABYTES}T: lower it")
    return amount + unit


def memory_bytes(amount: str) -> int:
    """Return the bytes of an amount of memory with its unit, as a profile holds it."""
    return 1024 * KILOBYTES[amount[-1]] * int(amount[:-1])


def _parse_text(value: Any) -> str:
    """Return an option's value as one line of text."""
    if isinstance(value, bool) or not isinstance(value, str | int):
        raise ValueError('give a whole number, or text in quotes as sbatch takes it, such as "a,b"')
    text = str(value)
    if not text.isprintable():
        raise ValueError("an option is one line of text")
    return text


def _parse_counts(value: Any) -> str:
    """Return a value that holds one count or several, such as "2" or "1-4"."""
    text = _parse_text(value)
    if any(float(number) > MAX_COUNT for number in re.findall(r"\d+", text)):
        raise ValueError(f"the most is {MAX_COUNT}: lower it")
    return text


def _parse_gpus(value: Any) -> str:
    """Return a request for GPUs, such as "1" or "a100:1"."""
    text = _parse_text(value)
    for request in text.split(","):
        number = request.rpartition(":")[2]
        if re.fullmatch(r"-?\d+", number) and not 0 <= float(number) <= MAX_GPUS:
            raise ValueError(f"give from 0 to {MAX_GPUS} GPUs")
    return text


def _parse_gres(value: Any) -> str:
    """Return a value of --gres, in which only GPUs are counted in ones."""
    text = _parse_text(value)
    for request in text.split(","):
        if is_gpu(request):
            _parse_gpus(request)
    return text


def is_gpu(request: str) -> bool:
    """Return whether one item of --gres asks for GPUs."""
    return re.match(r"(gres[:/])?gpu(:|$)", request) is not None


def _parse_extra(section: Any) -> dict[str, str | bool]:
    """Return the section's options. True stands for one without a value, and False for one to leave out."""
    if not isinstance(section, dict):
        raise ValueError('it is a section: write [extra], and below it lines such as mail-type = "FAIL"')
    options = {}
    for option, given in section.items():
        try:
            value = _extra_value(option, given)
            _check_extra(option, value)
        except ValueError as error:
            raise ValueError(f"{option}: {error}") from None
        options[option] = value
    return options


def stands_for(option: str, names: Collection[str]) -> str | None:
    """Return the one of `names` that sbatch would take `option` for. It accepts the start of a name."""
    if option == "gpus":  # an option in its own right
        return None
    return next((name for name in sorted(names) if name.startswith(option)), None)


def _extra_value(option: str, given: Any) -> str | bool:
    if isinstance(given, bool):
        return given
    if SWITCHES.fullmatch(option) and given in (0, 1):
        return bool(given)
    if isinstance(given, datetime.date | datetime.time):  # TOML reads these without quotes
        return given.isoformat()
    if option in GPU_COUNTS:
        return _parse_gpus(given)
    if COUNTS.fullmatch(option):
        return _parse_counts(given)
    return _parse_text(given)


def _check_extra(option: str, value: str | bool) -> None:
    if not re.fullmatch("[a-z][a-z0-9-]*", option):
        raise ValueError("give sbatch's long name without its leading dashes, as in mail-type")
    if own := stands_for(option, OWN_OPTIONS):
        raise ValueError(f"--{own} is set by fatbench: remove it from [extra]")
    if value is not False and stands_for(option, NO_JOB):
        raise ValueError("with it, sbatch would not run the job: remove it from [extra]")
    if value is True and NEED_A_VALUE.fullmatch(option):
        raise ValueError("this option needs a value: give one in place of true")


def _number(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("give a number, not true or false")
    return value


def _asks_for_something(value: Any) -> bool:
    return value is not False and value not in (None, "none", "")


Options = dict[str, str | int | bool]  # by sbatch's long names
Count = Annotated[int, BeforeValidator(_number)]
Memory = Annotated[str, BeforeValidator(_parse_memory)]
Text = Annotated[str, BeforeValidator(_parse_text)]


class Profile(Settings):
    """The settings of a site's jobs. A key that is None is not passed to sbatch."""

    partition: Text | None = None
    account: Text | None = None
    qos: Text | None = None
    constraint: Text | None = None
    gres: Annotated[str, BeforeValidator(_parse_gres)] | None = "gpu:1"
    gpus_per_node: Annotated[str, BeforeValidator(_parse_gpus)] | None = None
    cpus_per_task: Annotated[Count, Field(ge=1, le=MAX_CPUS)] | None = 4
    mem: Memory | None = "16G"
    mem_per_cpu: Memory | None = None
    time: Annotated[int, BeforeValidator(_parse_time)] | None = 240
    warning_seconds: Annotated[Count, Field(ge=0, le=MAX_COUNT)] = 120
    parallelism: Annotated[Count, Field(ge=1, le=MAX_COUNT)] | None = None
    max_queued: Annotated[Count, Field(ge=3, le=MAX_COUNT)] = 200
    scoring_tasks: Annotated[Count, Field(ge=1, le=MAX_SCORING_TASKS)] = 1
    setup: Annotated[tuple[str, ...], BeforeValidator(lambda v: [v] if isinstance(v, str) else v)] = ()
    device: Literal["cuda", "cpu"] = "cuda"
    tables_partition: Text | None = None
    tables_need_gpu: bool = False
    extra: Annotated[dict[str, str | bool], BeforeValidator(_parse_extra)] = Field(default_factory=dict)

    @model_validator(mode="before")
    @classmethod
    def _drop_replaced_defaults(cls, given: dict[str, Any]) -> dict[str, Any]:
        """Return the keys, with a default turned off where the profile asks for its resource in another way."""
        extra = given["extra"] if isinstance(given.get("extra"), dict) else {}
        asked = {key for key, value in (given | extra).items() if _asks_for_something(value)}
        alternatives = {
            "gres": {"gpus_per_node", *GPU_COUNTS},
            "mem": {"mem_per_cpu", "mem-per-gpu"},
            "cpus_per_task": {"cpus-per-gpu"},
        }
        return {key: None for key, others in alternatives.items() if asked & others} | given

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        asks_gres_for_gpus = any(map(is_gpu, (self.gres or "").split(",")))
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

    def options(self, *, for_tables: bool = False) -> Options:
        """Return a job's options by sbatch's long names. True stands for an option without a value."""
        options: Options = {"nodes": 1, "ntasks": 1, "requeue": True}
        options |= self._resources() | self.extra
        options = {option: value for option, value in options.items() if value is not False}
        return self._for_tables(options) if for_tables else options

    def _for_tables(self, usual: Options) -> Options:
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
