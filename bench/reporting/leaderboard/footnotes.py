"""The footnotes to a leaderboard's rows."""

from collections.abc import Collection, Iterable, Mapping
from typing import NamedTuple

from bench.core.formatting import comma_separated, pluralize, show_settings
from bench.records.columns import CLEAN, column_title
from bench.records.run_status import FAILED_TO_TRAIN
from bench.records.score_warnings import column_warnings, model_warnings
from bench.records.scores import AUDITED
from bench.reporting.leaderboard.board import WORST, Board, BoardRow

# A run that took more or less of its budget than this is footnoted.
BUDGET_SHARES = (0.9, 1.01)


class Note(NamedTuple):
    """A footnote to a row."""

    text: str
    column: str | None = None  # the one that it is about, or None if it is about the whole row


def row_notes(row: BoardRow, board: Board, shown: Collection[str] | None = None) -> list[Note]:
    """Return the footnotes to a row, some of which may repeat. With `shown`, they are about those columns only."""
    notes = []
    if not row.spec.external and row.seeds != board.seeds:
        noun = "seeds" if len(row.seeds) > 1 else "seed"
        notes.append(f"Only {noun} {comma_separated(row.seeds)}.")
    not_the_protocols = row.config.own | row.config.resolved
    if given := {key: value for key, value in row.config.changes.items() if key not in not_the_protocols}:
        notes.append(f"The protocol sets {show_settings(given)} for this method.")
    if any(result.spec.same_results for result in row.results):
        notes.append("Its code was edited after training began, and gave the same bits in a miniature run.")
    return [*map(Note, notes), *row_warnings(row, board, shown)]


def row_warnings(row: BoardRow, board: Board, shown: Collection[str] | None = None) -> list[Note]:
    """Return those of `row_notes` that bear on how far the row's scores can be trusted."""
    shown = board.columns if shown is None else shown
    columns = [name for name in board.columns if name in shown or WORST in shown]
    notes = [*map(Note, _run_warnings(row, board, columns))]
    for text, column in _score_notes(row, board, columns):
        if column in shown:
            notes.append(Note(text, column))
        else:
            notes.append(Note(text, WORST if WORST in shown and column in board.attacks else None))
    if row.config.is_extension:
        notes.append(Note("This use of QUB is fatbench's extension, which no paper has published."))
    return notes + [Note(text) for text in (row.config.caveat, row.config.note) if text]


def status_words(row: BoardRow) -> list[str]:
    """Return what went wrong with a row's networks, and in how many runs, as in "overfit 2/3"."""
    return [row.share(word, runs) for word, runs in row.status.items()]


def time_notes(row: BoardRow, *, conditions_differ: bool) -> list[str]:
    """Return the footnotes to a row's time."""
    notes = [f"Timed on {conditions}." for conditions in row.conditions if conditions_differ]
    if row.under_outside_load:
        notes.append("Other programs were using the device, so this time is too long and compares with no other.")
    if row.stopped_early:
        notes.append("Runs that were stopped early make this time too short for the whole schedule.")
    if any(training.exact_cost for training in row.trainings):
        notes.append(
            "Some of its passes need fp32 and get no help from bf16 or TF32, so its time is longer than its "
            "cost suggests."
        )
    return notes


def cost_notes(row: BoardRow | None) -> list[str]:
    """Return a footnote to the cost of a row that has epochs of its own, or that has missed its budget."""
    if row and (budget := row.spec.recipe.train.budget):
        epochs = row.spec.recipe.train.epochs
        for spent in (training.cost * epochs for training in row.trainings if not training.stopped_early):
            if not BUDGET_SHARES[0] <= spent / budget <= BUDGET_SHARES[1]:
                return [f"Its {pluralize(epochs, 'epoch')} took {spent / budget:.0%} of the budget."]
    if not (row and row.cost) or row.relative_length == 1 or row.spec.shared.train.budget:
        return []
    return [
        f"{row.cost.mean / row.relative_length:.3g} in each of its {pluralize(row.spec.recipe.train.epochs, 'epoch')}, "
        f"spread over the shared recipe's {row.spec.shared.train.epochs}."
    ]


def texts_on(notes: Iterable[Note], column: str | None) -> list[str]:
    """Return the texts of the notes on one column, or with None, of those on the whole row."""
    return [note.text for note in notes if note.column == column]


def title_notes(by_experiment: Mapping[str, list[str]]) -> list[str]:
    """Return the footnotes to the title of a row that spans experiments. One that is not true of all names its own."""
    return [
        text if all(text in others for others in by_experiment.values()) else f"{experiment}: {text}"
        for experiment, texts in by_experiment.items()
        for text in texts
    ]


def _score_notes(row: BoardRow, board: Board, columns: list[str]) -> list[Note]:
    notes = []
    warnings = []
    for result in row.results:
        for name, score in result.scores.items():
            if name in columns:
                notes += [Note(text, name) for text in score.notes]
            if name in (CLEAN, *columns):
                warnings += [Note(text, name) for text in column_warnings(name, result.scores)]
        warnings += [Note(text, name) for text, name in model_warnings(result.scores)]
    if AUDITED in columns:
        notes += [Note(text, AUDITED) for text in _full_aa_notes(row, board)]
    return notes + [Note(f"Warning: {text.rstrip('.')}.", name) for text, name in warnings]


def _run_warnings(row: BoardRow, board: Board, columns: list[str]) -> list[str]:
    """Return the footnotes on where a row's runs come from, and on how they went."""
    results = row.results
    notes = []
    is_external = results[0].spec.external is not None
    if is_external:
        notes.append(f"An external checkpoint ({row.config.source}), trained elsewhere under a recipe of its own.")
    dead = sum(FAILED_TO_TRAIN in result.status for result in results if result.scores)
    if dead and len(results) > 1:
        notes.append(f"Its mean over all seeds includes {pluralize(dead, 'seed')} that failed to train.")
    if epochs := row.overfitting_epochs:
        notes.append(
            f"{len(epochs)} of {len(row.trainings)} overfit catastrophically, at epoch {comma_separated(epochs)}."
        )
    if stopped := row.stopped_early:
        last = comma_separated(training.history[-1].epoch for training in stopped)
        notes.append(f"{len(stopped)} stopped early, after epoch {last}.")
    unfinished = []
    for result in results:
        if result.failure and result.has_failed_in(columns):
            what = "Scoring" if is_external else f"Seed {result.spec.seed}"
            notes.append(f"{what} failed: {result.failure.cause.rstrip('.')}.")
        elif not set(columns) - result.unasked <= result.scores.keys():
            unfinished.append(result.spec.seed)
    if unfinished:
        whose = "" if is_external else f" for seed {comma_separated(unfinished)}"
        notes.append(f"Not yet scored in every column{whose}.")
    if row.config.key in board.methods_with_mixed_code:
        codes = comma_separated(dict.fromkeys(training.code for training in row.trainings))
        notes.append(f"This method's runs mix versions of its code (here: {codes or 'none yet'}).")
    return notes


def _full_aa_notes(row: BoardRow, board: Board) -> list[str]:
    if board.title(AUDITED) == column_title("aa"):
        return []
    audited = [result for result in row.results if AUDITED in result.scores]
    full = [result.spec.seed for result in audited if result.scores[AUDITED].is_full_aa]
    return [f"{board.title(AUDITED)} is full AutoAttack for seed {comma_separated(full)}."] if full else []
