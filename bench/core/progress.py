"""Showing on stderr what a command is doing, once that has taken a few seconds."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from threading import Event, Thread

from bench.core.cli import print_stderr

INTERVAL_SECONDS = 3.0


@contextmanager
def show_progress(step: str) -> Iterator[Callable[[str], None]]:
    """Yield a function that sets the current step, which is `step` at first.

    Every few seconds the current step is printed, unless it has been already. So quick work prints nothing.
    """
    is_over = Event()

    def set_step(text: str) -> None:
        nonlocal step
        step = text

    def print_steps() -> None:
        printed = None
        while not is_over.wait(INTERVAL_SECONDS):
            if step != printed:
                print_stderr(printed := step)

    printer = Thread(target=print_steps, daemon=True)
    printer.start()
    try:
        yield set_step
    finally:
        is_over.set()
        printer.join()
