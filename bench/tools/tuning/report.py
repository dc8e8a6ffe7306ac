"""The table of winners, and the table and figures of all trials."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from matplotlib.lines import Line2D

from bench.core.files import write_text
from bench.core.formatting import format_value, pluralize
from bench.planning.tuned import TuningTable
from bench.records.tuning import RowSearch, Trial, is_interval
from bench.reporting.render.formats import csv, markdown
from bench.reporting.render.plotting import BLUE, GREEN, VERMILLION, drawing
from bench.reporting.render.table import NOTHING, Cell, Table
from bench.tools.tuning.space import edge_of, is_logarithmic, value_at

# For a method's rows: plain, then the two with QUB.
STYLES = ((BLUE, "o"), (VERMILLION, "s"), (GREEN, "^"))
PANEL_INCHES = 2.1
STATUSES = (
    "A trial is masked if Square broke most of the images that the gradient search left. It cannot win, and neither "
    "can one that failed or that predicts one class. A stopped trial ended early."
)
NO_WINNER = "The default trial cannot win, and no trial that can beats it, so the defaults stay: try other ranges."


def winners_table(tuning: TuningTable) -> Table:
    """Return each row's default score and winner. A footnote points out a winner at the edge of its range."""
    budget = (
        f"{pluralize(tuning.trials, 'trial')} for each row under {tuning.protocol}, on seed {tuning.seed}. Scores are "
        f"percent under margin, on {tuning.images:,} held-out training images that chose no checkpoint."
    )
    caption = [budget, "A winner's score is the best of several, so it is biased upwards: report fresh seeds."]
    if tuning.stop_share:
        caption.append(f"A trial stopped if it was no better than chance after {tuning.stop_share:.0%} of its epochs.")
    table = Table("Winners", ["Row", "Default", "Winner", "Trial", "Settings"], caption, alignments="lrrrl")
    for name, search in tuning.rows.items():
        failed = sum(trial.status == "failed" for trial in search.trials)
        failures = [f"{pluralize(failed, 'trial')} failed: bench.status says why, and --redo repeats them."]
        row = Cell(name, notes=table.note(failures if failed else []))
        default = _score(search.trials[0])
        if search.winner is None:
            table.rows.append([row, default, NOTHING, NOTHING, Cell("No winner", notes=table.note([NO_WINNER]))])
            continue
        edges = [
            f"{key} is at the {edge} edge of its range, so a better value may lie beyond: widen the range."
            for key, value in search.chosen.items()
            if (edge := edge_of(search.ranges[key], value))
        ]
        best = _score(search.trials[search.winner - 1])
        settings = Cell(_in_words(search.chosen), notes=table.note(edges))
        table.rows.append([row, default, best, Cell(str(search.winner)), settings])
    return table


def write_trials(folder: Path, tuning: TuningTable, *, figures: bool) -> None:
    """Write trials.md, trials.csv and a figure for each method into `folder`."""
    folder.mkdir(parents=True, exist_ok=True)
    by_method: dict[str, dict[str, RowSearch]] = {}
    for name, search in tuning.rows.items():
        by_method.setdefault(name.partition("+")[0], {})[name] = search
    blocks = [markdown(winners_table(tuning), level=1), f"{STATUSES}\n"]
    for method, rows in by_method.items():
        blocks.append(markdown(_trials_table(method, rows)))
        if figures and any(search.ranges for search in rows.values()):
            _draw(folder / method, rows)
            blocks.append(f"![Score against each setting]({method}.png)\n")
    write_text(folder / "trials.md", "\n".join(blocks), durable=False)
    records = [{"row": name} | line for name, search in tuning.rows.items() for line in search.csv_lines()]
    write_text(folder / "trials.csv", csv(records), durable=False)


def _trials_table(method: str, rows: Mapping[str, RowSearch]) -> Table:
    ranges = {key: values for search in rows.values() for key, values in search.ranges.items()}
    caption = [
        f"{key}: {(' to ' if is_interval(each) else ', ').join(map(format_value, each))}"
        for key, each in ranges.items()
    ]
    table = Table(method, ["Row", "Trial", *ranges, "Score", "Status"], caption)
    for name, search in rows.items():
        for number, trial in enumerate(search.trials, 1):
            values = [Cell(format_value(trial.settings[key])) if key in trial.settings else NOTHING for key in ranges]
            score = _score(trial, bold=number == search.winner)
            status = Cell("" if trial.status == "scored" else trial.status)
            table.rows.append([Cell(name), Cell(str(number)), *values, score, status])
    return table


def _draw(stem: Path, rows: Mapping[str, RowSearch]) -> None:
    """Draw a panel for each setting, with every trial's score. A failed trial is drawn at 0."""
    ranges = {key: values for search in rows.values() for key, values in search.ranges.items()}
    with drawing(stem, max(2, len(ranges)) * PANEL_INCHES, PANEL_INCHES) as figure:
        panels = figure.subplots(1, len(ranges), sharey=True, squeeze=False)[0]
        for axes, (key, values) in zip(panels, ranges.items(), strict=True):
            for search, (colour, marker) in zip(rows.values(), STYLES, strict=False):
                for number, trial in enumerate(search.trials if key in search.ranges else (), 1):
                    value = trial.settings[key] if is_interval(values) else format_value(trial.settings[key])
                    fill = colour if number == search.winner else "none"
                    shape = marker if trial.can_win else "x"
                    axes.plot([value], [trial.score or 0], shape, color=colour, mfc=fill, ms=4, clip_on=False)
            if is_logarithmic(values):
                axes.set_xscale("log")
                axes.minorticks_off()
            if is_interval(values):
                ticks = [value_at(values, share) for share in (0, 0.5, 1)]
                axes.set_xticks(ticks, [format_value(tick) for tick in ticks])
            axes.set_xlabel(key)
        panels[0].set(ylabel="Score under margin (%)", ylim=(0, None))
        handles = [
            Line2D([], [], color=colour, marker=marker, mfc="none", ls="") for colour, marker in STYLES[: len(rows)]
        ]
        title = "Winners are filled. Crosses are trials that cannot win"
        figure.legend(handles, rows, loc="outside upper center", ncols=len(rows), title=title)


def _score(trial: Trial, *, bold: bool = False) -> Cell:
    return NOTHING if trial.score is None else Cell(f"{trial.score:.1f}", bold)


def _in_words(settings: Mapping[str, Any]) -> str:
    return ", ".join(f"{key}={format_value(value)}" for key, value in settings.items())
