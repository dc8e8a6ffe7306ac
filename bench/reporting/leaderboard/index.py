"""The page that lists all leaderboards of a results folder."""

import json
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import quote

from bench.core.cli import say
from bench.core.config import NORMS, Recipe
from bench.core.files import write_text
from bench.core.formatting import show_eps
from bench.core.parsing import flattened
from bench.records.columns import CLEAN
from bench.records.differences import differences_by_name
from bench.reporting.render.formats import markdown_text

HEADER = "| Leaderboard | Data | Model | Norm | Trained at | Scored at | Set apart by | Rows | Complete |"


class Listed(NamedTuple):
    """What the index needs of a leaderboard's JSON file."""

    name: str
    settings: dict[str, Any]
    cells: list[str]
    statuses: list[str]


def write_index(root: Path) -> None:
    """Write index.md in the results folder `root`, with a link to each leaderboard under it."""
    boards = {file: board for file in sorted(root.glob("*/leaderboard*.json")) if (board := _read(file))}
    apart = differences_by_name({file.parent.name: board.settings for file, board in boards.items()})
    lines = ["# Leaderboards", "", HEADER, "| :-- | :-- | :-- | :-- | --: | --: | :-- | --: | --: |"]
    for file, board in boards.items():
        page = file.relative_to(root).with_suffix(".md")
        link = f"[{markdown_text(board.name)}]({quote(page.as_posix())})"
        texts = [*board.cells, apart[file.parent.name], str(len(board.statuses)), str(board.statuses.count("done"))]
        lines.append(f"| {' | '.join([link, *map(markdown_text, texts)])} |")
    write_text(root / "index.md", "\n".join(lines) + "\n", durable=False)


def _read(file: Path) -> Listed | None:
    try:
        board = json.loads(file.read_bytes())
        # Through the recipe, which gives their defaults to the keys that an older file lacks.
        settings = flattened(Recipe.model_validate(board["settings"]).model_dump(mode="json")) | board.get(
            "contents", {}
        )
        radii = settings["threat.eps"], board["columns"][CLEAN]["eps"]
        norm = NORMS[settings["threat.norm"]]
        cells = [settings["data.name"], settings["model.name"], norm, *map(show_eps, radii)]
        if all(row["row"].startswith("external:") for row in board["rows"]):
            cells[1] = cells[3] = "-"  # nothing was trained here
        return Listed(board["name"], settings, cells, [row["status"] for row in board["rows"]])
    except (ValueError, KeyError, TypeError, AttributeError):
        say(f"warning: {file} is damaged, or is not a fatbench leaderboard: skipped")
        return None
