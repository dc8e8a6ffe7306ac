"""A table as plain text, which each output format escapes."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from string import ascii_lowercase


@dataclass(frozen=True)
class Cell:
    text: str
    bold: bool = False
    notes: tuple[int, ...] = ()  # the numbers of its footnotes, from `Table.note`


NOTHING = Cell("-")
TICK = Cell("\N{CHECK MARK}")


@dataclass
class Table:
    title: str
    header: list[str]
    caption: list[str] = field(default_factory=list)
    rows: list[list[Cell]] = field(default_factory=list)
    groups: list[tuple[str, int]] = field(default_factory=list)  # headings over several columns, with their widths
    notes: dict[str, int] = field(default_factory=dict)  # each footnote's number, by its text
    alignments: str = ""  # l, c or r for each column

    @property
    def sides(self) -> str:
        """How each column is aligned. By default the first is to the left, and the others are to the right."""
        return self.alignments or "l" + "r" * (len(self.header) - 1)

    def note(self, texts: Iterable[str]) -> tuple[int, ...]:
        """Add these footnotes to the table, and return their numbers in order. Equal texts share one."""
        numbers = set()
        for text in texts:
            if text not in self.notes:
                self.notes[text] = len(self.notes) + 1
            numbers.add(self.notes[text])
        return tuple(sorted(numbers))

    def flat_header(self, header: list[Cell]) -> list[Cell]:
        """Return the header with each group's heading before its columns' titles, for formats that cannot span."""
        over = [title for title, width in self.groups for _ in range(width)] or [""] * len(header)
        return [replace(cell, text=f"{group} {cell.text}".strip()) for group, cell in zip(over, header, strict=True)]

    def with_shared_notes_in_header(self) -> tuple[list[Cell], list[list[Cell]]]:
        """Return the header and the rows. A footnote on every cell of a column moves to the column's heading."""
        header = []
        columns = []
        for index, title in enumerate(self.header):
            cells = [row[index] for row in self.rows]
            filled = [cell for cell in cells if cell != NOTHING]
            common = set.intersection(*(set(cell.notes) for cell in filled)) if len(filled) > 1 else set()
            header.append(Cell(title, notes=tuple(sorted(common))))
            columns.append([replace(cell, notes=tuple(n for n in cell.notes if n not in common)) for cell in cells])
        return header, [list(row) for row in zip(*columns, strict=True)]


def mark(number: int) -> str:
    """Return the letters of a footnote: a to z, then aa and on. A digit after a figure would read as an exponent."""
    before, last = divmod(number - 1, len(ascii_lowercase))
    return (mark(before) if before else "") + ascii_lowercase[last]
