"""The paragraph of a paper that gives its settings, written from the records of the runs that it shows."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence

from bench.core.config import PRETRAINED, Train
from bench.core.formatting import format_eps, pluralize
from bench.records.columns import CLEAN, DEFAULT_PGD_STEP, column_entry, pgd_budget
from bench.records.scores import Measurement
from bench.records.specs import Spec
from bench.reporting.leaderboard import captions
from bench.reporting.leaderboard.board import Board
from bench.reporting.paper.config import PaperConfig
from bench.reporting.paper.queries import COST, TIME, QueryResult, data_title, model_title
from bench.reporting.paper.row_settings import in_words, listed, row_sentences, setting_name
from bench.reporting.render.latex_text import latex_text

# The recipe's sentence has words for these. Any other that is not at its default is listed as it is typed.
NAMED_KEYS = {"model.name", "model.weights"} | {
    f"train.{key}"
    for keys in (
        ("epochs", "batch_size", "optimizer", "lr", "momentum", "weight_decay", "schedule", "milestones", "peak"),
        ("nesterov", "peak_momentum", "clip_norm", "warmup", "schedule_every", "crop_padding", "flip", "cutout"),
        ("knots", "factors", "label_smoothing", "attack_smoothing", "weight_averaging", "average_from"),
        ("precision", "compile", "threads", "processes"),
    )
    for key in keys
}
NORMS = {"linf": "L∞", "l2": "L₂"}


def settings_paragraph(config: PaperConfig, by_label: Mapping[str, Sequence[QueryResult]]) -> str:
    """Return the paragraph in LaTeX. Sentences that hold for all experiments stand once, at its end.

    `by_label` has the results of each table and figure, by its LaTeX label.
    """
    titles = {}
    sentences = {}
    definitions = {}
    for name in config.experiments:
        shown = [(label, result) for label, results in by_label.items() for result in results if result.board]
        shown = [(label, result) for label, result in shown if result.query.experiment == name]
        if own := [result for _, result in shown]:
            # A sweep's points are not the experiment itself, unless it has nothing else.
            own.sort(key=lambda result: result.query.swept is not None)
            titles[name] = own[0].experiment_title
            terms = (each for result in own for each in _definitions(result))
            definitions[name] = dict.fromkeys((term, latex_text(text)) for term, text in terms)
            sentences[name] = dict.fromkeys(
                [
                    *map(latex_text, _training(own)),
                    *row_sentences(shown),
                    *map(latex_text, _evaluation(own)),
                    *(text for _, text in definitions[name]),
                ]
            )
    uses = Counter(sentence for own in sentences.values() for sentence in own)
    defined = dict.fromkeys(each for own in definitions.values() for each in own)
    meanings = Counter(term for term, _ in defined)
    common = dict.fromkeys(sentence for sentence, number in uses.items() if number == len(titles))
    common |= dict.fromkeys(text for term, text in defined if meanings[term] == 1)

    lines = [r"\paragraph{Experimental settings.}"]
    for name, title in titles.items():
        if particular := [sentence for sentence in sentences[name] if sentence not in common]:
            lines += [rf"\emph{{{latex_text(title)}.}}", *particular, ""]
    if len(titles) > 1 and common:
        lines.append(r"\emph{Throughout.}")
    return "\n".join([*lines, *common]) + "\n"


def _training(query_results: Sequence[QueryResult]) -> Iterator[str]:
    """Yield the sentences on one experiment's data, recipe and sweeps, from all the results that are about it."""
    first = query_results[0]
    assert first.board
    yield _task(first.board.spec)
    yield _recipe(first.board.spec)
    swept: dict[str, list[str]] = {}
    for result in query_results:
        if result.query.swept:
            swept.setdefault(result.query.swept[0], []).append(result.swept_value.rpartition(".py:")[2])
    for key, values in swept.items():
        yield f"A sweep sets {setting_name(key)} to {listed(dict.fromkeys(values))}, and leaves all else as it is."


def _evaluation(query_results: Sequence[QueryResult]) -> Iterator[str]:
    """Yield the sentences on one experiment's checkpoints, scores and seeds."""
    first = query_results[0]
    assert first.board
    spec = first.board.spec
    yield f"The checkpoint that we score is {captions.selection(first.board)}{captions.stopping_rule(spec)}"
    yield from _selection(spec)
    yield from _scoring([result for result in query_results if result is first or not _has_other_images(result)])
    for result in query_results:
        board = _shown_board(result)
        details = captions.search_precisions(board), captions.audit_sentence(board), result.mixed_harnesses
        yield from filter(None, map(str.strip, details))
    yield f"Each method is trained with {_seeds(first)}; for one seed, they all share initial weights and data order."


def _has_other_images(result: QueryResult) -> bool:
    """Return whether a result is a point of a sweep that is not scored on the experiment's own images."""
    return result.query.swept is not None and result.query.swept[0] in ("data.name", "eval.split")


def _task(spec: Spec) -> str:
    recipe = spec.shared
    available = spec.data.train_images - recipe.select.held_out
    start = {None: "", PRETRAINED: ", starting from its published weights,"}.get(recipe.model.weights)
    if start is None:
        start = f", starting from the weights in {recipe.model.weights},"
    return (
        f"We train {model_title(recipe.model.name)}{start} on {recipe.data.train_size or available:,} images of "
        f"{data_title(recipe.data.name)}, against {NORMS[recipe.threat.norm]} perturbations of radius "
        f"ε = {format_eps(recipe.threat.eps)}.{captions.data_sentences(spec)}"
    )


