"""Writing files so that a kill or a full disk never leaves half of one."""

import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from bench.core.errors import as_disk_full

TEMPORARY_SUFFIX = ".tmp"


@contextmanager
def atomic_write(path: Path, *, durable: bool = True) -> Iterator[BinaryIO]:
    """Yield a temporary file that is renamed to `path` once it is complete. `durable` adds an fsync."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = path.with_name(f".{path.name}.{secrets.token_hex(4)}{TEMPORARY_SUFFIX}")
    try:
        with temporary.open("wb") as file:
            yield file
            if durable:
                file.flush()
                os.fsync(file.fileno())
        temporary.replace(path)
    except Exception as error:
        if full := as_disk_full(error, path):
            raise full from error
        raise
    finally:
        temporary.unlink(missing_ok=True)


def write_text(path: Path, text: str, *, durable: bool = True) -> None:
    """Replace `path` with the text in UTF-8, atomically."""
    with atomic_write(path, durable=durable) as file:
        file.write(text.encode())


def remove_leftovers(path: Path) -> None:
    """Delete the temporary files that killed writers of `path` left behind."""
    for temporary in path.parent.glob(f".{path.name}.*{TEMPORARY_SUFFIX}"):
        temporary.unlink(missing_ok=True)
