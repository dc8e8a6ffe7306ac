"""The sentences that say how a leaderboard's rows were trained, scored and timed."""

from collections import defaultdict
from collections.abc import Collection, Iterable
from typing import NamedTuple

from bench.core.config import Train, variant_title
from bench.core.formatting import comma_separated, format_eps, pluralize, show_settings
from bench.core.parsing import flatten_dict
from bench.records.columns import CLEAN, DEFAULT_PGD_STEP, column_title
from bench.records.scores import AUDITED
from bench.records.specs import Spec
from bench.reporting.leaderboard.board import Board, BoardRow

# The heading has words for these. Any other key that is not at its default is listed as it is typed.
NAMED_KEYS = {"model.name", "train.budget"} | {
    f"train.{key}" for key in ("epochs", "batch_size", "optimizer", "schedule", "lr", "precision", "compile", "threads")
}
OPTIMIZERS = {"sgd": "SGD", "adam": "Adam", "adamw": "AdamW"}
SPLITS = {"test": "test", "val": "held-out training", "tune": "held-out tuning"}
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
    if all(row.spec.external for row in board.rows):
        return Heading(
            f"Data: {board.spec.shared.data.name.removeprefix('./')}. Scored at {board.columns[CLEAN].threat.shown}.",
            "Recipe: none. All are external checkpoints, each with a model and a recipe of its own.",
            "Checkpoint: as given.",
            "Seeds: one checkpoint for each model.",
            scoring,
            "Time and cost: unknown.",
        )
    spread = " Cells are the mean ± the sample standard deviation over seeds." if len(board.seeds) > 1 else ""
    return Heading(
        _setting(board.spec),
        _recipe(board.spec) + budget_epochs(board.rows) + _training_harnesses(board),
        f"Checkpoint: {selection(board)}{stopping_rule(board.spec)}",
        f"Seeds: {comma_separated(board.seeds) or 'none'}.{spread}",
        scoring,
        _timing(board),
    )


def variant_legend(board: Board) -> list[str]:
    """Return a sentence on each mark of `Board.short_title`."""
    return [f"{mark} marks {variant_title(variant)}." for variant, mark in board.variant_marks.items()]


def cost_unit(rows: Iterable[BoardRow]) -> str:
    """Return what the costs of these rows are counted per."""
    rows = list(rows)
    by_epochs = [row for row in rows if not row.spec.shared.train.budget]
    if rows and not by_epochs:
        return "per image over the whole run"
    has_own_epochs = any(row.relative_length != 1 for row in by_epochs)
    unit = "per image and epoch of the shared recipe" if has_own_epochs else "per image and epoch"
    return unit if len(by_epochs) == len(rows) else f"{unit}, or under a budget over the whole run"


def run_length(train: Train) -> str:
    """Return how long a recipe trains, in words."""
    if train.budget:
        return f"a budget of {train.budget:,} forward-equivalent passes per image"
    return pluralize(train.epochs, "epoch")


def budget_epochs(rows: Iterable[BoardRow]) -> str:
    """Return, after a space, a sentence on the epochs that a budget gave to rows, if there are any."""
    titles: dict[int, dict[str, None]] = defaultdict(dict)
    for row in rows:
        if row.config.budget_epochs:
            titles[row.config.budget_epochs][row.title] = None
    lengths = "; ".join(f"{epochs:,} for {comma_separated(titles[epochs])}" for epochs in sorted(titles, reverse=True))
    return f" A method trains for as many whole epochs as fit its budget: {lengths}." if titles else ""


def _setting(spec: Spec) -> str:
    recipe = spec.shared
    available = spec.data.train_images - recipe.select.not_trained_on
    images = f"{available:,}"
    if recipe.data.train_size:
        which = "the first" if spec.data.subsets == "first" else "a seeded"
        images = f"{which} {recipe.data.train_size:,} of {images}"
    return (
        f"Data: {recipe.data.name.removeprefix('./')}, {images} training images."
        f"{_resizing(spec)}{data_sentences(spec)} "
        f"Model: {recipe.model.name}. Trained at {recipe.threat.shown}."
    )


def _resizing(spec: Spec) -> str:
    size = spec.shared.data.resize
    if not size:
        return ""
    return f" Images are cut to {size} pixels, by a random resized crop in training and centrally in tests."


def data_sentences(spec: Spec) -> str:
    """Return a sentence, each after a space, on any choice of classes, dropped copies and extra images."""
    data = spec.shared.data
    sentences = ""
    if data.classes == ("imagenet100",):
        sentences += " The classes are the 100 of Sriramanan et al. (NeurIPS 2020)."
    elif data.classes:
        sentences += f" Only {spec.data.classes} chosen classes are used."
    if data.drop_copies:
        sentences += " Copies of other images are dropped from the training data."
    if spec.extra:
        sentences += f" Of each batch, {100 * data.extra_share:g}% comes from {spec.extra.images:,} extra images."
    return sentences


