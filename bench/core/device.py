"""The device that work runs on, and whether this build of torch can use it."""

import os
import platform
import re
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import cache

import psutil
import torch

from bench.core.cli import print_stderr
from bench.core.errors import BadInput, error_summary

INSTALL_HINT = (
    "Install a build that fits, from pytorch.org. Its CUDA 12.6 wheels (cu126) cover sm_50 to sm_90, and need "
    "driver 525."
)
# glibc would hand each freed activation back to the kernel, and fault it in again. Other allocators ignore these.
KEEP_FREED_MEMORY = {"MALLOC_MMAP_THRESHOLD_": str(2**27), "MALLOC_TRIM_THRESHOLD_": str(2**30)}


def build_name() -> str:
    """Return torch's version, and the CUDA that it was built for."""
    return f"torch {torch.__version__} for " + (f"CUDA {torch.version.cuda}" if torch.version.cuda else "the CPU only")


def card_problem() -> str | None:
    """Return a message if the build has no code for one of the visible GPUs."""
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
    """Return a message if there is a GPU that CUDA cannot start on. Torch counts cards without starting it."""
    if torch.cuda.is_available() or not torch.cuda.device_count():
        return None
    return f"There is a GPU, but {build_name()} cannot start on it: the driver is probably too old for that CUDA."


def check_build() -> None:
    """Refuse a GPU on which every run would fail, and say once if a GPU would be left idle."""
    if problem := card_problem():
        raise BadInput(f"{problem} {INSTALL_HINT}")
    if problem := driver_problem():
        _say_once(f"warning: {problem} So this runs on the CPU. {INSTALL_HINT}")
    if torch.backends.mps.is_available():
        _say_once("This runs on the CPU, since fatbench does not support Apple's GPUs (MPS).")


@cache
def _say_once(message: str) -> None:
    print_stderr(message)


def _runs_on(code: str, major: int, minor: int) -> bool:
    """Return whether `code`, such as sm_80, runs on a card.

    Machine code (sm) runs on later cards of its generation, and PTX (compute) on all later cards.
    """
    built = divmod(int(re.sub(r"\D", "", code)), 10)
    return built <= (major, minor) and (code.startswith("compute") or built[0] == major)


def default_device() -> torch.device:
    """Return the GPU if there is one, and otherwise the CPU. This refuses a GPU that torch has no code for."""
    check_build()
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


def open_device(kind: str) -> torch.device:
    """Return a job's device. A GPU that does not work is an error: falling back would waste the allocation."""
    device = torch.device(kind)
    try:
        torch.ones(1, device=device).add(1).item()
    except (RuntimeError, AssertionError) as error:
        if problem := card_problem() or driver_problem():
            raise BadInput(f"{problem} {INSTALL_HINT}") from None
        raise BadInput(
            f"this job was to run on a GPU and cannot use one with {build_name()} ({error_summary(error)}). "
            'Check the GPU request and the set-up lines of the cluster profile, or allow the CPU with device = "cpu".'
        ) from None
    return device


def usable_gpus() -> int:
    """Return how many GPUs CUDA can start on. Torch's own count includes those whose driver is too old."""
    return torch.cuda.device_count() if torch.cuda.is_available() else 0


def check_gpus(processes: int, device: torch.device) -> None:
    """Refuse a run on this machine's GPUs that has more processes than there are GPUs."""
    if device.type == "cuda" and processes > torch.cuda.device_count():
        raise BadInput(
            f"{processes} processes need a GPU each, and torch sees {torch.cuda.device_count()}: lower train.processes"
        )


def usable_cores() -> int:
    """Return how many cores this process may keep busy: the physical ones, within its affinity."""
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    # Two hardware threads of one core still run two single-threaded workers faster than one.
    return min(allowed, max(2, psutil.cpu_count(logical=False) or allowed))


def job_threads() -> int:
    """Return how many threads a SLURM job may run: one for each CPU that it was given."""
    cpus = os.environ.get("SLURM_CPUS_PER_TASK") or os.environ.get("SLURM_CPUS_PER_GPU") or 1
    return min(usable_cores(), int(cpus))


def device_name(device: torch.device) -> str:
    """Return the model of the GPU or the CPU, as records name it."""
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    name = torch.cpu.get_capabilities().get("cpu_name") or platform.machine()
    # Virtual machines give one name to several generations, which their vector instructions tell apart.
    return " ".join(f"CPU {name} {torch.backends.cpu.get_cpu_capability()}".split())


def synchronize(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)


@contextmanager
def cudnn_kernels(*, timed: bool, repeatable: bool) -> Iterator[None]:
    """Set `cudnn.benchmark` to `timed` and `cudnn.deterministic` to `repeatable`, and restore them afterwards."""
    cudnn = torch.backends.cudnn
    before = cudnn.benchmark, cudnn.deterministic
    cudnn.benchmark = timed
    cudnn.deterministic = repeatable
    try:
        yield
    finally:
        cudnn.benchmark, cudnn.deterministic = before


def deterministic_kernels() -> AbstractContextManager[None]:
    """Use repeatable kernels, chosen without timing: attacks change their batch size all the time."""
    return cudnn_kernels(timed=False, repeatable=True)
