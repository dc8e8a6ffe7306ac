"""A leaderboard's tables with every seed and all of each column's images, for its second page and its LaTeX file."""

from collections.abc import Iterable, Sequence

from bench.core.formatting import comma_separated, show_settings
from bench.records.columns import CLEAN, DEFAULT_PGD_STEP, PAPER_COLUMNS, column_key
from bench.records.history import Epoch
from bench.records.published import PUBLICATIONS, Publication
from bench.records.specs import Training
from bench.reporting.leaderboard.board import WORST, Board, BoardRow, Summary
from bench.reporting.leaderboard.captions import heading
from bench.reporting.leaderboard.footnotes import row_notes, status_words, time_notes
from bench.reporting.leaderboard.intervals import paired_difference
from bench.reporting.leaderboard.ranking import Ranking
from bench.reporting.leaderboard.table_builder import TableBuilder, time_unit
from bench.reporting.render.table import Table

NO_DIFFERENCE = "A network of this pair failed to train, so it has no difference."


def main_table(ranking: Ranking, *, footnotes: bool = True) -> Table:
    """Return all scores, in the layout of the QUB paper's Table 1. Rows have `footnotes`, or else a status.

    With footnotes it is for print, and has the worst case only if it has an attack that the paper lacks.
    """
    board = ranking.board
    rows = board.rows
    entries = list(map(ranking.entry_of, rows))
    rivals = [entry.row if entry in ranking.competing else None for entry in entries]
    builder = _start_table(board.name, heading(board), rows, board, footnotes=footnotes)
    builder.add("Step", [str(row.config.steps or "-") for row in rows])
    for column in board.columns:
        builder.add(board.title(column), builder.score_cells(rows, column, rivals=rivals))
    if ranking.column == WORST and not (footnotes and set(board.attacks) <= set(PAPER_COLUMNS)):
        builder.add(board.title(WORST), builder.score_cells([each.all_seeds for each in entries], WORST, rivals=rivals))
        builder.table.caption.append(about_worst(board, ranking.attacks, ranking.images))
    times = [row.train_seconds for row in rows]
    unit, unit_seconds = time_unit(times)
    builder.add_means(f"Time ({unit})", times, ".2f", unit_seconds)
    conditions_differ = len(board.conditions) > 1
    builder.add_notes([time_notes(row, conditions_differ=conditions_differ) for row in rows])
    if board.timing:
        builder.add_means(f"Fair time ({unit})", [board.fair_time(row) for row in rows], ".2f", unit_seconds)
    builder.add_costs(rows)
    if not footnotes:
        _add_statuses(builder, rows)
    return builder.table


def qub_table(board: Board, *, footnotes: bool = True) -> Table:
    """Return a table of how each QUB row differs from its base row in accuracy, time and cost.

    What else sets a pair apart is in `footnotes`, or else in a column.
    """
    pairs = [(base, row) for row in board.rows if (base := board.base_of(row))]
    caption = [
        "With QUB minus without, in points, paired by seed, with a 95% interval. Bold intervals exclude 0.",
        "These intervals take the test images as given. The ranking's also allow for the choice of images, so the two "
        "can disagree.",
        "Intervals are not corrected for the number of comparisons.",
    ]
    builder = TableBuilder("What QUB changes", [row.title for _, row in pairs], caption)
    differences = [pair_differences(*pair) for pair in pairs]
    builder.add_notes([_pair_failures(*pair) for pair in pairs])
    if footnotes:
        builder.add_notes(differences)
    for column in dict.fromkeys([CLEAN, board.strongest]):
        intervals = [paired_difference(*pair, column) for pair in pairs]
        cells = [
            builder.interval_cell(each, [f"Student's t over {each.pairs} seeds."]) if each else None
            for each in intervals
        ]
        builder.add(f"{board.title(column)} change", cells)
    add_extra_effort(builder, pairs, board)
    if any(differences) and not footnotes:
        builder.add("Note", [" ".join(texts) for texts in differences], "l")
    return builder.table


