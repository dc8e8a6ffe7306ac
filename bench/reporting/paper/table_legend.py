"""The sentences under a paper's table, which say how to read its cells."""

from collections.abc import Callable, Iterator, Sequence

from bench.core.formatting import pluralize
from bench.records.columns import CLEAN, DIAGNOSTICS, is_attack
from bench.records.run_status import MASKED, OVERFIT
from bench.reporting.leaderboard.board import COST, WORST
from bench.reporting.leaderboard.captions import SPLITS, cost_unit
from bench.reporting.leaderboard.footnotes import title_notes
from bench.reporting.paper.config import TableConfig
from bench.reporting.paper.queries import MEMORY, RESOURCES, QueryResult, row_title, split_last
from bench.reporting.paper.tuning import TuningNotes


def legend(config: TableConfig, rows: Sequence[str], results: Sequence[QueryResult], comparisons: int) -> list[str]:
    """Return the sentences, each once. `results` are those of all the table's experiments and checkpoints."""
    selected = [result for result in results if not result.query.last]
    columns = {split_last(column)[0] for column in config.columns}
    seeds = sorted({len(set(result.protocol.settings.seeds)) for result in results})
    over = " or ".join([*map(str, seeds[:-1]), pluralize(seeds[-1], "seed")])
    sentences = []
    if columns - {*RESOURCES, OVERFIT, *DIAGNOSTICS}:
        spread = f"mean ± standard deviation over {over}" if seeds[-1] > 1 else "one seed"
        sentences.append(f"Accuracy in percent, {spread}, with the highest in bold.")
    sentences += _why_not_bold(results)
    sentences += _of_each_experiment(results, _provenance)
    if any(result.tuned for result in selected):
        sentences += _of_each_experiment(selected, lambda result: [TuningNotes(result).sentence])
    for result in results:
        sentences += _subsets(result, names_experiment=len(selected) > 1)
    if len(results) > len(selected):
        sentences.append("Last: at the end of training.")
    if WORST in columns:
        sentences.append("Worst: the images that are robust to all of the table's attacks.")
    if OVERFIT in columns:
        sentences.append("Overfit: the seeds with catastrophic overfitting, in validation or in the scored checkpoint.")
    if MEMORY in columns:
        sentences += _of_each_experiment(selected, lambda result: [_memory(result.memory_devices(rows))])
    if COST in columns:
        unit = cost_unit(board_row for result in selected for board_row in result.present.values())
        sentences.append(f"Cost: forward-equivalent passes {unit}.")
    if config.baseline:
        interval = "95% t interval" if seeds[-1] > 1 else "95% interval"
        correction = "not corrected for the number of comparisons"
        if config.correction == "bonferroni":
            correction = f"Bonferroni-corrected for {pluralize(comparisons, 'comparison')}"
        sentences.append(
            f"Δ: points above {row_title(selected, config.baseline)}, paired over {over}, with a {interval}, "
            f"{correction}; in bold if that excludes 0."
        )
    return list(dict.fromkeys(sentences))


def _of_each_experiment(results: Sequence[QueryResult], sentences: Callable[[QueryResult], list[str]]) -> list[str]:
    """Return the sentences on each result. One that does not hold for all experiments names its own."""
    by_experiment: dict[str, list[str]] = {}
    for result in results:
        by_experiment.setdefault(result.experiment_title, []).extend(sentences(result))
    return title_notes(by_experiment)


def _why_not_bold(results: Sequence[QueryResult]) -> Iterator[str]:
    for result in results:
        for name, board_row in result.present.items() if len(result.present) > 1 else ():
            if board_row.has_failed_to_train:
                yield f"{result.titles[name]} gets no bold and no difference where a seed failed to train."
            elif not board_row.is_trusted:
                fault = "masks its gradients" if board_row.main_fault == MASKED else "is overfit"
                yield f"{result.titles[name]} gets no bold where a scored network {fault}."


def _provenance(result: QueryResult) -> list[str]:
    """Return sentences on scores that are not of the whole test set, or not of one version of the harness."""
    if not result.board:
        return []
    clean = result.board.columns[CLEAN]
    available = result.board.spec.data.test_images
    sentences = []
    if clean.split != "test":
        sentences.append(f"Scores are on {clean.size:,} {SPLITS[clean.split]} images.")
    elif clean.size < available:
        sentences.append(f"Scores are on {clean.size:,} of the {available:,} test images.")
    return [*sentences, *filter(None, [result.mixed_harnesses])]


def _subsets(result: QueryResult, *, names_experiment: bool) -> Iterator[str]:
    """Yield a sentence on each column with fewer images than the clean one, which it may therefore exceed."""
    if not result.board:
        return
    sizes = {typed: result.board.columns[name].size for typed, name in result.columns.items()}
    if WORST in result.query.columns:
        sizes[WORST] = min(size for typed, size in sizes.items() if is_attack(result.columns[typed]))
    where = f" for {result.experiment_title}" if names_experiment else ""
    for column, size in sizes.items():
        if size < sizes[CLEAN]:
            yield f"{result.score_title(column)} is on the first {size:,} of the {sizes[CLEAN]:,} images{where}."


def _memory(devices: Sequence[str]) -> str:
    return f"Memory: the peak allocation in training, on {devices[0]}." if devices else "Memory was not recorded."
