"""The paragraph of a paper that gives its settings, written from the records of the runs that it shows."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

from bench.core.config import PRETRAINED, Train
from bench.core.formatting import count, show_eps
from bench.core.parsing import flattened
from bench.records.columns import CLEAN, DEFAULT_PGD_STEP, column_entry, pgd_budget
from bench.records.scores import Measurement
from bench.records.specs import Spec
from bench.reporting.leaderboard.board import Board
from bench.reporting.leaderboard.captions import (
    OPTIMIZERS,
    audits,
    more_about_data,
    searches,
    selection,
    show_settings,
    stopping_rule,
)
from bench.reporting.paper.config import PaperConfig
from bench.reporting.paper.queries import COST, TIME, QueryResult
from bench.reporting.paper.titles import data_title, experiment_title, heading, model_title
from bench.reporting.render.latex_text import latex_text

# The recipe's sentence has words for these. Any other that is not at its default is listed as it is typed.
WORDED = {"model.name", "model.weights"} | {
    f"train.{key}"
    for keys in (
        ("epochs", "batch_size", "optimizer", "lr", "momentum", "weight_decay", "schedule", "milestones", "peak"),
        ("nesterov", "peak_momentum", "clip_norm", "warmup", "schedule_every", "crop_padding", "flip", "cutout"),
        ("label_smoothing", "attack_smoothing", "weight_averaging", "average_from"),
        ("precision", "compile", "threads", "processes"),
    )
    for key in keys
}
NORMS = {"linf": "L∞", "l2": "L₂"}


def settings_paragraph(outline: PaperConfig, answers: Sequence[QueryResult]) -> str:
    """Return the paragraph in LaTeX. What no experiment has in another way stands once, at its end."""
    titles = {}
    sentences = {}
    definitions = {}
    for name in outline.experiments:
        if own := [answer for answer in answers if answer.question.experiment == name and answer.board]:
            # A sweep's points are not the experiment itself, unless it has nothing else.
            own.sort(key=lambda answer: answer.question.swept is not None)
            titles[name] = experiment_title(outline, own[0])
            definitions[name] = dict.fromkeys(each for answer in own for each in _definitions(outline, answer))
            sentences[name] = dict.fromkeys([*_sentences(outline, own), *(text for _, text in definitions[name])])
    uses = Counter(sentence for own in sentences.values() for sentence in own)
    defined = dict.fromkeys(each for own in definitions.values() for each in own)
    meanings = Counter(term for term, _ in defined)
    common = dict.fromkeys(sentence for sentence, number in uses.items() if number == len(titles))
    common |= dict.fromkeys(text for term, text in defined if meanings[term] == 1)

    lines = [r"\paragraph{Experimental settings.}"]
    for name, title in titles.items():
        if particular := [sentence for sentence in sentences[name] if sentence not in common]:
            lines += [rf"\emph{{{latex_text(title)}.}}", *map(latex_text, particular), ""]
    if len(titles) > 1 and common:
        lines.append(r"\emph{Throughout.}")
    return "\n".join([*lines, *map(latex_text, common)]) + "\n"


def _sentences(outline: PaperConfig, answers: Sequence[QueryResult]) -> Iterator[str]:
    """Yield the sentences on one experiment, from all the answers that are about it."""
    first = answers[0]
    assert first.board
    spec = first.board.spec
    yield _task(spec)
    yield _recipe(spec)
    swept: dict[str, list[str]] = {}
    for key, value in filter(None, (answer.question.swept for answer in answers)):
        swept.setdefault(key, []).append(value.rpartition(".py:")[2])
    for key, values in swept.items():
        yield f"A sweep sets {key} to {_listed(dict.fromkeys(values))}, and leaves all else as it is."
    yield from _tuning(outline, answers)
    yield f"The checkpoint that we score is {selection(first.board)}{stopping_rule(spec)}"
    yield from _selection(spec)
    yield from _scoring(outline, [answer for answer in answers if answer is first or not answer.question.swept])
    for answer in answers:
        yield from filter(None, [searches(_shown(answer)).strip(), audits(_shown(answer)).strip()])
    yield f"Each row is trained with {_seeds(first)}; for one seed, all rows share initial weights and data order."


def _task(spec: Spec) -> str:
    recipe = spec.shared
    available = spec.data.train_images - recipe.select.held_out
    start = {None: "", PRETRAINED: ", starting from its published weights,"}.get(recipe.model.weights)
    if start is None:
        start = f", starting from the weights in {recipe.model.weights},"
    return (
        f"We train {model_title(recipe.model.name)}{start} on {recipe.data.train_size or available:,} images of "
        f"{data_title(recipe.data.name)}, against {NORMS[recipe.threat.norm]} perturbations of radius "
        f"ε = {show_eps(recipe.threat.eps)}.{more_about_data(spec)}"
    )


def _recipe(spec: Spec) -> str:
    train = spec.shared.train
    data = spec.shared.data
    augmentations = ["those crops"] if spec.shared.data.resize else []
    if data.resize:
        augmentations.append(f"random resized crops of {data.resize} pixels")
    elif train.crop_padding:
        augmentations.append(f"random crops (padding {train.crop_padding})")
    if train.flip:
        augmentations.append("horizontal flips")
    if train.cutout:
        augmentations.append(f"Cutout ({train.cutout} pixels)")
    sentence = (
        f"Training takes {count(train.epochs, 'epoch')} of {OPTIMIZERS[train.optimizer]} ({_details(train)}) in "
        f"batches of {train.batch_size}, with {_listed(augmentations) or 'no augmentation'}, and {_schedule(train)}."
    )
    sentence = " ".join([sentence, *_further(train)])
    if data.extra:
        sentence += f" Extra images make up {100 * data.extra_share:g}% of each batch."
    changed = flattened(spec.shared.model_dump(exclude_defaults=True, include={"train", "model"}))
    others = {key.partition(".")[2].replace("_", " "): value for key, value in changed.items() if key not in WORDED}
    return f"{sentence} It also uses {show_settings(others)}." if others else sentence


def _details(train: Train) -> str:
    details = []
    if train.optimizer == "sgd":
        momentum = f"{'Nesterov ' if train.nesterov else ''}momentum {train.momentum:g}"
        if train.cycles_momentum:
            momentum += f" that moves to {train.peak_momentum:g} at the peak rate and back"
        details.append(momentum)
    exempt = " except on biases and normalisation layers" if train.optimizer == "adamw" else ""
    details.append(f"weight decay {train.weight_decay:g}{exempt}")
    if train.clip_norm:
        details.append(f"gradients clipped to norm {train.clip_norm:g}")
    return ", ".join(details)


def _further(train: Train) -> Iterator[str]:
    amounts = {"the loss": train.label_smoothing, "the training attack": train.attack_smoothing}
    if smoothed := [f"by {amount:g} in {place}" for place, amount in amounts.items() if amount]:
        yield f"Labels are smoothed {_listed(smoothed)}."
    if train.weight_averaging:
        start = "the initial weights" if train.average_from == "start" else "those after the first update"
        yield f"We keep a moving average of the weights with decay {train.weight_averaging:g}, starting from {start}."
    if train.processes > 1:
        yield f"Each batch is split among {train.processes} processes, and any BatchNorm sees one share at a time."


def _selection(spec: Spec) -> Iterator[str]:
    select = spec.shared.select
    if select.rule == "last":
        return
    if select.network_competes and spec.shared.train.weight_averaging:
        yield "Both the network and its average are probed, and the network wins a tie between them."
    if select.ties == "clean":
        yield "Clean accuracy decides a tie between epochs."


def _schedule(train: Train) -> str:
    return _shape(train) + (", set once in each epoch" if train.schedule_every == "epoch" else "")


def _shape(train: Train) -> str:
    if train.schedule == "cosine":
        rise = f" after a linear warm-up over {100 * train.warmup:g}% of the run" if train.warmup else ""
        return f"a learning rate that falls from {train.lr:g} to 0 on a cosine{rise}"
    if train.schedule != "step":
        return f"a {train.schedule} learning rate that peaks at {train.lr:g} after {train.peak:.0%} of the run"
    if not train.milestones:
        return f"a constant learning rate of {train.lr:g}"
    shares = _listed(f"{share:.0%}" for share in train.milestones)
    return f"a learning rate of {train.lr:g} that is divided by 10 after {shares} of the run"


def _tuning(outline: PaperConfig, answers: Sequence[QueryResult]) -> Iterator[str]:
    """Yield the rows' settings that are not their methods' defaults, unless a title, a tick or an axis gives them."""
    ticked = {(row, key) for table in outline.tables.values() for row in table.rows for key in table.ticks.values()}
    rows: dict[str, dict[str, None]] = {}
    for answer in answers:
        swept = answer.question.swept[0] if answer.question.swept else ""
        for row, entry in answer.present.items():
            told = {swept, swept.removeprefix(f"methods.{entry.row.method}.")}
            changes = {
                key: value
                for key, value in entry.row.changes.items()
                if key not in told and f"{key}=" not in answer.titles[row] and (value or (row, key) not in ticked)
            }
            if changes:
                rows.setdefault(show_settings(changes), {})[answer.titles[row]] = None
    for settings, titles in rows.items():
        yield f"For {_listed(titles)} we set {settings}."


def _scoring(outline: PaperConfig, answers: Sequence[QueryResult]) -> Iterator[str]:
    titles: dict[int, dict[str, None]] = {}
    for answer in answers:
        for column, measurement in _measurements(answer).items():
            title = heading(outline, answer, column)
            titles.setdefault(measurement.size, {})["clean" if title == "Clean" else title] = None
    clean = _measurements(answers[0])[CLEAN]
    kind = "test" if clean.split == "test" else "held-out training"
    radius = "" if answers[0].protocol.settings.eval.eps is None else f", at radius {show_eps(clean.eps)}"
    sizes = [f"{_listed(names)} accuracy on {size:,} {kind} images" for size, names in titles.items()]
    yield f"We measure {', and '.join(sizes)}{radius}."


def _definitions(outline: PaperConfig, answer: QueryResult) -> Iterator[tuple[str, str]]:
    """Yield each term that the answer's columns use, with a sentence that says what it means."""
    board = _shown(answer)
    for column, measurement in _measurements(answer).items():
        title = heading(outline, answer, column)
        if definition := _attack(measurement):
            yield title, f"{title} is {definition}."
    if any(score.averaged for name in board.columns for score in board.scores(name)):
        yield "random", "For a random model, attacks average their gradients, and AutoAttack is its version for those."
    conditions = dict.fromkeys(each for entry in answer.present.values() for each in entry.conditions)
    if answer.shows_times and answer.uses_fair_times and (timing := board.timing):
        yield TIME, f"Extrapolated times come from a few steps of each row on {timing.device}, {timing.precision}."
    elif answer.shows_times and conditions:
        yield TIME, f"Times are those of the training steps alone ({'; '.join(conditions)})."
    if COST in answer.question.columns:
        yield COST, "Cost counts 1 for a forward pass or an input gradient, and 2 for a backward pass to the weights."


