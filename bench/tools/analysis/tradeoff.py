"""TRADES over a range of beta, with robust error split into natural and boundary error (Zhang et al., ICML 2019)."""

from dataclasses import dataclass
from pathlib import Path

from matplotlib.ticker import NullLocator

from bench.core.config import variant_title
from bench.core.errors import BadInput
from bench.planning.planner import Plan
from bench.records.columns import column_title, is_attack, strongest
from bench.records.scores import Score
from bench.reporting.leaderboard.board import BoardRow, Summary
from bench.reporting.leaderboard.captions import heading
from bench.reporting.leaderboard.write import board_of
from bench.reporting.render.plotting import BLUE, COLUMN_INCHES, GREEN, VERMILLION, drawing
from bench.reporting.render.table import Cell, Table
from bench.tools.analysis.output import publish

# Each kind of error's colour and marker.
ERRORS = {"natural": (BLUE, "o"), "boundary": (GREEN, "^"), "robust": (VERMILLION, "s")}


@dataclass(frozen=True)
class Setting:
    """One value of beta, with each kind of error in percent over its seeds."""

    beta: float
    errors: dict[str, Summary]


def error_split(score: Score) -> dict[str, float]:
    """Return the natural, boundary and robust error, in percent.

    Boundary error counts images that are right when clean and wrong under attack, so an attack can only understate it.
    """
    natural = 100 * score.correct.count("0") / len(score.correct)
    robust = 100 * score.robust.count("0") / len(score.robust)
    return {"natural": natural, "boundary": robust - natural, "robust": robust}


def tradeoff(plan: Plan, out: Path) -> None:
    """Write the errors at each beta into `out`. `plan` is a sweep over beta that has been launched."""
    board = board_of(plan.experiment_dir, plan.measurements[0])
    rows = {spec.row.name for spec in plan.specs}
    attack = strongest(m.name for m in plan.measurements if is_attack(m.name))
    found = [_setting(board_row, attack) for board_row in board.rows if board_row.name in rows]
    settings = sorted(filter(None, found), key=lambda setting: setting.beta)
    if not settings:
        raise BadInput("no run of the sweep has its scores: python -m bench.status says why")
    lines = heading(board)
    caption = [*lines.training, lines.scoring, f"Errors are in percent, under {column_title(attack)}."]
    if variant := plan.specs[0].row.variant:
        caption.append(f"TRADES is {variant_title(variant)}.")
    table = Table("The trade-off in beta", ["beta", *(f"{name.title()} error" for name in ERRORS), "Seeds"], caption)
    numbers = []
    for setting in settings:
        seeds = setting.errors["robust"].seeds
        shown = [summary.shown(".2f") for summary in setting.errors.values()]
        table.rows.append([Cell(text) for text in (f"{setting.beta:g}", *shown, str(seeds))])
        errors = {f"{name}_error": round(summary.mean, 4) for name, summary in setting.errors.items()}
        numbers.append({"beta": setting.beta, **errors, "seeds": seeds})

    with drawing(out / "tradeoff", COLUMN_INCHES, 2.4) as figure:
        betas = [setting.beta for setting in settings]
        axes = figure.add_subplot(xlabel="beta", ylabel=f"Error (%) under {column_title(attack)}")
        axes.set_xscale("log" if betas[0] > 0 else "linear")
        axes.xaxis.set_minor_locator(NullLocator())
        axes.set_xticks(betas, [f"{beta:g}" for beta in betas])
        for name, (colour, marker) in ERRORS.items():
            means = [setting.errors[name].mean for setting in settings]
            spreads = [setting.errors[name].sd or 0 for setting in settings]
            bars = spreads if any(spreads) else None
            axes.errorbar(betas, means, bars, color=colour, marker=marker, ms=3, label=name)
        axes.set_ylim(bottom=0)
        figure.legend(loc="outside upper center", ncols=3)
    publish(out / "tradeoff", table, numbers)


def _setting(board_row: BoardRow, attack: str) -> Setting | None:
    """Return a row's beta and errors, or None if none of its runs has a score under `attack`."""
    splits = [error_split(result.scores[attack]) for result in board_row.results if attack in result.scores]
    errors = {name: summary for name in ERRORS if (summary := Summary.of(split[name] for split in splits))}
    return Setting(board_row.config.settings["beta"], errors) if errors else None
