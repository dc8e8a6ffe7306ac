"""Reading and writing records. Each is written in today's format, and read in that of any release."""

import json
from pathlib import Path
from typing import Self

from pydantic import BaseModel, ConfigDict, ValidationError

from bench.core.errors import BadInput
from bench.core.files import write_text
from bench.core.migrate import FORMAT, upgrade_record


class Unreadable(BadInput):
    """A damaged or unrelated file, where a record should be."""


class RecordPart(BaseModel):
    """A part of a record."""

    model_config = ConfigDict(frozen=True, protected_namespaces=())


class Record(RecordPart):
    """The contents of one JSON file. The default of a field is what older records mean without it, so it stays."""

    def text(self) -> str:
        content = json.loads(self.model_dump_json())
        return json.dumps({"format": FORMAT, **content}, indent=1, ensure_ascii=False) + "\n"

    def write(self, path: Path, *, durable: bool = True) -> None:
        """Write the record atomically. `durable` adds an fsync."""
        write_text(path, self.text(), durable=durable)

    @classmethod
    def read(cls, path: Path) -> Self | None:
        """Return the record at `path`, or None if there is no such file."""
        try:
            content = json.loads(path.read_bytes())
            version = content["format"]
            if version <= FORMAT:
                upgrade_record(cls.__name__, content)
                return cls.model_validate(content)
        except FileNotFoundError:
            return None
        except (ValueError, KeyError, TypeError, AttributeError, IsADirectoryError) as error:
            if isinstance(error, ValidationError) and {e["type"] for e in error.errors()} == {"extra_forbidden"}:
                raise BadInput(f"{path} has settings that this fatbench does not know: upgrade it") from None
            raise Unreadable(f"{path} is damaged, or is not a fatbench record") from None
        raise BadInput(f"{path} has record format {version}, and this fatbench reads up to {FORMAT}: upgrade it")
