"""The tables that are made from a leaderboard."""

from collections.abc import Sequence

from bench.records.columns import CLEAN, DEFAULT_PGD_STEP, DIAGNOSTICS, PAPER_COLUMNS, column_key
from bench.records.history import Epoch
from bench.records.published import PUBLICATIONS, Publication
from bench.records.specs import Training
from bench.reporting.leaderboard.board import WORST, Board, BoardRow, Summary
from bench.reporting.leaderboard.captions import (
    all_conditions,
    heading,
    mixed_code,
    row_notes,
    show_settings,
    time_notes,
)
from bench.reporting.leaderboard.intervals import Interval, paired_difference
from bench.reporting.render.table import NOTHING, Cell, Table


def score_cells(entries: Sequence[BoardRow | None], column: str, table: Table) -> list[Cell]:
    """Return one column's cells, with the best accuracy in bold, and add their footnotes to `table`.

    An entry of None stands for a row that the board lacks.
    """
    summaries = [entry.summary(column) if entry else None for entry in entries]
    best = max((round(summary.mean, 2) for summary in summaries if summary), default=None)
    cells = []
    for entry, summary in zip(entries, summaries, strict=True):
        if not entry:
            cells.append(NOTHING)
        elif not summary:
            has_failed = any(result.has_failed_in([column]) for result in entry.results)
            cells.append(Cell("failed" if has_failed else "missing"))
        else:
            notes = []
            if summary.seeds < len(entry.results):
                notes.append(f"From {summary.seeds} of {len(entry.results)} seeds.")
            style = ".4g" if column in DIAGNOSTICS else ".2f"
            is_best = column not in DIAGNOSTICS and round(summary.mean, 2) == best
            cells.append(Cell(summary.shown(style), is_best, table.note(notes)))
    return cells


def main_table(board: Board) -> Table:
    """Return the leaderboard itself, in the layout of the QUB paper's Table 1."""
    columns = list(board.columns)
    caption = list(heading(board))
    beyond_the_paper = len(board.attacks) > 1 and not set(board.attacks) <= set(PAPER_COLUMNS)
    if beyond_the_paper:
        columns.append(WORST)
        caption.append(_about_worst(board))
    times = [entry.train_seconds for entry in board.entries]
    longest = max((time.mean for time in times if time), default=0)
    unit, unit_seconds = time_unit(longest)
    header = ["Method", "Step", *map(board.title, columns), f"Time ({unit})"]
    if board.timing:
        header.append(f"Fair time ({unit})")
    header.append("Cost")
    table = Table(board.name, header, caption)

    names = _named(board.entries, board, table)
    scores = [score_cells(board.entries, column, table) for column in columns]
    conditions_differ = len(all_conditions(board)) > 1
    for entry, name, time, *cells in zip(board.entries, names, times, *scores, strict=True):
        remarks = table.note(time_notes(entry, conditions_differ=conditions_differ))
        row = [name, Cell(str(entry.row.steps or "-")), *cells]
        row.append(Cell(f"{time.mean / unit_seconds:.2f}", notes=remarks) if time else NOTHING)
        if board.timing:
            fair = board.fair_seconds(entry)
            row.append(Cell(f"{fair / unit_seconds:.2f}") if fair else NOTHING)
        cost = entry.cost
        row.append(Cell(f"{cost.mean:.3g}") if cost else NOTHING)
        table.rows.append(row)
    return table


def qub_table(board: Board) -> Table:
    """Return a table of how each QUB row differs from its base row in accuracy, time and cost."""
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
    """Return a table of the scored rows, ranked under the strongest attack. Rows that tie share a rank."""
    column = board.strongest
    columns = [column]
    if len(board.attacks) > 1:
        columns.append(WORST)
    if CLEAN not in columns:
        columns.append(CLEAN)
    caption = [_about_worst(board)] if WORST in columns else []
    table = Table(f"Ranked by {board.title(column)}", ["Method", "Rank", *map(board.title, columns)], caption)

    scored = [(round(summary.mean, 6), entry) for entry in board.entries if (summary := entry.summary(column))]
    scored.sort(key=lambda pair: -pair[0])
    means = [mean for mean, _ in scored]
    entries = [entry for _, entry in scored]
    names = _named(entries, board, table)
    scores = [score_cells(entries, name, table) for name in columns]
    for mean, name, *cells in zip(means, names, *scores, strict=True):
        rank = means.index(mean) + 1
        table.rows.append([name, Cell(str(rank)), *cells])
    return table


def checkpoint_table(board: Board) -> Table:
    """Return a table of each trained row's probes at its best epoch and at its last."""
    table = Table(
        "Best against last checkpoint",
        ["Method", "Best epoch", "Best SA", "Best PGD10", "Last SA", "Last PGD10", "Collapsed", "At epoch"],
        ["From the probe on the selection images. For full scores of the last, set eval.checkpoint=last."],
    )
    for entry in board.entries:
        if trainings := entry.trainings:
            best = [_best_epoch(training, board) for training in trainings]
            last = [training.history[-1] for training in trainings]
            probes = [
                Summary.of(epoch.clean for epoch in best),
                Summary.of(epoch.robust for epoch in best),
                Summary.of(epoch.clean for epoch in last),
                Summary.of(epoch.robust for epoch in last),
            ]
            collapses = entry.collapse_epochs
            table.rows.append(
                [
                    Cell(entry.row.title),
                    Cell(", ".join(str(epoch.epoch) for epoch in best)),
                    *(Cell(probe.shown(".1f")) if probe else NOTHING for probe in probes),
                    Cell(f"{len(collapses)} of {len(trainings)}") if collapses else NOTHING,
                    Cell(", ".join(map(str, collapses))) if collapses else NOTHING,
                ]
            )
    return table


