"""What the drawing of one of a paper's figures is given, and what it hands back."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from bench.core.formatting import count
from bench.reporting.leaderboard.board import Summary
from bench.reporting.paper.config import PaperConfig
from bench.reporting.paper.line_styles import LineStyle
from bench.reporting.paper.queries import QueryResult
from bench.reporting.paper.titles import experiment_title

# The narrowest column among the usual conference styles, so that text is never scaled down.
WIDTH_INCHES = 3.25
HEIGHT_INCHES = 2.2


@dataclass
class FigureContext:
    outline: PaperConfig
    answers: list[QueryResult]  # one for each value of a sweep, and otherwise just one
    looks: dict[str, LineStyle]  # by row, in the order of the legend
    stem: Path
    numbers: list[dict[str, Any]] = field(default_factory=list)  # all that is drawn

    @property
    def where(self) -> str:
        """The experiment's title."""
        return experiment_title(self.outline, self.answers[0])

    def title(self, row: str) -> str:
        return self.answers[0].titles[row]

    def record(self, row: str, x: object, y: Summary) -> None:
        """Note a point that is drawn."""
        self.numbers.append({"row": row, "x": x} | vars(y))

    def spread(self, marks: str) -> str:
        """Return a sentence on what the bands or the bars show."""
        seeds = len(set(self.answers[0].protocol.settings.seeds))
        return f"{marks}: ± 1 s.d. over {count(seeds, 'seed')}." if seeds > 1 else "One seed."
