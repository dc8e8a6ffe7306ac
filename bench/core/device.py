"""The device that work runs on."""

import os
import platform
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager

import psutil
import torch

from bench.core.device_build import OTHER_BUILD, build_name, card_problem, check_build, driver_problem
from bench.core.errors import BadInput, summary

# glibc would hand each freed activation back to the kernel, and fault it in again. Other allocators ignore these.
KEEP_FREED_MEMORY = {"MALLOC_MMAP_THRESHOLD_": str(2**27), "MALLOC_TRIM_THRESHOLD_": str(2**30)}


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
            raise BadInput(f"{problem} {OTHER_BUILD}") from None
        raise BadInput(
            f"this job was to run on a GPU and cannot use one with {build_name()} ({summary(error)}). Check the GPU "
            'request and the set-up lines of the cluster profile, or allow the CPU there with device = "cpu".'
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
    """Wait until the device has done all the work that it was given."""
    if device.type == "cuda":
        torch.cuda.synchronize(device)


@contextmanager
def cudnn_kernels(*, timed: bool, repeatable: bool) -> Iterator[None]:
    """Say whether cuDNN picks its kernels by timing them, and whether only from those that give equal bits."""
    cudnn = torch.backends.cudnn
    before = cudnn.benchmark, cudnn.deterministic
    cudnn.benchmark = timed
    cudnn.deterministic = repeatable
    try:
        yield
    finally:
        cudnn.benchmark, cudnn.deterministic = before


def fixed_kernels() -> AbstractContextManager[None]:
    """Use repeatable kernels, chosen without timing: attacks change their batch size all the time."""
    return cudnn_kernels(timed=False, repeatable=True)
