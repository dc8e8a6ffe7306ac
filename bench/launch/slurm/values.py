"""Reading the values in a cluster profile as sbatch would, within stated limits."""

import math
import re
from typing import Any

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


def minutes(value: Any) -> int:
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


def memory(value: Any) -> str:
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
    """Return the bytes of an amount of memory with its unit, as `memory` gives it."""
    return 1024 * KILOBYTES[amount[-1]] * int(amount[:-1])


def word(value: Any) -> str:
    """Return an option's value as one line of text."""
    if isinstance(value, bool) or not isinstance(value, str | int):
        raise ValueError('give a whole number, or text in quotes as sbatch takes it, such as "a,b"')
    text = str(value)
    if not text.isprintable():
        raise ValueError("an option is one line of text")
    return text


def counts(value: Any) -> str:
    """Return a value that holds one count or several, such as "2" or "1-4"."""
    text = word(value)
    if any(float(number) > MAX_COUNT for number in re.findall(r"\d+", text)):
        raise ValueError(f"the most is {MAX_COUNT}: lower it")
    return text


def gpus(value: Any) -> str:
    """Return a request for GPUs, such as "1" or "a100:1"."""
    text = word(value)
    for request in text.split(","):
        number = request.rpartition(":")[2]
        if re.fullmatch(r"-?\d+", number) and not 0 <= float(number) <= MAX_GPUS:
            raise ValueError(f"give from 0 to {MAX_GPUS} GPUs")
    return text


def resources(value: Any) -> str:
    """Return a value of --gres, in which only GPUs are counted in ones."""
    text = word(value)
    for request in text.split(","):
        if is_gpu(request):
            gpus(request)
    return text


def is_gpu(request: str) -> bool:
    """Return whether one item of --gres asks for GPUs."""
    return re.match(r"(gres[:/])?gpu(:|$)", request) is not None
