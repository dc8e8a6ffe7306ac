"""The tables that are made from a leaderboard."""

from collections.abc import Sequence

from bench.leaderboard.board import WORST, Board, Entry, Summary
from bench.leaderboard.describe import all_conditions, exact_passes_note, heading, mixed_code, row_notes, show_settings
from bench.leaderboard.intervals import Interval, paired_difference
from bench.render.table import Cell, Table
from bench.schema.columns import CLEAN, DIAGNOSTICS, PAPER_COLUMNS, USUAL_PGD_STEP, column_key
from bench.schema.published import table1
from bench.schema.records import Epoch, Training

NOTHING = Cell("-")


def score_cells(entries: Sequence[Entry | None], column: str, table: Table) -> list[Cell]:
    """One column, with its best in bold."""
    summaries = [entry.summary(column) if entry else None for entry in entries]
    best = max((round(summary.mean, 2) for summary in summaries if summary), default=None)
    cells = []
    for entry, summary in zip(entries, summaries, strict=True):
        if not entry:
            cells.append(NOTHING)
        elif not summary:
            cells.append(Cell("failed" if any(result.failure for result in entry.results) else "missing"))
        else:
            some = [f"From {summary.seeds} of {len(entry.results)} seeds."] * (summary.seeds < len(entry.results))
            style = ".4g" if column in DIAGNOSTICS else ".2f"
            is_best = column not in DIAGNOSTICS and round(summary.mean, 2) == best
            cells.append(Cell(summary.shown(style), is_best, table.note(some)))
    return cells


def main_table(board: Board) -> Table:
    """In the layout of the QUB paper's Table 1."""
    beyond_the_paper = len(board.attacks) > 1 and not set(board.attacks) <= set(PAPER_COLUMNS)
    columns = [*board.columns, *[WORST] * beyond_the_paper]
    times = [entry.train_seconds for entry in board.entries]
    unit, length = _time_unit(max((time.mean for time in times if time), default=0))
    header = [
        "Method",
        "Step",
        *map(board.title, columns),
        f"Time ({unit})",
        *[f"Fair time ({unit})"] * bool(board.timing),
    ]
    table = Table(board.name, [*header, "Cost"], [*heading(board), *[_about_worst(board)] * beyond_the_paper])

    names, several = _named(board.entries, board, table), len(all_conditions(board)) > 1
    scores = [score_cells(board.entries, column, table) for column in columns]
    for entry, name, time, *cells in zip(board.entries, names, times, *scores, strict=True):
        remarks = [f"Timed on {conditions}." for conditions in entry.conditions if several]
        where = table.note([*remarks, *exact_passes_note(entry)])
        row = [name, Cell(str(entry.row.steps or "-")), *cells]
        row.append(Cell(f"{time.mean / length:.2f}", notes=where) if time else NOTHING)
        if board.timing:
            fair = board.fair_seconds(entry)
            row.append(Cell(f"{fair / length:.2f}") if fair else NOTHING)
        table.rows.append([*row, Cell(f"{cost.mean:.3g}") if (cost := entry.cost) else NOTHING])
    return table


def qub_table(board: Board) -> Table:
    columns = list(dict.fromkeys([CLEAN, board.strongest]))
    header = ["Method", *(f"{board.title(column)} change" for column in columns), "Extra time", "Extra cost"]
    caption = "With QUB minus without, in points, paired by seed, with a 95% interval. Bold intervals exclude 0."
    table = Table("What QUB changes", header, [caption, "Intervals are not corrected for the number of comparisons."])
    for entry in board.entries:
        if base := board.base_of(entry):
            name = Cell(entry.row.title, notes=table.note(_differences(base, entry)))
            changes = [_interval_cell(paired_difference(base, entry, column), table) for column in columns]
            table.rows.append([name, *changes, _extra_time(base, entry, board), _extra(base.cost, entry.cost)])
    return table


def ranked_table(board: Board) -> Table:
    column = board.strongest
    columns = list(dict.fromkeys([column, *[WORST] * (len(board.attacks) > 1), CLEAN]))
    caption = [_about_worst(board)]
    table = Table(
        f"Ranked by {board.title(column)}", ["Method", "Rank", *map(board.title, columns)], caption * (WORST in columns)
    )
    scored = [(round(summary.mean, 6), entry) for entry in board.entries if (summary := entry.summary(column))]
    scored.sort(key=lambda pair: -pair[0])
    means, entries = [mean for mean, _ in scored], [entry for _, entry in scored]
    names, scores = _named(entries, board, table), [score_cells(entries, name, table) for name in columns]
    for mean, name, *cells in zip(means, names, *scores, strict=True):
        table.rows.append([name, Cell(str(means.index(mean) + 1)), *cells])
    return table


