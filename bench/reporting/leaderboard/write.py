"""Writing leaderboards, and the index that lists them, to disk."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import quote

from bench.core.cli import print_stderr
from bench.core.config import NORMS, Recipe
from bench.core.errors import BadInput
from bench.core.files import write_text
from bench.core.formatting import format_eps
from bench.core.parsing import flatten_dict
from bench.records.columns import CLEAN
from bench.records.differences import differences_by_name
from bench.records.locks import Lock
from bench.records.run_folder import leaderboard_name
from bench.records.scores import Measurement
from bench.reporting.leaderboard import export, pages
from bench.reporting.leaderboard.board import Board
from bench.reporting.leaderboard.collect import collect
from bench.reporting.leaderboard.figure_files import update_figures
from bench.reporting.leaderboard.ranking import Ranking
from bench.reporting.leaderboard.side_by_side import side_by_side_table
from bench.reporting.render import formats

INDEX_HEADER = "| Leaderboard | Data | Model | Norm | Trained at | Scored at | Set apart by | Rows | Complete |"


def report(folders: Sequence[Path], out: Path | None, *, figures: bool) -> list[Board]:
    """Write, print and return the folders' leaderboards. They go under `out`, or else into the first results folder."""
    boards = read(folders)
    root = out or _root(folders[0])
    for ranking in map(Ranking.of, boards):
        write_board(ranking, root / ranking.board.folder, figures=figures)
        _show(ranking, root / ranking.board.folder)
    write_index(root)
    return boards


def refresh(experiment_dir: Path, *, figures: bool) -> list[Board]:
    """Rewrite and return the leaderboards in an experiment's folder, and rewrite the index above it."""
    boards = write_experiment(experiment_dir, figures=figures)
    write_index(experiment_dir.parent)
    return boards


def write_experiment(experiment_dir: Path, *, figures: bool, show: Sequence[Measurement] = ()) -> list[Board]:
    """Rewrite and return the leaderboards in an experiment's folder. Print those with a measurement in `show`.

    The index reads every experiment, so a caller with many of them writes it once, afterwards.
    """
    # One writer at a time, or the slower of two would leave its older table behind.
    with Lock.wait_for(experiment_dir / "claims", "tables"):
        boards = read([experiment_dir])
        rankings = list(map(Ranking.of, boards))
        for ranking in rankings:
            write_board(ranking, experiment_dir.parent / ranking.board.folder, figures=figures)
    for board, ranking in zip(boards, rankings, strict=True):
        if any(board.view == leaderboard_name(measurement, board.spec) for measurement in show):
            _show(ranking, experiment_dir)
    return boards


def board_of(experiment_dir: Path, measurement: Measurement) -> Board:
    """Return the leaderboard that a measurement belongs to, among those in an experiment's folder."""
    return next(board for board in read([experiment_dir]) if board.view == leaderboard_name(measurement, board.spec))


def paper(folders: Sequence[Path], out: Path | None, names: str, grid: str, columns: str | None) -> None:
    """Write and print leaderboards side by side. `names`, `grid` and `columns` are as in `side_by_side_table`."""
    table, records = side_by_side_table(read(folders), names, grid, columns)
    stem = (out or _root(folders[0])) / "paper"
    document = {"format": 1, "about": table.caption, "rows": records}
    _write_formats(stem, formats.markdown(table, 1), formats.latex(table), records, document)
    formats.show(table)
    print_stderr(f"Written to {stem}.md, .tex, .csv and .json")


def write_board(ranking: Ranking, folder: Path, *, figures: bool) -> None:
    """Write a leaderboard into `folder` as two Markdown pages, LaTeX, CSV and JSON, and its figures if asked."""
    board = ranking.board
    on_first, on_second = update_figures(ranking, folder) if figures else ({}, {})
    write_text(folder / pages.details_file(board), pages.second_page(ranking, on_second), durable=False)
    lines = export.ranked_lines(ranking)
    document = export.document(ranking, lines)
    _write_formats(folder / board.view, pages.first_page(ranking, on_first), pages.latex_page(ranking), lines, document)