def _recipe(spec: Spec) -> str:
    train = spec.shared.train
    others = other_recipe_settings(spec, NAMED_KEYS)
    return (
        f"Recipe: {run_length(train)}, batch {train.batch_size}, {OPTIMIZERS[train.optimizer]}, "
        f"{train.schedule} schedule with rate {train.lr:g}{f'; {show_settings(others)}' if others else ''}."
    )


def other_recipe_settings(spec: Spec, named: Collection[str]) -> dict[str, object]:
    """Return the training and model settings that are neither at their defaults nor among the `named` keys."""
    changed = flatten_dict(spec.shared.model_dump(exclude_defaults=True, include={"train", "model"}))
    return {key.partition(".")[2]: value for key, value in changed.items() if key not in named}


def mixed_harnesses(board: Board) -> str:
    """Return sentences on any mixture of the harness's versions among the board's runs and scores."""
    return (_training_harnesses(board) + _scoring_harnesses(board)).strip()


def _training_harnesses(board: Board) -> str:
    used = {harness for row in board.rows for training in row.trainings for harness in training.harnesses}
    return f" The runs were trained with {len(used)} versions of the harness." if len(used) > 1 else ""


def _scoring_harnesses(board: Board) -> str:
    used = {harness for name in board.columns for score in board.scores(name) for harness in score.harnesses}
    return f" The scores were taken with {len(used)} versions of the harness." if len(used) > 1 else ""


def stopping_rule(spec: Spec) -> str:
    """Return a sentence, each after a space, on any rule of the protocol that stops a run early."""
    select = spec.shared.select
    rules = ""
    if patience := select.stop_collapsed:
        rules += f" A run stops after {pluralize(patience, 'validation')} with catastrophic overfitting."
    if share := select.stop_hopeless:
        rules += f" From {100 * share:g}% of its epochs on, a run stops if its PGD10 accuracy is no better than chance."
    return rules


def selection(board: Board) -> str:
    """Return the words that say which checkpoint was scored, and how it was chosen."""
    spec = board.spec
    select = spec.shared.select
    clean = board.columns[CLEAN]
    if "last" in (clean.checkpoint, select.rule):
        return "the last."
    size = select.validation_size(spec.data.test_images)
    period = pluralize(select.every, "epoch").removeprefix("1 ")
    rule = f"the best by PGD10 on {size:,} {SPLITS[select.split]} images, checked every {period}"
    if select.split != clean.split:
        return f"{rule}."
    if select.split == "val":
        return f"{rule}. The scores are on the same images: use them to compare settings, and report test scores."
    source = " (the paper's rule)" if select.rule == "paper" else ""
    return f"{rule}; selected on the test data{source}, which biases the scores upwards."


def _scoring(board: Board) -> str:
    clean = board.columns[CLEAN]
    by_size = defaultdict(list)
    for name, measurement in board.columns.items():
        by_size[measurement.size].append(board.title(name))
    sizes = "; ".join(
        f"{comma_separated(titles)} on {size:,} {SPLITS[clean.split]} images" for size, titles in by_size.items()
    )
    line = f"Scores: accuracy in percent at eps {format_eps(clean.eps)}. {sizes}."
    steps = {
        column_title(name): measurement.pgd_step
        for name, measurement in board.columns.items()
        if measurement.pgd_step and measurement.pgd_step != DEFAULT_PGD_STEP
    }
    line += "".join(f" {title} steps by {step * clean.eps:.3g}." for title, step in steps.items())
    return line + search_precisions(board) + audit_sentence(board)


def search_precisions(board: Board) -> str:
    """Return a sentence on the attacks that ran in reduced precision, according to their records."""
    line = ""
    for search, words in SEARCHES.items():
        columns = [name for name in board.columns if any(search in score.searches for score in board.scores(name))]
        everywhere = all(score.searches == {search} for name in columns for score in board.scores(name))
        if columns:
            extent = "" if everywhere else " in some runs and in fp32 in others"
            line += f" {comma_separated(map(board.title, columns))} searched {words}{extent}, judged in fp32."
    return line


def audit_sentence(board: Board) -> str:
    """Return a sentence on what an audited column is, and how far below it AA can be."""
    sampled = [score for score in board.scores(AUDITED) if not score.is_full_aa]
    if not sampled:
        return ""
    first = " or ".join(sorted({score.audit.first_attack_in_words for score in sampled if score.audit}))
    bound = max(score.audit_bound for score in sampled)
    return (
        f" {board.title(AUDITED)} is {first} on all images, where AutoAttack broke none of a sample of "
        f"the robust examples. For each run, with 95% confidence, AA is at most {bound:.2f} points lower."
    )


def _timing(board: Board) -> str:
    conditions = board.conditions
    if not conditions:
        where = "none yet"
    elif any(row.under_outside_load for row in board.rows):
        where = f"on {' or '.join(conditions)}; not comparable where a footnote says so, or the footnotes differ"
    elif len(conditions) == 1:
        where = f"on {conditions[0]}"
    else:
        where = "not comparable where the footnotes differ"
    line = f"Time: training steps only, {where}."
    if timing := board.timing:
        line += f" Fair time: extrapolated from a few steps of every method on {timing.device}, {timing.precision}."
    return f"{line} Cost: counted forward-equivalents {cost_unit(board.rows)}."
