"""Whether this build of torch fits the machine's GPUs and their driver."""

import re
from functools import cache

import torch

from bench.core.cli import say
from bench.core.errors import BadInput

OTHER_BUILD = (
    "Install a build that fits, from pytorch.org. Its CUDA 12.6 wheels (cu126) cover sm_50 to sm_90, and need "
    "driver 525."
)


def build_name() -> str:
    """Return torch's version, and the CUDA that it was built for."""
    return f"torch {torch.__version__} for " + (f"CUDA {torch.version.cuda}" if torch.version.cuda else "the CPU only")


def card_problem() -> str | None:
    """Return a sentence if the build has no code for one of the visible GPUs."""
    if not torch.cuda.is_available() or torch.version.hip:
        return None
    built_for = torch.cuda.get_arch_list()
    for index in range(torch.cuda.device_count()):
        major, minor = torch.cuda.get_device_capability(index)
        if built_for and not any(_runs_on(code, major, minor) for code in built_for):
            card = f"{torch.cuda.get_device_name(index)} (sm_{major}{minor})"
            return f"{build_name()} has code for {', '.join(built_for)}, and none for the {card}."
    return None


def driver_problem() -> str | None:
    """Return a sentence if there is a GPU that CUDA cannot start on. Torch counts cards without starting it."""
    if torch.cuda.is_available() or not torch.cuda.device_count():
        return None
    return f"There is a GPU, but {build_name()} cannot start on it: the driver is probably too old for that CUDA."


def check_build() -> None:
    """Refuse a GPU on which every run would fail, and say once if a GPU would be left idle."""
    if problem := card_problem():
        raise BadInput(f"{problem} {OTHER_BUILD}")
    if problem := driver_problem():
        _say_once(f"warning: {problem} So this runs on the CPU. {OTHER_BUILD}")
    if torch.backends.mps.is_available():
        _say_once("This runs on the CPU, since fatbench does not support Apple's GPUs (MPS).")


@cache
def _say_once(message: str) -> None:
    say(message)


def _runs_on(code: str, major: int, minor: int) -> bool:
    """Return whether `code`, such as sm_80, runs on a card.

    Machine code (sm) runs on later cards of its generation, and PTX (compute) on all later cards.
    """
    built = divmod(int(re.sub(r"\D", "", code)), 10)
    return built <= (major, minor) and (code.startswith("compute") or built[0] == major)
