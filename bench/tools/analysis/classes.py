"""The table and the figure of per-class and worst-class accuracy."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pandas as pd

from bench.core.errors import BadInput
from bench.core.formatting import first_few
from bench.records.columns import CLEAN
from bench.reporting.leaderboard.board import WORST, Board, Summary
from bench.reporting.leaderboard.ranking import Ranking
from bench.reporting.render.plotting import PAGE_INCHES, drawing, wrapped
from bench.reporting.render.table import NOTHING, Cell, Table
from bench.tools.analysis.class_scores import class_scores, score_key
from bench.tools.analysis.output import publish
from bench.tools.analysis.stored import find_board, stored_column

MAX_NAMED_CLASSES = 12  # in the figure, where more have no room for their names and numbers
FEW_IMAGES = 30  # of a class. Its accuracy then has a standard error of up to 9 points


def classes(folders: Sequence[Path], leaderboard: str | None, attack: str | None, data: Path, out: Path) -> None:
    """Write each class's accuracy into `out`, from stored scores.

    Args:
        folders: An experiment's folder, or some of its runs.
        leaderboard: The stem of one of its leaderboards' files. The default is the one with the most runs.
        attack: The column to show beside clean accuracy. The default is the one that ranks the leaderboard.
        data: The folder that the data set is in.
        out: The folder to write in.
    """
    board, runs = find_board(folders, leaderboard)
    ranking = Ranking.of(board)
    shown = list(dict.fromkeys([CLEAN, stored_column(board, attack) if attack else ranking.column]))
    size = min(ranking.images if column == WORST else board.columns[column].size for column in shown)
    frame = class_scores([board], data, size)
    frame = frame[frame.run.isin(set(map(str, runs)))]
    scores = {_heading(board, column): frame[frame.score == score_key(board, column)] for column in shown}
    if empty := [heading for heading, lines in scores.items() if lines.empty]:
        raise BadInput(f"no run has its {empty[0]} score yet: python -m bench.status says what is missing")

    titles = {row.name: row.title for row in board.rows if any(each.folder.path in runs for each in row.results)}
    table = _table(ranking, titles, scores)
    _draw(titles, scores, out / "classes")
    publish(out / "classes", table, frame.drop(columns="run").round(4).to_dict("records"))  # type: ignore[arg-type]


def _heading(board: Board, column: str) -> str:
    return "Robust" if column == WORST else board.title(column)


def _table(ranking: Ranking, titles: dict[str, str], scores: dict[str, pd.DataFrame]) -> Table:
    board = ranking.board
    clean = board.columns[CLEAN]
    images = "test images" if clean.split == "test" else "held-out images"
    counts = next(iter(scores.values())).groupby("label").images.first()
    caption = [
        f"Accuracy in percent of the {clean.checkpoint} checkpoints of {board.folder}, at {clean.threat.shown}.",
        f"All are on the same {counts.sum():,} {images}, from {counts.min():,} to {counts.max():,} a class.",
        "The worst class is found for each seed, and its accuracy is then averaged over the seeds.",
    ]
    if "Robust" in scores:
        caption.append(f"Robust is the worst case over {', '.join(map(board.title, ranking.attacks))}.")
    table = Table("Accuracy by class", ["Method"], caption, groups=[("", 1)], alignments="l" + "rrl" * len(scores))
    for heading in scores:
        table.header += ["overall", "worst class", "which"]
        table.groups.append((heading, 3))
    if unseen := board.spec.data.classes - len(counts):
        caption.append(f"The classes that have no scored image are left out: {unseen} of {board.spec.data.classes}.")
    if counts.min() < FEW_IMAGES:
        caption.append("With so few images of a class, chance alone makes the worst class look worse than it is.")
    for name, title in titles.items():
        table.rows.append(
            [Cell(title), *(cell for lines in scores.values() for cell in _cells(lines[lines.row == name]))]
        )
    return table


def _cells(lines: pd.DataFrame) -> list[Cell]:
    """Return one row's accuracy over all images, that of its worst class, and the classes that are worst in a run."""
    runs = [run for _, run in lines.groupby("run")]
    overall = Summary.of(float(np.average(run.accuracy, weights=run.images)) for run in runs)
    worst = Summary.of(float(run.accuracy.min()) for run in runs)
    if not (overall and worst):
        return [NOTHING] * 3
    is_worst = lines.accuracy == lines.groupby("run").accuracy.transform("min")
    names = lines[is_worst].sort_values("label").drop_duplicates("label")["name"]
    return [Cell(overall.shown(".1f")), Cell(worst.shown(".1f")), Cell(first_few(names.tolist()))]


def _draw(titles: dict[str, str], scores: dict[str, pd.DataFrame], stem: Path) -> None:
    """Draw a heat map of rows against classes for each score. Many classes are sorted by their mean accuracy."""
    with drawing(stem, PAGE_INCHES, 1.1 + 0.22 * len(titles)) as figure:
        panels = figure.subplots(1, len(scores), sharey=True, squeeze=False)[0]
        for axes, (heading, lines) in zip(panels, scores.items(), strict=True):
            means = lines.pivot_table("accuracy", "row", "label").reindex(list(titles))
            is_named = means.shape[1] <= MAX_NAMED_CLASSES
            values = (means if is_named else means[means.mean().sort_values(kind="stable").index]).to_numpy()
            image = axes.imshow(values, cmap="cividis", vmin=0, vmax=100, aspect="auto", interpolation="nearest")
            axes.set_title(f"{heading} accuracy (%)")
            axes.set_yticks(range(len(titles)), [wrapped(title, 36) for title in titles.values()])
            if not is_named:
                axes.set(xlabel="Classes, from the lowest mean accuracy up", xticks=[])
                continue
            names = lines.groupby("label")["name"].first().tolist()
            slant = {"rotation": 45, "ha": "right", "rotation_mode": "anchor"} if max(map(len, names)) > 2 else {}
            axes.set_xticks(range(len(names)), names, **slant)
            axes.set_xlabel("Class")
            for (row, label), value in np.ndenumerate(values):
                if not np.isnan(value):
                    colour = "black" if value > 50 else "white"
                    axes.text(label, row, f"{value:.0f}", ha="center", va="center", color=colour, size=6)
        figure.colorbar(image, ax=panels, aspect=5 + len(titles), pad=0.01)