def _attack(measurement: Measurement) -> str | None:
    budget = pgd_budget(measurement.name)
    if not budget:
        return column_entry(measurement.name).definition
    size = "ε/4" if measurement.pgd_step == DEFAULT_PGD_STEP else f"{measurement.pgd_step:.3g} ε"
    loss = "the margin loss" if measurement.name.startswith("cw") else "the cross-entropy"
    steps, restarts = budget
    start = "a random start" if restarts == 1 else f"each of {restarts} random starts"
    if measurement.name.startswith("bim"):
        start = "the clean image"
    return f"{count(steps, 'projected step')} of {size} on {loss}, from {start}"


def _shown(answer: QueryResult) -> Board:
    assert answer.board
    return answer.board.with_columns(answer.columns.values())


def _measurements(answer: QueryResult) -> dict[str, Measurement]:
    """Return each column's measurement, by the author's name for it."""
    return {typed: _shown(answer).columns[name] for typed, name in answer.columns.items()}


def _seeds(answer: QueryResult) -> str:
    seeds = dict.fromkeys(answer.protocol.settings.seeds)
    return f"{'seeds' if len(seeds) > 1 else 'seed'} {_listed(map(str, seeds))}"


def _listed(items: Iterable[str]) -> str:
    """Return the items as in "a, b and c"."""
    *others, last = list(items) or [""]
    return f"{', '.join(others)} and {last}" if others else last
