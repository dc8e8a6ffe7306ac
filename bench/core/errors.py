"""Errors that are the user's to fix, and so are shown without a traceback."""

import errno
import re
import signal
from collections.abc import Iterable, Iterator
from difflib import get_close_matches


class BadInput(ValueError):
    """Its message names the cause and the fix. A command exits with status 2."""


class DiskFull(OSError):
    """There is no room for a file, on the disk or in the user's quota."""

    def __str__(self) -> str:
        disk = f"the disk that holds {self.filename}" if self.filename else "the disk"
        return f"{disk} is full ({self.strerror}): make room, and give the same command again"


def unknown_name_error(kind: str, name: str, known: Iterable[str]) -> BadInput:
    """Return the error for a name that is not among `known`. It suggests the nearest one, or lists them all."""
    names = list(known)
    # A key may be in the wrong section.
    moved = [each for each in names if each.rpartition(".")[2] == name.rpartition(".")[2]]
    if nearest := get_close_matches(name.lower(), moved or names, n=1, cutoff=0 if moved else 0.5):
        return BadInput(f"unknown {kind} {name!r}: did you mean {nearest[0]!r}?")
    return BadInput(f"unknown {kind} {name!r}: choose from {', '.join(names) or 'none'}")


def error_summary(error: BaseException) -> str:
    """Return an exception as one line of text."""
    if full := as_disk_full(error):
        return str(full)
    first_line = str(error).strip().partition("\n")[0]
    if isinstance(error, BadInput):
        return first_line
    return f"{type(error).__name__}: {first_line}".rstrip(": ")


def error_chain(error: BaseException) -> Iterator[BaseException]:
    """Yield the error, and then each one that led to it."""
    link: BaseException | None = error
    while link is not None:
        yield link
        link = link.__cause__ or link.__context__


def as_disk_full(error: BaseException, file: object = None) -> DiskFull | None:
    """Return the error as DiskFull if a lack of room led to it. `torch.save` hides that behind an error of its own."""
    for link in error_chain(error):
        if isinstance(link, OSError) and link.errno in (errno.ENOSPC, errno.EDQUOT):
            return DiskFull(link.errno, link.strerror, file or link.filename)
    return None


def describe_death(status: int) -> str:
    """Return how a process ended, from its return code, which is minus the number of a signal that killed it."""
    death = f"died with exit status {status}"
    if status >= 0:
        return death
    hint = ", which usually means too little memory" if -status == signal.SIGKILL else ""
    return f"{death} ({signal.strsignal(-status)}){hint}"


def without_paths(text: str) -> str:
    """Return the text with each absolute path cut down to its last part."""
    return re.sub(r"(?<![\w.])(?:[A-Za-z]:)?(?:[/\\][^/\\'\"\n:]+)+[/\\]", "", text)