def _recipe(spec: Spec) -> str:
    train = spec.shared.train
    data = spec.shared.data
    augmentations = []
    if data.resize:
        augmentations.append(f"random resized crops of {data.resize} pixels")
    elif train.crop_padding:
        augmentations.append(f"random crops (padding {train.crop_padding})")
    if train.flip:
        augmentations.append("horizontal flips")
    if train.cutout:
        augmentations.append(f"Cutout ({train.cutout} pixels)")
    sentence = (
        f"Training takes {pluralize(train.epochs, 'epoch')} of {_optimizer(train)} in "
        f"batches of {train.batch_size}, with {listed(augmentations) or 'no augmentation'}, and {_schedule(train)}."
    )
    sentence = " ".join([sentence, *_extra_sentences(train)])
    if data.resize:
        sentence += " Test images are cut centrally to that size."
    others = captions.other_recipe_settings(spec, NAMED_KEYS)
    return f"{sentence} We also set {in_words(others)}." if others else sentence


def _optimizer(train: Train) -> str:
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
    return f"{captions.OPTIMIZERS[train.optimizer]} ({', '.join(details)})"


def _extra_sentences(train: Train) -> Iterator[str]:
    amounts = {"the loss": train.label_smoothing, "the training attack": train.attack_smoothing}
    if smoothed := [f"by {amount:g} in {target}" for target, amount in amounts.items() if amount]:
        yield f"Labels are smoothed {listed(smoothed)}."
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
        yield "Both the network and its average are validated, and the network wins a tie between them."
    if select.ties == "clean":
        yield "Clean accuracy decides a tie between epochs."


def _schedule(train: Train) -> str:
    return _schedule_shape(train) + (", set once in each epoch" if train.schedule_every == "epoch" else "")


def _schedule_shape(train: Train) -> str:
    if train.schedule == "cosine":
        rise = f" after a linear warm-up over {100 * train.warmup:g}% of the run" if train.warmup else ""
        return f"a learning rate that falls from {train.lr:g} to 0 on a cosine{rise}"
    if train.schedule == "piecewise":
        knots = zip(train.knots, train.factors, strict=True)
        rates = listed(f"{train.lr * factor:g} at {knot:.0%}" for knot, factor in knots)
        return f"a piecewise linear learning rate of {rates} of the run"
    if train.schedule != "step":
        return f"a {train.schedule} learning rate that peaks at {train.lr:g} after {train.peak:.0%} of the run"
    if not train.milestones:
        return f"a constant learning rate of {train.lr:g}"
    shares = listed(f"{share:.0%}" for share in train.milestones)
    return f"a learning rate of {train.lr:g} that is divided by 10 after {shares} of the run"


def _scoring(query_results: Sequence[QueryResult]) -> Iterator[str]:
    titles: dict[int, dict[str, None]] = {}
    for result in query_results:
        for column, measurement in _measurements(result).items():
            title = result.heading(column)
            titles.setdefault(measurement.size, {})["clean" if title == "Clean" else title] = None
    clean = _measurements(query_results[0])[CLEAN]
    radius = "" if query_results[0].protocol.settings.eval.eps is None else f", at radius {format_eps(clean.eps)}"
    sizes = [
        f"{listed(names)} accuracy on {size:,} {captions.SPLITS[clean.split]} images" for size, names in titles.items()
    ]
    yield f"We measure {', and '.join(sizes)}{radius}."


def _definitions(result: QueryResult) -> Iterator[tuple[str, str]]:
    """Yield each term that the result's columns use, with a sentence that says what it means."""
    board = _shown_board(result)
    for column, measurement in _measurements(result).items():
        title = result.heading(column)
        if definition := _attack(measurement):
            yield title, f"{title} is {definition}."
    if any(score.averaged for name in board.columns for score in board.scores(name)):
        yield "random", "For a random model, attacks average their gradients, and AutoAttack is its version for those."
    conditions = dict.fromkeys(each for board_row in result.present.values() for each in board_row.conditions)
    if result.shows_times and result.uses_fair_times and (timing := board.timing):
        yield TIME, f"Extrapolated times come from a few steps of each method on {timing.device}, {timing.precision}."
    elif result.shows_times and conditions:
        yield TIME, f"Times are those of the training steps alone ({'; '.join(conditions)})."
    if COST in result.query.columns:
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
    return f"{pluralize(steps, 'projected step')} of {size} on {loss}, from {start}"


def _shown_board(result: QueryResult) -> Board:
    assert result.board
    return result.board.with_columns(result.columns.values())


def _measurements(result: QueryResult) -> dict[str, Measurement]:
    """Return each column's measurement, by the author's name for it."""
    return {typed: _shown_board(result).columns[name] for typed, name in result.columns.items()}


def _seeds(result: QueryResult) -> str:
    seeds = dict.fromkeys(result.protocol.settings.seeds)
    return f"{'seeds' if len(seeds) > 1 else 'seed'} {listed(map(str, seeds))}"
