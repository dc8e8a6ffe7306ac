"""Searching a supplement's files for text that may identify an author."""

import getpass
import re
import socket
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

PATTERNS = {
    "an absolute path": r"""(?:(?<![\w.:/)\]}*-])(?:~\w*|/[A-Za-z][\w.-]*)/[\w.-]+|\b[A-Za-z]:[\\/]+\w+[\\/])""",
    # Anchored at a word's start, or the search would be quadratic in a record's long strings of bits.
    "an e-mail address": r"(?<![\w.+-])[\w.+-]+@[\w-]+(?:\.[\w-]+)*\.[A-Za-z]{2,}\b(?![\w.]*\s*[=(])",
    "an author's name": (
        r"(?i)__author__|\bauthors?\s*[:=]|@author|\bcopyright\b|©"
        r"|\b(?:written|created) by\b(?! bench\.)"  # as a tuned protocol says of itself
    ),
}
# Logins and host names that identify nobody.
GENERIC_NAMES = {"root", "user", "admin", "localhost", "ubuntu", "runner", "test"}
SHORTEST_NAME = 3


def find_identifying_text(files: Mapping[str, str], private: Sequence[str], harmless: Sequence[str]) -> Iterator[str]:
    """Yield the location and the kind of each thing in the files' names and texts that may name an author.

    Args:
        files: The text of each file, by its name.
        private: Words that must not appear, besides this machine's name and the user's login.
        harmless: Pieces of text that only look like such things.
    """
    own = [name for name in _own_names() if len(name) >= SHORTEST_NAME and name.lower() not in GENERIC_NAMES]
    patterns = dict(PATTERNS)
    if words := [*private, *own]:
        patterns["a private word, your login or this machine's name"] = (
            rf"(?i)(?<![^\W_])(?:{'|'.join(map(re.escape, words))})(?![^\W_])"
        )
    for name, text in files.items():
        for number, line in enumerate([name, *text.splitlines()]):
            for piece in harmless:
                line = line.replace(piece, " ")
            for kind, pattern in patterns.items():
                if (found := re.search(pattern, line)) and not line.startswith("#!"):
                    location = f"{name}, line {number}" if number else f"the name {name}"
                    yield f"{location}: {found[0]!r} may be {kind}"


def _own_names() -> list[str]:
    host = socket.gethostname()
    return [getpass.getuser(), Path.home().name, host, host.partition(".")[0]]
