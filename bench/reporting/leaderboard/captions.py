"""What a reader needs in order to trust a leaderboard: the lines above it, and the footnotes to its rows."""

from collections import defaultdict
from collections.abc import Collection, Iterable
from typing import NamedTuple

from bench.core.formatting import count, show_eps, show_setting
from bench.core.parsing import flattened
from bench.records.columns import CLEAN, DEFAULT_PGD_STEP, column_title
from bench.records.score_warnings import score_warnings
from bench.records.scores import AUDITED
from bench.records.specs import Spec
from bench.reporting.leaderboard.board import WORST, Board, BoardRow

# The heading has words for these. Any other key that is not at its default is listed as it is typed.
NAMED_KEYS = {"model.name"} | {
    f"train.{key}" for key in ("epochs", "batch_size", "optimizer", "schedule", "lr", "precision", "compile", "threads")
}
OPTIMIZERS = {"sgd": "SGD", "adam": "Adam", "adamw": "AdamW"}
SEARCHES = {"tf32": "with TF32", "fast": "in bf16 (fast search)"}


class Heading(NamedTuple):
    """The lines above a leaderboard, in the order in which they are shown."""

    setting: str
    recipe: str
    checkpoint: str
    seeds: str
    scoring: str
    timing: str

    @property
    def training(self) -> list[str]:
        """The lines that say how the rows were trained."""
        return [self.setting, self.recipe, self.checkpoint, self.seeds]


def heading(board: Board) -> Heading:
    """Return the lines that say how the board's rows were trained, scored and timed."""
    scoring = _scoring(board) + _scoring_harnesses(board)
    if all(entry.results[0].spec.external for entry in board.entries):
        return Heading(
            f"Data: {board.spec.shared.data.name.removeprefix('./')}. Scored at {board.columns[CLEAN].threat.shown}.",
            "Recipe: none. Every row is an external checkpoint, with a model and a recipe of its own.",
            "Checkpoint: as given.",
            "Seeds: one checkpoint for each row.",
            scoring,
            "Time and cost: unknown.",
        )
    spread = " Cells are the mean ± the sample standard deviation over seeds." if len(board.seeds) > 1 else ""
    return Heading(
        _setting(board.spec),
        _recipe(board.spec) + _training_harnesses(board),
        f"Checkpoint: {selection(board)}{stopping_rule(board.spec)}",
        f"Seeds: {_listed(board.seeds) or 'none'}.{spread}",
        scoring,
        _timing(board),
    )


def all_conditions(board: Board) -> list[str]:
    """Return, once each, the conditions under which the board's runs were timed, such as device and precision."""
    return list(dict.fromkeys(conditions for entry in board.entries for conditions in entry.conditions))


def mixed_code(board: Board) -> set[str]:
    """Return the methods whose runs were not all trained with the same code."""
    versions: dict[str, set[str]] = defaultdict(set)
    for entry in board.entries:
        versions[entry.row.method] |= {training.code for training in entry.trainings}
    return {method for method, codes in versions.items() if len(codes) > 1}


def row_notes(entry: BoardRow, board: Board, mixed: set[str], shown: Collection[str] | None = None) -> list[str]:
    """Return the footnotes to a row, some of which may repeat.

    Args:
        entry: The row.
        board: Its leaderboard.
        mixed: What `mixed_code` returns for the board.
        shown: The columns that the reader sees, if not all. Nothing is said of the others.
    """
    notes = []
    if not entry.results[0].spec.external and entry.seeds != board.seeds:
        noun = "seeds" if len(entry.seeds) > 1 else "seed"
        notes.append(f"Only {noun} {_listed(entry.seeds)}.")
    if given := {key: value for key, value in entry.row.changes.items() if key not in entry.row.own}:
        notes.append(f"The protocol sets {show_settings(given)} for this row.")
    return notes + warnings_about(entry, board, mixed, shown)


