"""Reading and writing records, so that every release opens what another has stored, or says why it cannot."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from pydantic import BaseModel, ConfigDict, ValidationError

from bench.common.errors import BadInput
from bench.common.files import write_text

FIRST_FORMAT = 1
LATEST_FORMAT = 3


class Unreadable(BadInput):
    """A torn or foreign file, where a record should be."""


@dataclass(frozen=True)
class Later:
    """Annotates a key that the first release did not have. It is left out of a record while it has its default.

    `format` is the oldest that reads the record rightly when the key is there. A reader skips keys that it does not
    know, so it stays 1 for a key that only informs. With `values`, the key itself is old, and only those are later.
    """

    format: int = FIRST_FORMAT
    values: tuple[str, ...] = ()


class Part(BaseModel):
    model_config = ConfigDict(frozen=True, protected_namespaces=())


class Record(Part):
    def text(self) -> str:
        """Return the record as JSON, in the oldest format that can hold it."""
        content = json.loads(self.model_dump_json())
        version = max(_drop_unused_keys(self, content), self._implied_format())
        return json.dumps({"format": version, **content}, indent=1, ensure_ascii=False) + "\n"

    def _implied_format(self) -> int:
        """Return the format that the record needs for what its fields mean together."""
        return FIRST_FORMAT

    def write(self, path: Path, *, durable: bool = True) -> None:
        """Write the record. A durable one survives a power cut."""
        write_text(path, self.text(), durable=durable)

    @classmethod
    def read(cls, path: Path) -> Self | None:
        """Return the record at `path`, or None if there is no such file."""
        try:
            content = json.loads(path.read_bytes())
            version = content["format"]
            if version <= LATEST_FORMAT:
                return cls.model_validate(content)
        except FileNotFoundError:
            return None
        except (ValueError, KeyError, TypeError, IsADirectoryError) as error:
            if isinstance(error, ValidationError) and {e["type"] for e in error.errors()} == {"extra_forbidden"}:
                raise BadInput(f"{path} has settings that this fatbench does not know: upgrade it") from None
            raise Unreadable(f"{path} is damaged, or is not a fatbench record") from None
        raise BadInput(f"{path} has record format {version}, and this fatbench reads up to {LATEST_FORMAT}: upgrade it")


def format_of(part: BaseModel) -> int:
    """Return the oldest format that can hold a part of a record."""
    return _drop_unused_keys(part, part.model_dump(mode="json"))


def _drop_unused_keys(value: object, content: Any) -> int:
    """Edit `content`, the JSON form of `value`, and return the format that the rest needs."""
    formats = [FIRST_FORMAT]
    if isinstance(value, list | tuple):
        formats += map(_drop_unused_keys, value, content)
    elif isinstance(value, BaseModel):
        for name, field in type(value).model_fields.items():
            held = getattr(value, name)
            marks = [mark for mark in field.metadata if isinstance(mark, Later)]
            if held == field.default and any(not mark.values for mark in marks):
                del content[name]
            else:
                formats += [mark.format for mark in marks if not mark.values or held in mark.values]
                formats.append(_drop_unused_keys(held, content[name]))
    return max(formats)