def read(folders: Sequence[Path]) -> list[Board]:
    """Return the folders' leaderboards, printing any warnings. Raise BadInput for a missing folder or no runs."""
    for folder in folders:
        if not folder.is_dir():
            raise BadInput(f"there is no folder {folder}: check --results")
        _warn_of_packed_runs(folder)
    if boards := collect(folders, lambda message: print_stderr(f"warning: {message}")):
        return boards
    raise BadInput(f"there are no runs in {folders[0]}: check --results, or start some with python -m bench.run")


def _warn_of_packed_runs(folder: Path) -> None:
    """Name the experiments whose runs are only in an archive, as the large ones in results/reference are."""
    for archive in sorted([*folder.glob("runs.tar.gz"), *folder.glob("*/runs.tar.gz")]):
        if not (archive.parent / "runs").is_dir():
            print_stderr(f"warning: the runs in {archive} are left out: unpack them there, with tar -xzf runs.tar.gz")


def _root(folder: Path) -> Path:
    """Return the results folder, given itself or one experiment's folder in it."""
    return folder.absolute().parent if any(folder.glob("runs/*/spec.json")) else folder


def _show(ranking: Ranking, folder: Path) -> None:
    pages.show(ranking)
    print_stderr(f"Written to {folder / ranking.board.view}.md, .csv, .json and .tex")


def _write_formats(stem: Path, markdown: str, latex: str, lines: list[dict[str, Any]], document: object) -> None:
    texts = {"md": markdown, "csv": formats.csv(lines), "json": json.dumps(document, indent=1) + "\n"}
    for suffix, text in texts.items():
        write_text(stem.with_name(f"{stem.name}.{suffix}"), text, durable=False)
    formats.write_latex(stem.with_name(f"{stem.name}.tex"), latex)


class IndexLine(NamedTuple):
    """What the index needs of a leaderboard's JSON file."""

    name: str
    settings: dict[str, Any]
    cells: list[str]
    statuses: list[str]


def write_index(root: Path) -> None:
    """Write index.md in the results folder `root`, with a link to each leaderboard under it."""
    boards = {file: board for file in sorted(root.glob("*/leaderboard*.json")) if (board := _index_line(file))}
    differences = differences_by_name({file.parent.name: board.settings for file, board in boards.items()})
    lines = ["# Leaderboards", "", INDEX_HEADER, "| :-- | :-- | :-- | :-- | --: | --: | :-- | --: | --: |"]
    for file, board in boards.items():
        page = file.relative_to(root).with_suffix(".md")
        link = f"[{formats.markdown_text(board.name)}]({quote(page.as_posix())})"
        texts = [
            *board.cells,
            differences[file.parent.name],
            str(len(board.statuses)),
            str(board.statuses.count("done")),
        ]
        lines.append(f"| {' | '.join([link, *map(formats.markdown_text, texts)])} |")
    write_text(root / "index.md", "\n".join(lines) + "\n", durable=False)


def _index_line(file: Path) -> IndexLine | None:
    try:
        board = json.loads(file.read_bytes())
        # Through the recipe, which gives their defaults to the keys that an older file lacks.
        recipe = Recipe.model_validate(board["settings"])
        settings = flatten_dict(recipe.model_dump(mode="json")) | board.get("contents", {})
        radii = settings["threat.eps"], board["columns"][CLEAN]["eps"]
        norm = NORMS[settings["threat.norm"]]
        cells = [settings["data.name"], settings["model.name"], norm, *map(format_eps, radii)]
        if all(row["row"].startswith("external:") for row in board["rows"]):
            cells[1] = cells[3] = "-"  # nothing was trained here
        return IndexLine(board["name"], settings, cells, [row["status"] for row in board["rows"]])
    except (ValueError, KeyError, TypeError, AttributeError):
        print_stderr(f"warning: {file} is damaged, or is not a fatbench leaderboard: skipped")
        return None
