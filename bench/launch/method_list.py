"""The table of all methods that `bench.run --list` prints."""

from collections.abc import Sequence
from pathlib import Path

from bench.core.formatting import format_value
from bench.core.progress import show_progress
from bench.launch.counting import count_batch
from bench.planning.grid import GROUPS, RowRequest, registered_rows
from bench.planning.planner import Plan, make_plan
from bench.planning.rows import resolve_row
from bench.reporting.render.table import NOTHING, Cell, Table
from methods.core.objectives import PLAIN, QUB_STATIC

# Costs are the same on any data, and this protocol needs no download.
PROTOCOL = "digits"
HEADER = ["Name", "Title", "Paper", "Norms", "Cost", "With QUB", "Settings"]


def method_table(plugins: Sequence[Path]) -> Table:
    """Return a line for each method, the packaged ones and those of `plugins`."""
    plan = make_plan(PROTOCOL, "no-at", assignments=["tuned=false"], plugins=plugins)
    rows = registered_rows(plan.registry)
    caption = [
        "Cost: forward-equivalents for each image and update of a usual batch. Sizes in settings are in units of eps.",
        f"--grid takes NAME, NAME+qub-static, NAME+qub-decreasing, globs, and the groups {', '.join(GROUPS)}.",
    ]
    table = Table("Methods", HEADER, caption, alignments="llllrrl")
    with show_progress("Counting the cost of each method"):
        for request in (each for each in rows.values() if each.objective == PLAIN):
            entry = request.entry
            settings = resolve_row(request, plan.protocol).settings
            texts = entry.name, entry.title, entry.source or "-", ", ".join(entry.norms)
            costs = (_cost(plan, each) for each in (request, rows.get(f"{entry.name}+{QUB_STATIC}")))
            typed = " ".join(f"{key}={format_value(value)}" for key, value in settings.items())
            table.rows.append([*map(Cell, texts), *costs, Cell(typed)])
    return table


def _cost(plan: Plan, request: RowRequest | None) -> Cell:
    if request is None:
        return NOTHING
    spec = plan.specs[0].model_copy(update={"row": resolve_row(request, plan.protocol)})
    counted = count_batch(plan, spec)
    return Cell(f"{counted.passes / plan.method(spec).replays:.3g}" if counted else "varies")
