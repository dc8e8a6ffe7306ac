"""The paragraphs of a paper that give its settings, written from the records of the runs that it shows."""

from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence

from bench.core.config import PRETRAINED, Train
from bench.core.formatting import format_eps, pluralize
from bench.records.columns import CLEAN, DEFAULT_PGD_STEP, column_entry, pgd_budget
from bench.records.scores import Measurement
from bench.records.specs import Spec
from bench.reporting.leaderboard import captions
from bench.reporting.leaderboard.board import COST, TIME, Board
from bench.reporting.paper.citations import citing_sentences
from bench.reporting.paper.config import PaperConfig
from bench.reporting.paper.queries import QueryResult, Shown, data_title, model_title
from bench.reporting.paper.row_settings import row_sentences
from bench.reporting.paper.tuning_paragraph import RULE, tuning_sentences
from bench.reporting.paper.wording import in_words, listed, setting_name
from bench.reporting.render.latex_text import latex_text

# The recipe's sentence has words for these. Any other that is not at its default is listed as it is typed.
NAMED_KEYS = {"model.name", "model.weights", "train.budget"} | {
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


def settings_paragraphs(config: PaperConfig, by_label: Mapping[str, Sequence[QueryResult]]) -> str:
    """Return the paragraph on the settings in LaTeX, and one on the tuning if any row is tuned.

    `by_label` has the results of each table and figure, by its LaTeX label.
    """
    everything = [(label, result) for label, results in by_label.items() for result in results if result.board]
    by_experiment = {
        name: shown
        for name in config.experiments
        if (shown := [(label, result) for label, result in everything if result.query.experiment == name])
    }
    lines = _settings(by_experiment)
    if config.common.cite and everything:
        lines += citing_sentences([result for _, result in everything])
    if any(result.tuned for _, result in everything):
        lines += ["", *_tuning(by_experiment)]
    return "\n".join(lines) + "\n"


def _settings(by_experiment: Mapping[str, Shown]) -> list[str]:
    """Return the lines on the settings. Sentences that hold for all experiments stand once, at the end."""
    sentences = {}
    definitions: dict[tuple[str, str], None] = {}
    for name, shown in by_experiment.items():
        own = _plainest_first(shown)
        terms = dict.fromkeys((term, latex_text(text)) for result in own for term, text in _definitions(result))
        definitions |= terms
        sentences[name] = [
            *map(latex_text, _training(own)),
            *row_sentences(shown),
            *map(latex_text, _evaluation(own)),
            *(text for _, text in terms),
        ]
    meanings = Counter(term for term, _ in definitions)
    common = dict.fromkeys([*_in_all(sentences), *(text for term, text in definitions if meanings[term] == 1)])
    heading = [r"\emph{Throughout.}"] if len(by_experiment) > 1 and common else []
    return [r"\paragraph{Experimental settings.}", *_particular(by_experiment, sentences, common), *heading, *common]


def _tuning(by_experiment: Mapping[str, Shown]) -> list[str]:
    sentences = {name: list(tuning_sentences(shown)) for name, shown in by_experiment.items()}
    common = _in_all(sentences)
    return [r"\paragraph{Tuning.}", *RULE, *common, "", *_particular(by_experiment, sentences, common)]


def _in_all(sentences: Mapping[str, list[str]]) -> list[str]:
    """Return the sentences that every experiment has."""
    distinct = dict.fromkeys(sentence for own in sentences.values() for sentence in own)
    return [sentence for sentence in distinct if all(sentence in own for own in sentences.values())]


def _particular(
    by_experiment: Mapping[str, Shown], sentences: Mapping[str, list[str]], common: Collection[str]
) -> Iterator[str]:
    """Yield the lines of each experiment that has sentences besides the `common` ones, after its title."""
    for name, shown in by_experiment.items():
        if own := [sentence for sentence in dict.fromkeys(sentences[name]) if sentence not in common]:
            yield from [rf"\emph{{{latex_text(_plainest_first(shown)[0].experiment_title)}.}}", *own, ""]


def _plainest_first(shown: Shown) -> list[QueryResult]:
    """Return the results, so that a sweep's point or the last checkpoint is first only if there is nothing else."""
    return sorted((result for _, result in shown), key=lambda each: (each.query.swept is not None, each.query.last))


def _training(query_results: Sequence[QueryResult]) -> Iterator[str]:
    """Yield the sentences on one experiment's data, recipe and sweeps, from all the results that are about it."""
    first = query_results[0]
    assert first.board
    yield _task(first.board.spec)
    recipe = _recipe(first.board.spec)
    has_tuned_rate = any("train.lr" in result.tuned_keys(name) for result in query_results for name in result.tuned)
    yield f"{recipe} A tuned method has its own learning rate in place of that one." if has_tuned_rate else recipe
    unswept = [row for result in query_results if not result.query.swept for row in result.present.values()]
    if lengths := captions.budget_epochs(unswept):
        yield lengths.strip()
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
    if not first.query.last and any(result.query.last for result in query_results):
        yield "Where we say so, we score the last checkpoint instead."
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
    available = spec.data.train_images - recipe.select.not_trained_on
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
        f"Training takes {captions.run_length(train)}{', using' if train.budget else ' of'} {_optimizer(train)} in "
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
            title = result.score_title(column)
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
        title = result.score_title(column)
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
