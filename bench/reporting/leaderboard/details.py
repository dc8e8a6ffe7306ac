"""What only the second page of a leaderboard has: each seed, the tuning, the warnings and the rules of the ranking."""

from collections import defaultdict

from bench.core.formatting import show_settings
from bench.records.columns import DIAGNOSTICS
from bench.records.run_status import STATUSES
from bench.records.score_warnings import LARGE_GAP_POINTS
from bench.reporting.leaderboard.board import Board
from bench.reporting.leaderboard.footnotes import row_notes
from bench.reporting.leaderboard.ranking import MAX_TIED_POINTS
from bench.reporting.leaderboard.table_builder import TableBuilder, time_unit
from bench.reporting.render.table import Table

RULES = [
    "The first page ranks by the worst case: the share of images that resist the strongest attack that was asked of "
    "any row, and every attack that most rows with that one have. AA and its audited form count as one. It cuts every "
    "column to the images that all of those attacks ran on. Here each column has all its images, and every seed "
    "counts.",
    "Failed to train: training diverged, or the network predicts one class. Its row has no rank and no difference from "
    "its base.",
    f"Masked: the strongest PGD is over {LARGE_GAP_POINTS} points above the worst case.",
    "Overfit: PGD10 validation accuracy fell and did not recover, or the scored checkpoint's worst case is below a "
    "tenth of its FGSM accuracy and 30 points under it. If only validation shows it, and only after the scored "
    "checkpoint, the run is overfit after its best epoch, which is no fault of that checkpoint.",
    "A row with one of these three faults gets no bold, and is among the rows not to trust.",
    "The best row is the first that was trained with an attack and is above 0%. Where only weak attacks such as PGD "
    "set the rank, it must also have no fault. External checkpoints do not compete with trained rows.",
    f"The next rows are tied with the best as long as they are within {MAX_TIED_POINTS} points of it, and the 95% "
    "interval of their difference from it includes 0. Further down, such an interval makes a row too noisy to tell. "
    "Neither proves that two rows are equal: few seeds and few images make more ties.",
    "The first page's intervals are paired by image and by seed. The variance is that of the mean over seeds plus that "
    "of the mean over images, and Student's t takes Welch and Satterthwaite's degrees of freedom. Rows with different "
    "seeds are paired by image only. Two single runs get Bonett and Price's interval, which ignores training noise. "
    "None is corrected for the number of comparisons.",
    "The best single-step method for its time is the fastest among the most robust single-step row and those that are "
    "tied with it. Where not all times compare, fair times take their place. Without those, the times that most rows "
    "took under the same conditions decide, or else costs.",
]


def seeds_table(board: Board) -> Table:
    """Return a table with a line for each run. It is empty if no row has several."""
    has_seeds = any(len(row.results) > 1 for row in board.rows)
    runs = [(row, result) for row in board.rows for result in row.results if has_seeds]
    results = [result for _, result in runs]
    builder = TableBuilder("Each seed", [row.title for row, _ in runs])
    builder.add("Seed", [None if result.spec.external else str(result.spec.seed) for result in results])
    for column in board.columns:
        style = ".4g" if column in DIAGNOSTICS else ".2f"
        values = [result.value(column) for result in results]
        builder.add(board.title(column), [None if value is None else f"{value:{style}}" for value in values])
    unit, seconds = time_unit(row.train_seconds for row in board.rows)
    trainings = [result.training for result in results]
    builder.add(f"Time ({unit})", [f"{each.train_seconds / seconds:.2f}" if each else None for each in trainings])
    if any(statuses := [", ".join(word for word in STATUSES if word in result.status) for result in results]):
        builder.add("Status", statuses, "l")
    return builder.table


def tuning_table(board: Board) -> Table:
    """Return a table of the search behind each tuned row."""
    rows = [row for row in board.rows if row.config.tuned]
    searches = [row.config.tuned for row in rows if row.config.tuned]
    budgets = dict.fromkeys(search.budget for search in searches)
    caption = [f"Tuned on {budget.images:,} held-out images by: {budget.command}" for budget in budgets]
    builder = TableBuilder("Tuning", [row.title for row in rows], caption)
    builder.add("Trials", [str(len(search.trials)) for search in searches])
    builder.add("Chosen", [show_settings(search.chosen) or "the defaults" for search in searches], "l")
    if any(search.changed_since for search in searches):
        builder.add("Changed since tuning", [", ".join(search.changed_since) or None for search in searches], "l")
    return builder.table


def warnings(board: Board) -> list[str]:
    """Return every warning and note in full, each with the rows that it is about."""
    titles = defaultdict(list)
    for row in board.rows:
        for text in dict.fromkeys(note.text for note in row_notes(row, board)):
            titles[text].append(row.title)
    return [
        f"{text} Applies to: {'all rows' if 1 < len(own) == len(board.rows) else '; '.join(own)}."
        for text, own in titles.items()
    ]
