"""Errors that are the user's to fix, and so are shown without a traceback."""

import re
from collections.abc import Iterable
from difflib import get_close_matches


class BadInput(ValueError):
    """Its message names the cause and the fix. A command exits with status 2."""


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
    first_line = str(error).strip().partition("\n")[0]
    if isinstance(error, BadInput):
        return first_line
    return f"{type(error).__name__}: {first_line}".rstrip(": ")


def without_paths(text: str) -> str:
    """Return the text with each absolute path cut down to its last part."""
    return re.sub(r"(?<![\w.])(?:[A-Za-z]:)?(?:[/\\][^/\\'\"\n:]+)+[/\\]", "", text)
