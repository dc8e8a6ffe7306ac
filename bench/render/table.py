"""A table that belongs to no format yet. All its text is plain, and each format escapes it."""

from collections.abc import Iterable
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Cell:
    text: str
    bold: bool = False
    notes: tuple[int, ...] = ()


@dataclass
class Table:
    title: str
    header: list[str]
    caption: list[str] = field(default_factory=list)
    rows: list[list[Cell]] = field(default_factory=list)
    groups: list[tuple[str, int]] = field(default_factory=list)  # headings over several columns, with their widths
    notes: dict[str, int] = field(default_factory=dict)

    def note(self, texts: Iterable[str]) -> tuple[int, ...]:
        """The numbers of these footnotes. Equal texts share one."""
        return tuple(sorted({self.notes.setdefault(text, len(self.notes) + 1) for text in texts}))

    @property
    def flat_header(self) -> list[str]:
        """For formats without headings that span columns."""
        over = [title for title, width in self.groups for _ in range(width)] or [""] * len(self.header)
        return [f"{group} {title}".strip() for group, title in zip(over, self.header, strict=True)]
