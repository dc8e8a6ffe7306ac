"""References to a function in a user's file, written as FILE.py:NAME."""

from collections.abc import Iterable
from pathlib import Path

from bench.core.errors import BadInput


def is_file_reference(name: str) -> bool:
    """Return whether a model or an attack is given as FILE.py:NAME."""
    return ".py:" in name or name.endswith(".py")


def split_reference(reference: str) -> tuple[Path, str]:
    """Return the file and the name in it."""
    file, separator, name = reference.rpartition(".py:")
    if not separator or not name.isidentifier():
        raise BadInput(f"{reference} names no function: write it as FILE.py:NAME")
    return Path(f"{file}.py").expanduser(), name


def without_folder(reference: str) -> str:
    """Return the reference as a record holds it."""
    if not is_file_reference(reference):
        return reference
    file, name = split_reference(reference)
    return f"{file.name}:{name}"


def distinct_names(references: Iterable[str]) -> dict[str, str]:
    """Return a unique name for each reference, with as few of its folders as possible."""
    parts = {}
    for reference in references:
        file, function = split_reference(reference)
        parts[reference] = (*file.parent.resolve().parts, f"{file.name}:{function}")
    names = {}
    for reference, own in parts.items():
        others = set(parts.values()) - {own}
        length = next(n for n in range(1, len(own) + 1) if all(other[-n:] != own[-n:] for other in others))
        names[reference] = "/".join(own[-length:])
    return names
