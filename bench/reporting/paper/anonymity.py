"""Finding what would give an author away in the files of an anonymous submission."""

import getpass
import re
import socket
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

SIGNS = {
    "an absolute path": r"""(?:(?<![\w.:/)\]}*-])(?:~\w*|/[A-Za-z][\w.-]*)/[\w.-]+|\b[A-Za-z]:[\\/]+\w+[\\/])""",
    "an e-mail address": r"[\w.+-]+@[\w-]+(?:\.[\w-]+)*\.[A-Za-z]{2,}\b(?![\w.]*\s*[=(])",
    "an author's name": r"(?i)__author__|\bauthors?\s*[:=]|@author|\bcopyright\b|©|\b(?:written|created) by\b",
}
# Such a login or host names nobody.
ANONYMOUS = {"root", "user", "admin", "localhost", "ubuntu", "runner", "test"}
SHORTEST_NAME = 3


def giveaways(files: Mapping[str, str], private: Sequence[str], harmless: Sequence[str]) -> Iterator[str]:
    """Yield the place and the kind of each thing in the files' names and texts that may name an author.

    Args:
        files: The text of each file, by its name.
        private: Words that must not appear, besides this machine's name and the user's login.
        harmless: Pieces of text that only look like such things.
    """
    own = [name for name in _own_names() if len(name) >= SHORTEST_NAME and name.lower() not in ANONYMOUS]
    signs = dict(SIGNS)
    if words := [*private, *own]:
        signs["a private word, your login or this machine's name"] = (
            rf"(?i)(?<![^\W_])(?:{'|'.join(map(re.escape, words))})(?![^\W_])"
        )
    for name, text in files.items():
        for number, line in enumerate([name, *text.splitlines()]):
            for piece in harmless:
                line = line.replace(piece, " ")
            for kind, pattern in signs.items():
                if (found := re.search(pattern, line)) and not line.startswith("#!"):
                    place = f"{name}, line {number}" if number else f"the name {name}"
                    yield f"{place}: {found[0]!r} may be {kind}"


def _own_names() -> list[str]:
    host = socket.gethostname()
    return [getpass.getuser(), Path.home().name, host, host.partition(".")[0]]
