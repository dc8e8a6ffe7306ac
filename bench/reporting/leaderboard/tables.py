"""The tables that `bench.report` makes from leaderboards."""

from collections.abc import Iterable, Sequence
from fnmatch import fnmatchcase
from typing import Any

from bench.core.errors import BadInput, unknown_name_error
from bench.core.formatting import split_outside_quotes
from bench.records.columns import CLEAN, DEFAULT_PGD_STEP, PAPER_COLUMNS, column_key
from bench.records.differences import differences_by_name, shared_settings, without_hash
from bench.records.history import Epoch
from bench.records.published import PUBLICATIONS, Publication
from bench.records.specs import Training
from bench.reporting.leaderboard.board import WORST, Board, BoardRow, Summary, times_compare
from bench.reporting.leaderboard.captions import heading, row_notes, show_settings, texts_on, time_notes, title_notes
from bench.reporting.leaderboard.intervals import paired_difference
from bench.reporting.leaderboard.table_builder import TableBuilder, time_unit
from bench.reporting.render.table import Table


def main_table(board: Board) -> Table:
    """Return the leaderboard itself, in the layout of the QUB paper's Table 1."""
    rows = board.rows
    columns = list(board.columns)
    caption = list(heading(board))
    beyond_the_paper = len(board.attacks) > 1 and not set(board.attacks) <= set(PAPER_COLUMNS)
    if beyond_the_paper:
        columns.append(WORST)
        caption.append(_about_worst(board))
    builder = _start_table(board.name, caption, rows, board)
    builder.add("Step", [str(row.config.steps or "-") for row in rows])
    for column in columns:
        builder.add(board.title(column), builder.score_cells(rows, column))
    times = [row.train_seconds for row in rows]
    unit, unit_seconds = time_unit(times)
    builder.add_means(f"Time ({unit})", times, ".2f", unit_seconds)
    conditions_differ = len(board.conditions) > 1
    builder.add_notes([time_notes(row, conditions_differ=conditions_differ) for row in rows])
    if board.timing:
        builder.add_means(f"Fair time ({unit})", [board.fair_time(row) for row in rows], ".2f", unit_seconds)
    builder.add_costs(rows)
    return builder.table


def qub_table(board: Board) -> Table:
    """Return a table of how each QUB row differs from its base row in accuracy, time and cost."""
    pairs = [(base, row) for row in board.rows if (base := board.base_of(row))]
    caption = [
        "With QUB minus without, in points, paired by seed, with a 95% interval. Bold intervals exclude 0.",
        "Intervals are not corrected for the number of comparisons.",
    ]
    builder = TableBuilder("What QUB changes", [row.title for _, row in pairs], caption)
    builder.add_notes([_pair_notes(base, row) for base, row in pairs])
    for column in dict.fromkeys([CLEAN, board.strongest]):
        intervals = [paired_difference(base, row, column) for base, row in pairs]
        cells = [
            builder.interval_cell(each, [f"Student's t over {each.pairs} seeds."]) if each else None
            for each in intervals
        ]
        builder.add(f"{board.title(column)} change", cells)
    builder.add("Extra time", [_extra_time(base, row, board) for base, row in pairs])
    builder.add("Extra cost", [_relative_change(base.cost, row.cost) for base, row in pairs])
    return builder.table


def ranked_table(board: Board) -> Table:
    """Return a table of the scored rows, ranked under the strongest attack. Rows that tie share a rank."""
    scored = [(round(summary.mean, 6), row) for row in board.rows if (summary := row.summary(board.strongest))]
    scored.sort(key=lambda pair: -pair[0])
    means = [mean for mean, _ in scored]
    rows = [row for _, row in scored]
    worst = [WORST] if len(board.attacks) > 1 else []
    caption = [_about_worst(board)] if worst else []
    builder = _start_table(f"Ranked by {board.title(board.strongest)}", caption, rows, board)
    builder.add("Rank", [str(means.index(mean) + 1) for mean in means])
    for column in dict.fromkeys([board.strongest, *worst, CLEAN]):
        builder.add(board.title(column), builder.score_cells(rows, column))
    return builder.table