def add_extra_effort(builder: TableBuilder, pairs: Sequence[tuple[BoardRow, BoardRow]], board: Board) -> None:
    """Add the columns of the time and the cost that each QUB row adds to its base's."""
    builder.add("Extra time", [_extra_time(base, row, board) for base, row in pairs])
    builder.add("Extra cost", [_relative_change(base.cost, row.cost) for base, row in pairs])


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
    builder.add("Overfit in validation", [f"{count} of {runs}" if count else None for count, runs in counts])
    builder.add("At epoch", [comma_separated(row.overfitting_epochs) or None for row in rows])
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


def published_table(board: Board, *, footnotes: bool = True) -> Table:
    """Return a table of our accuracies beside the published ones, for the rows that have any."""
    rows = [row for row in board.rows if published_figures(row, board)]
    publications = [publication for row in rows if (publication := _publication(row))]
    if not publications:
        return Table("Against published figures", [], [])
    lines = heading(board)
    sources = dict.fromkeys(publication.about for publication in publications)
    caption = [*sources, f"Ours. {lines.seeds}", f"Ours. {lines.scoring}"]
    builder = _start_table(f"Against the published {publications[0].title}", caption, rows, board, footnotes=footnotes)
    builder.end_group()
    figures = [each.figures()[row.planned_name] for each, row in zip(publications, rows, strict=True)]
    for column in dict.fromkeys(name for row in rows for name in published_figures(row, board)):
        key = column_key(column)
        ours = [row.summary(column) for row in rows]
        theirs = [Summary(each[key], each.get(f"{key}_sd"), seeds=0) if key in each else None for each in figures]
        builder.add_means("ours", ours, ".2f")
        builder.add("published", [summary.shown(".2f") if summary else None for summary in theirs])
        trained = [None if row.has_failed_to_train else own for row, own in zip(rows, ours, strict=True)]
        pairs = zip(trained, theirs, strict=True)
        builder.add("difference", [f"{own.mean - other.mean:+z.2f}" if own and other else None for own, other in pairs])
        builder.end_group(board.title(column))
    if not footnotes and _add_statuses(builder, rows):
        builder.end_group()
    return builder.table


def _start_table(
    title: str, caption: Iterable[str], rows: Sequence[BoardRow], board: Board, *, footnotes: bool
) -> TableBuilder:
    """Start a table with the rows' titles."""
    builder = TableBuilder(title, [row.title for row in rows], caption)
    if footnotes:
        builder.add_notes([[note.text for note in row_notes(row, board)] for row in rows])
    return builder


def _add_statuses(builder: TableBuilder, rows: Sequence[BoardRow]) -> bool:
    """Add the column of statuses if any row has one, and return whether it did."""
    statuses = [", ".join(status_words(row)) for row in rows]
    if any(statuses):
        builder.add("Status", statuses, "l")
    return any(statuses)


def _publication(row: BoardRow) -> Publication | None:
    return None if row.spec.external else PUBLICATIONS.get(row.spec.published_in or "")


def about_worst(board: Board, attacks: Sequence[str], images: int) -> str:
    which = "every attack" if len(attacks) == len(board.attacks) else f"each of {', '.join(map(board.title, attacks))}"
    return f"Worst: the images that are robust to {which}, among the first {images:,}."


def _best_epoch(training: Training, board: Board) -> Epoch:
    if board.spec.shared.select.rule == "last":  # nothing was selected, so take the best validation accuracy
        return max(training.history, key=lambda epoch: -1 if epoch.robust is None else epoch.robust)
    return next(epoch for epoch in training.history if epoch.epoch == training.best_epoch)


def pair_differences(base: BoardRow, variant: BoardRow) -> list[str]:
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
    return notes


def _pair_failures(base: BoardRow, variant: BoardRow) -> list[str]:
    if base.has_failed_to_train or variant.has_failed_to_train:
        return [NO_DIFFERENCE]
    return ["A run of this pair overfit or is masked."] if base.status or variant.status else []


def _extra_time(base: BoardRow, variant: BoardRow, board: Board) -> str | None:
    kind = board.time_kind([base, variant])
    return _relative_change(board.seconds(base, kind), board.seconds(variant, kind)) if kind else None


def _relative_change(before: Summary | None, after: Summary | None) -> str | None:
    return f"{after.mean / before.mean - 1:+z.0%}" if before and after and before.mean else None