def warnings_about(entry: BoardRow, board: Board, mixed: set[str], shown: Collection[str] | None = None) -> list[str]:
    """Return those of `row_notes` without which a reader could mistake the row's scores."""
    results = entry.results
    columns = [name for name in board.columns if shown is None or name in shown or WORST in shown]
    notes = []
    is_external = results[0].spec.external is not None
    if is_external:
        notes.append(f"An external checkpoint ({entry.row.source}), trained elsewhere under a recipe of its own.")
    if epochs := entry.collapse_epochs:
        notes.append(f"{len(epochs)} of {len(entry.trainings)} collapsed, at epoch {_listed(epochs)}.")
    if stopped := entry.stopped_early:
        last = _listed(training.history[-1].epoch for training in stopped)
        notes.append(f"{len(stopped)} stopped early for that reason, after epoch {last}.")
    unfinished = []
    for result in results:
        if result.failure and result.has_failed_in(columns):
            what = "Scoring" if is_external else f"Seed {result.spec.seed}"
            notes.append(f"{what} failed: {result.failure.cause.rstrip('.')}.")
        elif any(column not in result.scores for column in columns):
            unfinished.append(result.spec.seed)
    if unfinished:
        whose = "" if is_external else f" for seed {_listed(unfinished)}"
        notes.append(f"Scores under these settings are missing{whose}.")
    if entry.row.method in mixed:
        codes = _listed(dict.fromkeys(training.code for training in entry.trainings))
        notes.append(f"This method's runs mix versions of its code; this row has {codes or 'none yet'}.")
    for result in results:
        notes += [note for name in columns if name in result.scores for note in result.scores[name].notes]
    if AUDITED in columns:
        notes += _full_aa_notes(entry, board)
    notes += [f"Alarm: {alarm.rstrip('.')}." for result in results for alarm in score_warnings(result.scores, columns)]
    if entry.row.is_extension:
        notes.append("This use of QUB is fatbench's extension, which no paper has published.")
    return [*notes, *filter(None, [entry.row.caveat, entry.row.note])]


def time_notes(entry: BoardRow, *, conditions_differ: bool) -> list[str]:
    """Return the footnotes to a row's time."""
    notes = [f"Timed on {conditions}." for conditions in entry.conditions if conditions_differ]
    if entry.stopped_early:
        notes.append("Runs that were stopped early make this time too short for the whole schedule.")
    if any(training.exact_cost for training in entry.trainings):
        notes.append(
            "Some of its passes need fp32 and get no help from bf16 or TF32, so its time is longer than its "
            "cost suggests."
        )
    return notes


def show_settings(settings: dict[str, object]) -> str:
    """Return the settings as "key = value", separated by commas."""
    return ", ".join(show_setting(key, value) for key, value in settings.items())


def _listed(items: Iterable[object]) -> str:
    return ", ".join(map(str, items))


def _setting(spec: Spec) -> str:
    recipe = spec.shared
    facts = spec.data
    available = facts.train_images - recipe.select.held_out
    images = f"{available:,}"
    if recipe.data.train_size:
        which = "the first" if facts.subsets == "first" else "a seeded"
        images = f"{which} {recipe.data.train_size:,} of {images}"
    return (
        f"Data: {recipe.data.name.removeprefix('./')}, {images} training images.{more_about_data(spec)} "
        f"Model: {recipe.model.name}. Trained at {recipe.threat.shown}."
    )


def more_about_data(spec: Spec) -> str:
    """Return a sentence on any resizing and one on any extra images, each after a space."""
    data = spec.shared.data
    words = ""
    if data.resize:
        words += (
            f" Images are cut to {data.resize} pixels, by a random resized crop in training and centrally in tests."
        )
    if spec.extra:
        words += f" Of each batch, {data.extra_share:.0%} comes from {spec.extra.images:,} extra images."
    return words


def _recipe(spec: Spec) -> str:
    train = spec.shared.train
    line = (
        f"Recipe: {count(train.epochs, 'epoch')}, batch {train.batch_size}, "
        f"{OPTIMIZERS[train.optimizer]}, {train.schedule} schedule with rate {train.lr:g}"
    )
    changed = flattened(spec.shared.model_dump(exclude_defaults=True, include={"train", "model"}))
    extras = {key.partition(".")[2]: value for key, value in changed.items() if key not in NAMED_KEYS}
    if extras:
        line += f"; {show_settings(extras)}"
    return f"{line}."