def checkpoint_table(board: Board) -> Table:
    """Return a table of each trained row's validation accuracy at its best epoch and at its last."""
    rows = [row for row in board.rows if row.trainings]
    caption = "Validation accuracy during training. For full scores of the last checkpoint, set eval.checkpoint=last."
    select = board.spec.shared.select
    # Where test images only draw the learning curve, no epoch is chosen by them.
    has_best = not (select.rule == "last" and select.split == "test")
    title = "Best against last checkpoint" if has_best else "Last checkpoint"
    builder = TableBuilder(title, [row.title for row in rows], [caption])
    checkpoints = {"Last": [[training.history[-1] for training in row.trainings] for row in rows]}
    if has_best:
        best = [[_best_epoch(training, board) for training in row.trainings] for row in rows]
        builder.add("Best epoch", [", ".join(str(epoch.epoch) for epoch in seeds) for seeds in best])
        checkpoints = {"Best": best} | checkpoints
    for checkpoint, epochs in checkpoints.items():
        for title, key in (("clean", "clean"), ("PGD10", "robust")):
            summaries = [Summary.of(getattr(epoch, key) for epoch in seeds) for seeds in epochs]
            builder.add(f"{checkpoint} {title}", [each.shown(".1f") if each else None for each in summaries])
    counts = [(len(row.overfitting_epochs), len(row.trainings)) for row in rows]
    builder.add("Overfit", [f"{overfit} of {runs}" if overfit else None for overfit, runs in counts])
    builder.add("At epoch", [", ".join(map(str, row.overfitting_epochs)) or None for row in rows])
    return builder.table


def published_figures(row: BoardRow, board: Board) -> dict[str, float]:
    """Return the published accuracies by column, where this row was trained and attacked as they were."""
    publication = _publication(row)
    if board.view != "leaderboard" or not publication:
        return {}
    figures = publication.figures().get(row.planned_name, {})
    comparable = [
        name for name, measurement in board.columns.items() if measurement.pgd_step in (None, DEFAULT_PGD_STEP)
    ]
    return {name: figures[column_key(name)] for name in comparable if column_key(name) in figures}


def published_table(board: Board) -> Table:
    """Return a table of our accuracies beside the published ones, for the rows that have any."""
    rows = [row for row in board.rows if published_figures(row, board)]
    publications = [publication for row in rows if (publication := _publication(row))]
    if not publications:
        return Table("Against published figures", [], [])
    lines = heading(board)
    sources = dict.fromkeys(publication.about for publication in publications)
    caption = [*sources, f"Ours. {lines.seeds}", f"Ours. {lines.scoring}"]
    builder = _start_table(f"Against the published {publications[0].title}", caption, rows, board)
    builder.end_group()
    figures = [each.figures()[row.planned_name] for each, row in zip(publications, rows, strict=True)]
    for column in dict.fromkeys(name for row in rows for name in published_figures(row, board)):
        key = column_key(column)
        ours = [row.summary(column) for row in rows]
        theirs = [Summary(each[key], each.get(f"{key}_sd"), seeds=0) if key in each else None for each in figures]
        builder.add_means("ours", ours, ".2f")
        builder.add("published", [summary.shown(".2f") if summary else None for summary in theirs])
        pairs = zip(ours, theirs, strict=True)
        builder.add("difference", [f"{own.mean - other.mean:+z.2f}" if own and other else None for own, other in pairs])
        builder.end_group(board.title(column))
    return builder.table


def side_by_side_table(
    boards: Sequence[Board], names: str, grid: str, columns: str | None
) -> tuple[Table, list[dict[str, Any]]]:
    """Return the table of `report --paper`, and its numbers as a flat record for each row.

    Args:
        boards: All leaderboards that there are to choose from.
        names: The leaderboards to put side by side, separated by commas.
        grid: Row names and globs, separated by commas, in the order wanted.
        columns: Column names, separated by commas, or None for clean accuracy and the strongest attack.
    """
    known = {board.name: board for board in boards}
    for name in _items(names):
        if name not in known:
            raise unknown_name_error("leaderboard", name, known)
    chosen = [known[name] for name in _items(names)]
    # One name is two lines if it stands for different versions of a method.
    titles = {(row.name, row.config.variant): row.title for board in chosen for row in board.rows}
    keys = [key for name in _matching(grid, [name for name, _ in titles]) for key in titles if key[0] == name]
    records: list[dict[str, Any]] = [{"row": key[0], "title": titles[key]} for key in keys]
    on_titles: list[dict[str, list[str]]] = [{} for _ in keys]
    builder = TableBuilder("Main results", [titles[key] for key in keys])
    builder.end_group()
    differences = differences_by_name({board.folder: shared_settings(board.spec) for board in boards})
    for board in chosen:
        by_key = {(row.name, row.config.variant): row for row in board.rows}
        rows = [by_key.get(key) for key in keys]
        shown = _columns(board, columns)
        notes = [row_notes(row, board, shown) if row else [] for row in rows]
        for column in shown:
            builder.add(board.title(column), builder.score_cells(rows, column))
            builder.add_notes([texts_on(own, column) for own in notes])
        title = without_hash(board.name) + (f" ({differences[board.folder]})" if differences[board.folder] else "")
        builder.end_group(title)
        lines = heading(board.with_columns(shown))
        worst = [_about_worst(board)] if WORST in shown else []
        builder.table.caption.append(" ".join([f"{title}.", *lines.training, lines.scoring, *worst]))
        for record, on_title, row, own in zip(records, on_titles, rows, notes, strict=True):
            for column in shown:
                record |= _numbers(board, row, column)
            record[f"{board.name}.notes"] = " ".join(dict.fromkeys(note.text for note in own))
            if row:
                on_title[title] = texts_on(own, None)
    builder.add_notes([title_notes(on_title) for on_title in on_titles], column=0)
    return builder.table, records


