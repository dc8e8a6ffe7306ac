"""Keeping a leaderboard's figures up to date. Each file holds a hash of what it shows, so none is drawn twice."""

from pathlib import Path

from bench.core.hashing import short_hash
from bench.reporting.leaderboard.charts import NAMES, charts
from bench.reporting.leaderboard.ranking import Ranking

FOLDER = "figures"
SUFFIXES = ("png", "pdf")
DRAWING_CODE = (Path(__file__).with_name("figures.py"), Path(__file__).parents[1] / "render" / "plotting.py")


def update_figures(ranking: Ranking, folder: Path) -> tuple[dict[str, str], dict[str, str]]:
    """Draw the figures that have changed, and delete those that no longer apply.

    Return the first page's figure and the second page's, as paths from the leaderboard's `folder`, by caption.
    """
    wanted = charts(ranking)
    prefix = ranking.board.view.removeprefix("leaderboard")
    code = [file.read_text("utf-8") for file in DRAWING_CODE]
    first: dict[str, str] = {}
    second: dict[str, str] = {}
    for name in NAMES:
        stem = folder / FOLDER / f"{prefix}-{name}".lstrip("-")
        files = [stem.with_name(f"{stem.name}.{suffix}") for suffix in SUFFIXES]
        if not (chart := wanted.get(name)):
            for file in files:
                file.unlink(missing_ok=True)
            continue
        key = short_hash([repr(chart), code], 20)
        if not all(file.is_file() and key.encode() in file.read_bytes() for file in files):
            from bench.reporting.leaderboard.figures import draw  # matplotlib is slow to import

            draw(chart, stem, key)
        page = first if name in ("time", "cost") and not first else second
        page[chart.caption] = f"{FOLDER}/{files[0].name}"
    return first, second