def _training_harnesses(board: Board) -> str:
    used = {harness for entry in board.entries for training in entry.trainings for harness in training.harnesses}
    return f" The runs were trained with {len(used)} versions of the harness." if len(used) > 1 else ""


def _scoring_harnesses(board: Board) -> str:
    used = {harness for name in board.columns for score in board.scores(name) for harness in score.harnesses}
    return f" The scores were taken with {len(used)} versions of the harness." if len(used) > 1 else ""


def stopping_rule(spec: Spec) -> str:
    """Return, after a space, a sentence on the rule that stops a collapsed run, if the protocol has one."""
    patience = spec.shared.select.stop_collapsed
    return f" A run stops once it has been collapsed for {count(patience, 'probe')}." if patience else ""


def selection(board: Board) -> str:
    """Return the words that say which checkpoint was scored, and how it was chosen."""
    spec = board.spec
    select = spec.shared.select
    clean = board.columns[CLEAN]
    if "last" in (clean.checkpoint, select.rule):
        return "the last."
    size = select.held_out or min(select.size or spec.data.test_images, spec.data.test_images)
    kind = "held-out training" if select.split == "val" else "test"
    period = count(select.every, "epoch").removeprefix("1 ")
    rule = f"the best by PGD10 on {size:,} {kind} images, probed every {period}"
    if select.split == clean.split:
        data = "test" if select.split == "test" else "scored"
        rule += f"; selected on the {data} data"
        if select.rule == "paper":
            rule += " (the paper's rule)"
        rule += ", which flatters the scores"
    return f"{rule}."


def _scoring(board: Board) -> str:
    clean = board.columns[CLEAN]
    by_size = defaultdict(list)
    for name, measurement in board.columns.items():
        by_size[measurement.size].append(board.title(name))
    kind = "test" if clean.split == "test" else "held-out training"
    sizes = "; ".join(f"{_listed(titles)} on {size:,} {kind} images" for size, titles in by_size.items())
    line = f"Scores: accuracy in percent at eps {show_eps(clean.eps)}. {sizes}."
    steps = {
        column_title(name): measurement.pgd_step
        for name, measurement in board.columns.items()
        if measurement.pgd_step and measurement.pgd_step != DEFAULT_PGD_STEP
    }
    line += "".join(f" {title} steps by {step * clean.eps:.3g}." for title, step in steps.items())
    return line + searches(board) + audits(board)


def searches(board: Board) -> str:
    """Say where attacks did search in reduced precision, whatever was asked for."""
    line = ""
    for search, words in SEARCHES.items():
        columns = [name for name in board.columns if any(search in score.searches for score in board.scores(name))]
        everywhere = all(score.searches == {search} for name in columns for score in board.scores(name))
        if columns:
            extent = "" if everywhere else " in some runs and in fp32 in others"
            line += f" {_listed(map(board.title, columns))} searched {words}{extent}, judged in fp32."
    return line


def audits(board: Board) -> str:
    """Say what an audited column is, and how far below it AA can be."""
    bounds = [score.audit_bound for score in board.scores(AUDITED) if not score.is_full_aa]
    if not bounds:
        return ""
    return (
        f" {board.title(AUDITED)} is APGD-CE and APGD-T on all images, where FAB and Square broke none of a sample of "
        f"the survivors. For each run, with 95% confidence, AA is at most {max(bounds):.2f} points lower."
    )


def _full_aa_notes(entry: BoardRow, board: Board) -> list[str]:
    if board.title(AUDITED) == column_title("aa"):
        return []
    audited = [result for result in entry.results if AUDITED in result.scores]
    full = [result.spec.seed for result in audited if result.scores[AUDITED].is_full_aa]
    return [f"{board.title(AUDITED)} is full AutoAttack for seed {_listed(full)}."] if full else []


def _timing(board: Board) -> str:
    conditions = all_conditions(board)
    if not conditions:
        where = "none yet"
    elif len(conditions) == 1:
        where = f"on {conditions[0]}"
    else:
        where = "not comparable between rows with different notes"
    line = f"Time: training steps only, {where}."
    if timing := board.timing:
        line += f" Fair time: extrapolated from a few steps of every row on {timing.device}, {timing.precision}."
    return f"{line} Cost: counted forward-equivalents per image and epoch."
