"""All that a user's model is built from: its code, and the files of weights and settings that it reads."""

import hashlib
from pathlib import Path

from pydantic import BaseModel

from bench.core.errors import BadInput
from bench.core.hashing import extended_digest
from bench.plugins.sources import UserCode


class Start(BaseModel):
    code: UserCode
    loaded: dict[Path, str]  # a hash of each file's content

    @classmethod
    def of(cls, code: UserCode, files: set[Path]) -> "Start":
        return cls(code=code, loaded={file: _content_hash(file) for file in sorted(files)})

    @property
    def hash(self) -> str:
        return extended_digest(self.code.hash, sorted(self.loaded.values()))

    def check_unchanged(self) -> None:
        """Raise if a file that the model loads is not what it was at launch."""
        for file, content in self.loaded.items():
            if not file.is_file() or _content_hash(file) != content:
                raise BadInput(
                    f"{file}, which the model loads, has changed since this run was launched: restore it, or launch "
                    "again for new runs"
                )


def _content_hash(file: Path) -> str:
    with file.open("rb") as content:
        return hashlib.file_digest(content, "sha256").hexdigest()[:16]