def _start_table(title: str, caption: Iterable[str], rows: Sequence[BoardRow], board: Board) -> TableBuilder:
    """Start a table with the rows' titles and footnotes. Every table repeats those, since each may be read alone."""
    builder = TableBuilder(title, [row.title for row in rows], caption)
    builder.add_notes([[note.text for note in row_notes(row, board)] for row in rows])
    return builder


def _publication(row: BoardRow) -> Publication | None:
    return None if row.spec.external else PUBLICATIONS.get(row.spec.published_in or "")


def _about_worst(board: Board) -> str:
    return f"Worst: the images that are robust to every attack, among the first {board.worst_images:,}."


def _best_epoch(training: Training, board: Board) -> Epoch:
    if board.spec.shared.select.rule == "last":  # nothing was selected, so take the best validation accuracy
        return max(training.history, key=lambda epoch: -1 if epoch.robust is None else epoch.robust)
    return next(epoch for epoch in training.history if epoch.epoch == training.best_epoch)


def _pair_notes(base: BoardRow, variant: BoardRow) -> list[str]:
    """Return footnotes on what sets a pair apart besides QUB."""
    before = base.config.settings | base.config.changes
    after = variant.config.settings | variant.config.changes
    notes = []
    changed = base.config.changes | variant.config.changes
    # A run lacks the settings that its method gained later, and has their defaults.
    comparable = [key for key in before | after if key in changed or (key in before and key in after)]
    if keys := [key for key in comparable if before.get(key) != after.get(key)]:
        old = show_settings({key: before.get(key, "the recipe's") for key in keys})
        new = show_settings({key: after.get(key, "the recipe's") for key in keys})
        notes.append(f"Differs from its base in more than the loss: {new} against {old}.")
    codes = {training.code for training in base.trainings + variant.trainings}
    if len(codes) > 1:
        notes.append("Its runs and its base's were trained with different versions of the method's code.")
    if base.overfitting_epochs or variant.overfitting_epochs:
        notes.append("A run of this pair overfit catastrophically.")
    return notes


def _extra_time(base: BoardRow, variant: BoardRow, board: Board) -> str | None:
    """Return the variant's extra time: from measured times if the rows' conditions agree, or else from fair times."""
    if times_compare([base, variant]):
        return _relative_change(base.train_seconds, variant.train_seconds)
    return _relative_change(board.fair_time(base), board.fair_time(variant))


def _relative_change(before: Summary | None, after: Summary | None) -> str | None:
    return f"{after.mean / before.mean - 1:+z.0%}" if before and after and before.mean else None


def _numbers(board: Board, row: BoardRow | None, column: str) -> dict[str, Any]:
    summary = row.summary(column) if row else None
    key = f"{board.name}.{column_key(column)}"
    return {
        key: summary.mean if summary else None,
        f"{key}_sd": summary.sd if summary else None,
        f"{key}_seeds": summary.seeds if summary else 0,
        f"{key}_images": board.worst_images if column == WORST else board.columns[column].size,
    }


def _items(text: str) -> list[str]:
    if items := split_outside_quotes(text, ","):
        return list(dict.fromkeys(items))
    raise BadInput(f"{text!r} names nothing: give names, separated by commas")


def _matching(grid: str, rows: list[str]) -> list[str]:
    chosen = []
    for pattern in _items(grid):
        matches = [row for row in rows if pattern in ("all", row) or fnmatchcase(row, pattern)]
        if not matches:
            raise unknown_name_error("row", pattern, rows)
        chosen += matches
    return list(dict.fromkeys(chosen))


def _columns(board: Board, asked: str | None) -> list[str]:
    if asked is None:
        return list(dict.fromkeys([CLEAN, board.strongest]))
    for column in _items(asked):
        if column not in (*board.columns, WORST):
            raise unknown_name_error(f"column of {board.name}", column, [*board.columns, WORST])
    return _items(asked)
