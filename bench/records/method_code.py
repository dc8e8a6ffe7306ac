"""The copy of its method's code that a run keeps, so that a later edit can be compared with it."""

from contextlib import suppress
from pathlib import Path
from typing import Self

from bench.plugins.sources import Module, UserCode, relative_file
from bench.records.storage import Record, Unreadable


class MethodCode(Record):
    code: str  # its hash
    source: UserCode  # with file names that start from the modules' own

    @classmethod
    def of(cls, code: str, source: UserCode) -> Self:
        modules = {
            name: Module(file=relative_file(name, module), text=module.text) for name, module in source.modules.items()
        }
        return cls(code=code, source=UserCode(main=source.main, modules=modules))

    @classmethod
    def stored(cls, file: Path, code: str) -> Self | None:
        """Return the copy in `file`, if it is whole and is of the code with this hash."""
        with suppress(Unreadable):
            if (copy := cls.read(file)) and copy.code == code:
                return copy
        return None
