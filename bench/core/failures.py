"""Telling device errors, such as running out of memory, from errors in a model, a method or a file."""

import io
import re
from collections.abc import Callable
from contextlib import redirect_stderr
from functools import cache
from typing import TypeVar

from bench.core.cli import print_stderr
from bench.core.errors import error_chain, error_summary

T = TypeVar("T")

# Torch has no type for most of these: the CPU's allocator, cuBLAS and cuDNN all raise a plain RuntimeError.
DEVICE_FAILURE = re.compile(
    r"^(\w*MemoryError|AcceleratorError|CudaError)\b|out of memory|not enough memory|allocate memory|bad_alloc"
    r"|(CUDA|HIP|cuDNN)( \w+)? error|(CU|HIP)[A-Z]+_STATUS_|unable to find (an engine|a valid cuDNN algorithm)",
    re.IGNORECASE | re.MULTILINE,
)


class Unsupported(Exception):
    """The code that was tried does not work here. The message is its error, in one line."""


def raise_if_device_failure(error: BaseException) -> None:
    """Raise the error again if it, or one that led to it, is a lack of memory or a fault of the device.

    Call it first in any broad `except`: such an error says nothing about the user's code or files.
    """
    if any(DEVICE_FAILURE.search(f"{type(link).__name__}: {link}") for link in error_chain(error)):
        raise error


def try_twice(trial: Callable[[], T]) -> T:
    """Return the result of `trial`, or raise Unsupported if its own code fails.

    It must fail twice, so that a transient device error with an unknown message is not blamed on the code.
    """
    for _ in range(2):
        try:
            with redirect_stderr(io.StringIO()):  # a traced network prints a traceback before it raises
                return trial()
        except Exception as error:
            raise_if_device_failure(error)
            cause = error_summary(error)
    raise Unsupported(cause)


@cache
def log_fallback(fallback: str, cause: str) -> None:
    """Print which fallback is used and why, once in each process."""
    print_stderr(f"note: {fallback} ({cause}).")
