"""What a protocol file and a run's record hold of the tuning that chose a row's settings."""

from typing import Any, Literal, Self

from pydantic import Field, model_validator

from bench.core.config import Norm
from bench.records.storage import RecordPart

# Two numbers are the ends of a range. Any other values are choices.
Range = tuple[Any, ...]
TrialStatus = Literal["scored", "stopped", "masked", "one class", "failed"]


def is_interval(values: Range) -> bool:
    """Return whether the values are the two ends of a range. Otherwise they are choices."""
    return len(values) == 2 and all(type(value) in (int, float) for value in values)


class TuningBudget(RecordPart):
    """What was the same for every row that one `bench.tune` command tuned."""

    command: str  # with file names, and no folders
    protocol: str
    data: str
    norm: Norm
    trials: int
    seed: int
    images: int  # held out from training and from the choice of checkpoint. `margin` on them judged the trials
    stop_share: float | None = None  # a trial that was no better than chance after this share of the epochs stopped


class Trial(RecordPart):
    settings: dict[str, Any]  # the searched ones
    score: float | None = None  # in percent. A trial that failed has none
    status: TrialStatus = "scored"
    run: str  # its ID

    @property
    def can_win(self) -> bool:
        return self.status in ("scored", "stopped")


class RowSearch(RecordPart):
    """One row's trials. The first has the default settings."""

    variant: str | None = None
    ranges: dict[str, Range]
    trials: list[Trial] = Field(min_length=1)
    winner: int | None = None  # its number among the trials, from 1. Without one, the defaults stay

    @model_validator(mode="after")
    def _winner_is_a_trial(self) -> Self:
        if self.winner is not None and not 1 <= self.winner <= len(self.trials):
            raise ValueError(f"the winner must be the number of a trial, from 1 to {len(self.trials)}")
        return self

    @property
    def chosen(self) -> dict[str, Any]:
        return self.trials[(self.winner or 1) - 1].settings

    def csv_lines(self) -> list[dict[str, Any]]:
        """Return a line for each trial."""
        return [
            {"trial": number, "winner": number == self.winner}
            | trial.model_dump(exclude={"settings"})
            | {f"setting.{key}": value for key, value in trial.settings.items()}
            for number, trial in enumerate(self.trials, 1)
        ]


class Tuned(RowSearch):
    """The search behind a row, as its runs record it."""

    budget: TuningBudget
    # The keys of the recipe and of the row that were changed afterwards, so that the search did not cover them.
    changed_since: list[str] = []