def checkpoint_table(board: Board) -> Table:
    table = Table(
        "Best against last checkpoint",
        ["Method", "Best epoch", "Best SA", "Best PGD10", "Last SA", "Last PGD10", "Collapsed"],
        ["From the probe on the selection images. For full scores of the last, set eval.checkpoint=last."],
    )
    for entry in board.entries:
        if trainings := entry.trainings:
            best = [_best_epoch(training, board) for training in trainings]
            probes = [
                Summary.of(getattr(epoch, accuracy) for epoch in epochs)
                for epochs in (best, [training.history[-1] for training in trainings])
                for accuracy in ("clean", "robust")
            ]
            collapsed = sum(result.collapse_epoch is not None for result in entry.results)
            table.rows.append(
                [
                    Cell(entry.row.title),
                    Cell(", ".join(str(epoch.epoch) for epoch in best)),
                    *(Cell(probe.shown(".1f")) if probe else NOTHING for probe in probes),
                    Cell(f"{collapsed} of {len(trainings)}") if collapsed else NOTHING,
                ]
            )
    return table


def published_figures(entry: Entry, board: Board) -> dict[str, float]:
    """By column, where this row was trained and attacked as in the paper."""
    if board.view != "leaderboard" or not entry.results[0].spec.as_published:
        return {}
    figures = table1().get(entry.planned_name, {})
    comparable = [name for name, measurement in board.columns.items() if measurement.pgd_step in (None, USUAL_PGD_STEP)]
    return {name: figures[column_key(name)] for name in comparable if name in PAPER_COLUMNS and figures}


def published_table(board: Board) -> Table:
    figures = [(entry, published) for entry in board.entries if (published := published_figures(entry, board))]
    columns, lines = list(figures[0][1]) if figures else [], heading(board)
    table = Table(
        "Against the published Table 1",
        ["Method", *["ours", "published", "difference"] * len(columns)],
        ["Published figures are from You & Lee, ICML 2025: the mean of three seeds on all 10,000 test images."]
        + [f"Ours. {line}" for line in (lines.seeds, lines.scoring)],
        groups=[("", 1), *((board.title(column), 3) for column in columns)],
    )
    for name, (entry, published) in zip(_named([entry for entry, _ in figures], board, table), figures, strict=True):
        row = [name]
        for column in columns:
            ours = entry.summary(column)
            difference = Cell(f"{ours.mean - published[column]:+z.2f}") if ours else NOTHING
            row += [Cell(f"{ours.mean:.2f}") if ours else NOTHING, Cell(f"{published[column]:.2f}"), difference]
        table.rows.append(row)
    return table


def _about_worst(board: Board) -> str:
    return f"Worst: the images that survive every attack, among the first {board.worst_images:,}."


def _best_epoch(training: Training, board: Board) -> Epoch:
    if board.spec.shared.select.rule == "last":  # nothing was selected, so the probes say which was best
        return max(training.history, key=lambda epoch: -1 if epoch.robust is None else epoch.robust)
    return next(epoch for epoch in training.history if epoch.epoch == training.best_epoch)


def _named(entries: Sequence[Entry], board: Board, table: Table) -> list[Cell]:
    """With their footnotes, which every table repeats since each may be read alone."""
    mixed = mixed_code(board)
    return [Cell(entry.row.title, notes=table.note(row_notes(entry, board, mixed))) for entry in entries]


def _time_unit(longest: float) -> tuple[str, int]:
    return ("h", 3600) if longest >= 3600 else ("min", 60) if longest >= 180 else ("s", 1)


def _differences(base: Entry, variant: Entry) -> list[str]:
    """What else sets a pair apart."""
    before, after = (entry.row.settings | entry.row.changes for entry in (base, variant))
    notes = []
    if keys := [key for key in before | after if before.get(key) != after.get(key)]:
        old, new = (show_settings({key: side.get(key, "the recipe's") for key in keys}) for side in (before, after))
        notes.append(f"Differs from its base in more than the loss: {new} against {old}.")
    if len({training.code for entry in (base, variant) for training in entry.trainings}) > 1:
        notes.append("Its runs and its base's were trained with different versions of the method's code.")
    if any(result.collapse_epoch for entry in (base, variant) for result in entry.results):
        notes.append("A run of this pair collapsed.")
    return notes


def _interval_cell(interval: Interval | None, table: Table) -> Cell:
    if interval is None:
        return NOTHING
    if interval.low is None:
        tie = f"All {interval.pairs} seeds gave the same difference, which leaves no interval."
        return Cell(f"{interval.difference:+z.2f}", notes=table.note([tie]))
    basis = f"Student's t over {interval.pairs} seeds."
    if interval.over == "images":
        basis = f"One seed: the interval is over {interval.pairs:,} images, and ignores training noise."
    text = f"{interval.difference:+z.2f} ({interval.low:+z.2f}, {interval.high:+z.2f})"
    return Cell(text, interval.excludes_zero, table.note([basis]))


def _extra_time(base: Entry, variant: Entry, board: Board) -> Cell:
    if len({*base.conditions, *variant.conditions}) == 1:
        return _extra(base.train_seconds, variant.train_seconds)
    return _extra(*(Summary.of([board.fair_seconds(entry)]) for entry in (base, variant)))


def _extra(before: Summary | None, after: Summary | None) -> Cell:
    return Cell(f"{after.mean / before.mean - 1:+z.0%}") if before and after and before.mean else NOTHING
