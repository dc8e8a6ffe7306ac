"""A profile's [extra] section: sbatch options that have no key of their own."""

import datetime
import re
from collections.abc import Collection
from typing import Any

from bench.launch.slurm import values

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


def read_extra(section: Any) -> dict[str, str | bool]:
    """Return the section's options. True stands for one without a value, and False for one to leave out."""
    if not isinstance(section, dict):
        raise ValueError('it is a section: write [extra], and below it lines such as mail-type = "FAIL"')
    options = {}
    for option, given in section.items():
        try:
            value = _value(option, given)
            _check(option, value)
        except ValueError as error:
            raise ValueError(f"{option}: {error}") from None
        options[option] = value
    return options


def stands_for(option: str, names: Collection[str]) -> str | None:
    """Return the one of `names` that sbatch would take `option` for. It accepts the start of a name."""
    if option == "gpus":  # an option in its own right
        return None
    return next((name for name in sorted(names) if name.startswith(option)), None)


def _value(option: str, given: Any) -> str | bool:
    if isinstance(given, bool):
        return given
    if SWITCHES.fullmatch(option) and given in (0, 1):
        return bool(given)
    if isinstance(given, datetime.date | datetime.time):  # TOML reads these without quotes
        return given.isoformat()
    if option in GPU_COUNTS:
        return values.gpus(given)
    if COUNTS.fullmatch(option):
        return values.counts(given)
    return values.word(given)


def _check(option: str, value: str | bool) -> None:
    if not re.fullmatch("[a-z][a-z0-9-]*", option):
        raise ValueError("give sbatch's long name without its leading dashes, as in mail-type")
    if own := stands_for(option, OWN_OPTIONS):
        raise ValueError(f"--{own} is set by fatbench: remove it from [extra]")
    if value is not False and stands_for(option, NO_JOB):
        raise ValueError("with it, sbatch would not run the job: remove it from [extra]")
    if value is True and NEED_A_VALUE.fullmatch(option):
        raise ValueError("this option needs a value: give one in place of true")
