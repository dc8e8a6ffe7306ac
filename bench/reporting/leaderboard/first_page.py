"""The tables of a leaderboard's first page: the ranking, and what QUB changes."""

from collections import Counter
from collections.abc import Sequence

from bench.core.formatting import pluralize
from bench.records.columns import CLEAN, CORRUPTIONS, DIAGNOSTICS
from bench.records.run_status import FAILED_TO_TRAIN
from bench.records.score_warnings import column_warnings, is_routine
from bench.reporting.leaderboard.board import COST, TIME, WORST, Board, BoardRow, usually_timed
from bench.reporting.leaderboard.captions import audit_sentence, cost_unit, mixed_harnesses, variant_legend
from bench.reporting.leaderboard.footnotes import Note, cost_notes, texts_on
from bench.reporting.leaderboard.intervals import Interval
from bench.reporting.leaderboard.ranking import Entry, Ranking
from bench.reporting.leaderboard.summary import entry_status, marks_tuned_rows, time_format, usual_seeds
from bench.reporting.leaderboard.table_builder import TableBuilder, are_best
from bench.reporting.leaderboard.tables import NO_DIFFERENCE, add_extra_effort, pair_differences
from bench.reporting.render.table import NOTHING, Cell, Table

MAX_FOOTNOTES = 5
MORE_WARNINGS = "Has warnings, which the page of details gives in full."


def ranked_table(ranking: Ranking) -> Table:
    """Return the table that answers who wins. Its caption says how to read it."""
    board = ranking.board
    entries = ranking.entries
    rows = [entry.row for entry in entries]
    notes = _footnotes(ranking)
    builder = TableBuilder("Ranking", [board.short_title(row) for row in rows], _legend(ranking))
    builder.add_notes([texts_on(own, None) for own in notes])
    for column in dict.fromkeys([CLEAN, *ranking.attacks, ranking.column, *board.columns]):
        builder.add(board.title(column), _score_cells(ranking, column))
        builder.add_notes([texts_on(own, column) for own in notes])
    if any(row.trainings for row in rows):
        unit, seconds, style = time_format(board)
        builder.add_means(f"Time ({unit})", [row.train_seconds for row in rows], style, seconds)
        builder.add_notes([texts_on(own, TIME) for own in notes])
        if board.timing:
            builder.add_means(f"Fair time ({unit})", [board.fair_time(row) for row in rows], style, seconds)
        builder.add_means("Cost", [row.cost for row in rows], ".3g")
        builder.add_notes([texts_on(own, COST) for own in notes])
    if any(statuses := _statuses(ranking)):
        builder.add("Status", statuses, "l")
    builder.add_first("Rank", [str(entry.rank or "-") for entry in entries])
    return builder.table


def qub_changes_table(ranking: Ranking) -> Table:
    """Return a table of each QUB row against its base, from the largest gain down."""
    board = ranking.board
    pairs = [(base, entry) for entry in ranking.entries if (base := ranking.base_of(entry))]
    changes = {entry: ranking.difference(base, entry, ranking.column) for base, entry in pairs}
    pairs.sort(key=lambda pair: -change.difference if (change := changes[pair[1]]) else float("inf"))
    builder = TableBuilder(
        "What QUB changes",
        [board.short_title(entry.row) for _, entry in pairs],
        _about_changes(ranking, list(changes.values())),
        ranking.decimals,
    )
    note = "Differs from its base in more than the loss: see the details."
    failed = [base.row.has_failed_to_train or entry.row.has_failed_to_train for base, entry in pairs]
    builder.add_notes([[NO_DIFFERENCE] if has_failed else [] for has_failed in failed])
    builder.add_notes([[note] if pair_differences(base.row, entry.row) else [] for base, entry in pairs])
    for title, side in (("Without", 0), ("With", 1)):
        builder.add_means(title, [pair[side].accuracy for pair in pairs], f".{ranking.decimals}f")
    for column in dict.fromkeys([ranking.column, CLEAN]):
        intervals = [ranking.difference(base, entry, column) for base, entry in pairs]
        cells = [builder.difference_cell(interval) if interval else None for interval in intervals]
        builder.add(f"{board.title(column)} change", cells)
    add_extra_effort(builder, [(base.row, entry.row) for base, entry in pairs], board)
    if any(statuses := [_pair_status(*pair) for pair in pairs]):
        builder.add("Status", statuses, "l")
    return builder.table


def _score_cells(ranking: Ranking, column: str) -> list[Cell]:
    """Return each row's mean, with the best of the trusted rows in bold. Only the column that ranks has its spread."""
    is_accuracy = column not in DIAGNOSTICS
    style = f".{ranking.decimals}f" if is_accuracy else ".3g"
    summaries = [entry.counted.summary(column) for entry in ranking.entries]
    rivals = [entry.row if entry in ranking.competing else None for entry in ranking.entries]
    cells = []
    for summary, is_best in zip(summaries, are_best(rivals, summaries, style), strict=True):
        if summary:
            text = summary.shown(style) if column == ranking.column else f"{summary.mean:{style}}"
            cells.append(Cell(text, is_best and is_accuracy and len(summaries) > 1))
        else:
            cells.append(NOTHING)
    return cells