def published_figures(entry: BoardRow, board: Board) -> dict[str, float]:
    """Return the published accuracies by column, where this row was trained and attacked as they were."""
    publication = _publication(entry)
    if board.view != "leaderboard" or not publication:
        return {}
    figures = publication.figures().get(entry.planned_name, {})
    comparable = [
        name for name, measurement in board.columns.items() if measurement.pgd_step in (None, DEFAULT_PGD_STEP)
    ]
    return {name: figures[column_key(name)] for name in comparable if column_key(name) in figures}


def published_table(board: Board) -> Table:
    """Return a table of our accuracies beside the published ones, for the rows that have any."""
    figures = [(entry, published) for entry in board.entries if (published := published_figures(entry, board))]
    publication = _publication(figures[0][0]) if figures else None
    if not publication:
        return Table("Against published figures", [], [])
    columns = list(figures[0][1])
    lines = heading(board)
    table = Table(
        f"Against the published {publication.title}",
        ["Method", *["ours", "published", "difference"] * len(columns)],
        [publication.about, *(f"Ours. {line}" for line in (lines.seeds, lines.scoring))],
        groups=[("", 1), *((board.title(column), 3) for column in columns)],
    )
    names = _named([entry for entry, _ in figures], board, table)
    for name, (entry, published) in zip(names, figures, strict=True):
        row = [name]
        for column in columns:
            ours = entry.summary(column)
            measured = Cell(f"{ours.mean:.2f}") if ours else NOTHING
            difference = Cell(f"{ours.mean - published[column]:+z.2f}") if ours else NOTHING
            spread = publication.figures()[entry.planned_name].get(f"{column_key(column)}_sd")
            theirs = f"{published[column]:.2f}" if spread is None else f"{published[column]:.2f} ± {spread:.2f}"
            row += [measured, Cell(theirs), difference]
        table.rows.append(row)
    return table


def _publication(entry: BoardRow) -> Publication | None:
    spec = entry.results[0].spec
    if spec.external:
        return None
    return PUBLICATIONS.get(spec.published_in or "")


def _about_worst(board: Board) -> str:
    return f"Worst: the images that survive every attack, among the first {board.worst_images:,}."


def _best_epoch(training: Training, board: Board) -> Epoch:
    if board.spec.shared.select.rule == "last":  # nothing was selected, so the probes say which was best
        return max(training.history, key=lambda epoch: -1 if epoch.robust is None else epoch.robust)
    return next(epoch for epoch in training.history if epoch.epoch == training.best_epoch)


def _named(entries: Sequence[BoardRow], board: Board, table: Table) -> list[Cell]:
    """Return the rows' titles with their footnotes, which every table repeats since each may be read alone."""
    mixed = mixed_code(board)
    return [Cell(entry.row.title, notes=table.note(row_notes(entry, board, mixed))) for entry in entries]


def time_unit(longest: float) -> tuple[str, int]:
    """Return the name and the length in seconds of a unit that suits times of up to `longest` seconds."""
    if longest >= 3600:
        return "h", 3600
    if longest >= 180:
        return "min", 60
    return "s", 1


def _differences(base: BoardRow, variant: BoardRow) -> list[str]:
    """Return footnotes on what sets a pair apart besides QUB."""
    before = base.row.settings | base.row.changes
    after = variant.row.settings | variant.row.changes
    notes = []
    changed = base.row.changes | variant.row.changes
    # A run lacks the settings that its method gained later, and has their defaults.
    comparable = [key for key in before | after if key in changed or (key in before and key in after)]
    if keys := [key for key in comparable if before.get(key) != after.get(key)]:
        old = show_settings({key: before.get(key, "the recipe's") for key in keys})
        new = show_settings({key: after.get(key, "the recipe's") for key in keys})
        notes.append(f"Differs from its base in more than the loss: {new} against {old}.")
    codes = {training.code for training in base.trainings + variant.trainings}
    if len(codes) > 1:
        notes.append("Its runs and its base's were trained with different versions of the method's code.")
    if base.collapse_epochs or variant.collapse_epochs:
        notes.append("A run of this pair collapsed.")
    return notes


def _interval_cell(interval: Interval | None, table: Table) -> Cell:
    """Return a difference with its interval, in bold if that excludes 0, and add its footnote to `table`."""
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


def _extra_time(base: BoardRow, variant: BoardRow, board: Board) -> Cell:
    """Return the variant's extra time: from measured times if the rows' conditions agree, or else from fair times."""
    is_whole = not (base.stopped_early or variant.stopped_early)
    if is_whole and len({*base.conditions, *variant.conditions}) == 1:
        return _extra(base.train_seconds, variant.train_seconds)
    before = Summary.of([board.fair_seconds(base)])
    after = Summary.of([board.fair_seconds(variant)])
    return _extra(before, after)


def _extra(before: Summary | None, after: Summary | None) -> Cell:
    """Return the change as a percentage of `before`."""
    if not (before and after and before.mean):
        return NOTHING
    return Cell(f"{after.mean / before.mean - 1:+z.0%}")
