"""A table that belongs to no format yet. All its text is plain, and each format escapes it."""

from collections.abc import Iterable
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Cell:
    text: str
    bold: bool = False
    notes: tuple[int, ...] = ()  # the numbers of its footnotes, from `Table.note`


@dataclass
class Table:
    title: str
    header: list[str]
    caption: list[str] = field(default_factory=list)
    rows: list[list[Cell]] = field(default_factory=list)
    groups: list[tuple[str, int]] = field(default_factory=list)  # headings over several columns, with their widths
    notes: dict[str, int] = field(default_factory=dict)  # each footnote's number, by its text

    def note(self, texts: Iterable[str]) -> tuple[int, ...]:
        """Add these footnotes to the table, and return their numbers in order. Equal texts share one."""
        numbers = set()
        for text in texts:
            if text not in self.notes:
                self.notes[text] = len(self.notes) + 1
            numbers.add(self.notes[text])
        return tuple(sorted(numbers))

    @property
    def flat_header(self) -> list[str]:
        """The header with each group's heading before its columns' titles, for formats that cannot span columns."""
        over = [title for title, width in self.groups for _ in range(width)] or [""] * len(self.header)
        return [f"{group} {title}".strip() for group, title in zip(over, self.header, strict=True)]