def _statuses(ranking: Ranking) -> list[str]:
    board = ranking.board
    seeds = usual_seeds(board)
    marks_tuned = marks_tuned_rows(board)
    statuses = []
    for entry in ranking.entries:
        row = entry.row
        words = []
        if entry is ranking.best and len(board.rows) > 1:
            words.append("best")
        if entry in ranking.tied:
            words.append("tied with best")
        if entry in ranking.too_noisy:
            words.append("too noisy to tell from best")
        words += entry_status(ranking, entry)
        if row.spec.external:
            words.append("external")
        else:
            words += [pluralize(len(row.seeds), "seed")] if len(row.seeds) != seeds else []
            words += ["tuned" if marks_tuned else "untuned"] if bool(row.config.tuned) is marks_tuned else []
        statuses.append(", ".join(words))
    return statuses


def _legend(ranking: Ranking) -> list[str]:
    board = ranking.board
    has_spread = any(entry.accuracy and entry.accuracy.sd is not None for entry in ranking.entries)
    legend = [f"Accuracy is in percent{', ± its standard deviation over seeds' if has_spread else ''}."]
    if ranking.column == WORST:
        legend.append("Worst counts the images that resist every attack, and sets the rank.")
    trained = [entry for entry in ranking.contenders if not entry.row.spec.external]
    if len(trained) > 1 and any(len(entry.counted.results) == 1 for entry in trained):
        legend.append("With one seed, ties ignore training noise.")
    if ranking.attacks and not ranking.has_strong_attack:
        legend.append("Without aa or margin among the attacks, masked gradients can go unnoticed.")
    for name, measurement in board.columns.items():
        if name in board.attacks and name not in ranking.attacks:
            legend.append(f"{board.title(name)} was asked of only some rows, and does not count for the rank.")
        if name in CORRUPTIONS or measurement.size < ranking.images:
            legend.append(f"{board.title(name)} is on {measurement.size:,} images.")
    legend += filter(None, [audit_sentence(board).strip(), mixed_harnesses(board)])
    if any(row.trainings for row in board.rows):
        legend.append(f"Cost is in forward passes {cost_unit(board.rows)}.")
    return legend + variant_legend(board)


def _footnotes(ranking: Ranking) -> list[list[Note]]:
    """Return each row's footnotes. If there are too many, the rarest warnings make way for one pointer."""
    rows = [entry.row for entry in ranking.entries]
    on_figures = [
        [*_seeds_notes(entry), *times] for entry, times in zip(ranking.entries, _time_notes(rows), strict=True)
    ]
    warnings = [[*_warnings(row, ranking.board), *(Note(text, COST) for text in cost_notes(row))] for row in rows]
    room = MAX_FOOTNOTES - len({note.text for own in on_figures for note in own})
    counts = Counter(note.text for own in warnings for note in own)
    kept = dict(counts.most_common(room if len(counts) <= room else room - 1))
    return [
        first + [note if note.text in kept else Note(MORE_WARNINGS) for note in rest]
        for first, rest in zip(on_figures, warnings, strict=True)
    ]


def _seeds_notes(entry: Entry) -> list[Note]:
    is_partial = entry.row.has_failed_to_train and entry.counted.results
    return [Note("The scores are those of the seeds that did train.")] if is_partial else []


def _time_notes(rows: Sequence[BoardRow]) -> list[list[Note]]:
    """Return one footnote for all the times that do not compare with those of the other rows."""
    shared = next((row.conditions for row in usually_timed(rows)), [])
    reasons = []
    for row in rows:
        if row.under_outside_load:
            reasons.append("other programs were using the device")
        elif row.stopped_early:
            reasons.append("a run was stopped early")
        else:
            reasons.append("it was taken under other conditions" if row.conditions not in ([], shared) else "")
    note = Note(f"This time compares with no other: {' or '.join(dict.fromkeys(filter(None, reasons)))}.", TIME)
    return [[note] if reason else [] for reason in reasons]


def _warnings(row: BoardRow, board: Board) -> list[Note]:
    """Return the warnings on a row that its status does not already give."""
    notes = []
    for result in row.results:
        if FAILED_TO_TRAIN in result.status and not result.spec.external:  # which may have been loaded wrongly
            continue
        if result.failure and result.has_failed_in(board.columns):
            notes.append(Note(f"Crashed: {result.failure.cause.rstrip('.')}."))
        found = [(text, name) for name in result.scores for text in column_warnings(name, result.scores)]
        columns = Counter(text for text, _ in found)
        for text, name in found:
            if not is_routine(text):
                notes.append(Note(f"Warning: {text.rstrip('.')}.", name if columns[text] == 1 else None))
    if row.config.key in board.methods_with_mixed_code:
        notes.append(Note("This method's runs mix versions of its code."))
    notes += [Note(text) for text in (row.config.caveat, row.config.note) if text]
    return list(dict.fromkeys(notes))


def _about_changes(ranking: Ranking, changes: Sequence[Interval | None]) -> list[str]:
    known = list(filter(None, changes))
    gains = sum(change.excludes_zero and change.difference > 0 for change in known)
    losses = sum(change.excludes_zero and change.difference < 0 for change in known)
    what = "the worst case" if ranking.column == WORST else f"{ranking.board.title(ranking.column)} accuracy"
    count = (
        f"Of {pluralize(len(known), 'pair')}, QUB clearly raises {what} in {gains} and clearly lowers it in {losses}."
    )
    how = "A change is in points, with a 95% interval, and is bold if that excludes 0."
    if any(change.over == "images" for change in known):
        how += " With one seed, the interval ignores training noise."
    return [count, how] if known else []


def _pair_status(base: Entry, entry: Entry) -> str:
    """Return the main fault of each side."""
    sides = {"base": base.row, "QUB": entry.row}
    return "; ".join(
        f"{side} {row.share(fault, row.status[fault])}" for side, row in sides.items() if (fault := row.main_fault)
    )
