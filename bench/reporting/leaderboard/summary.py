"""The sentences that open a leaderboard: what was compared, what won, and what not to trust."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from bench.core.formatting import format_eps, pluralize
from bench.records.columns import CLEAN, pgd_budget
from bench.records.run_status import FAILED_TO_TRAIN, FAULTS, MASKED, OVERFIT
from bench.reporting.leaderboard.board import COST, WORST, Board, BoardRow
from bench.reporting.leaderboard.captions import SPLITS, run_length
from bench.reporting.leaderboard.footnotes import status_words
from bench.reporting.leaderboard.ranking import Entry, Ranking
from bench.reporting.leaderboard.table_builder import time_unit

MAX_TIED_NAMES = 5
MAX_HIGHER_NAMES = 2
MAX_DISTRUSTED_NAMES = 25
MEANINGS = {
    FAILED_TO_TRAIN: "Failed to train",
    MASKED: "Masked, so PGD overstates robustness",
    OVERFIT: "Overfit catastrophically",
}


class Finding(NamedTuple):
    """One of the answers at the top of a leaderboard."""

    headline: str
    text: str = ""
    items: Sequence[str] = ()


def comparison(ranking: Ranking) -> str:
    """Return the sentences that say what was compared."""
    board = ranking.board
    recipe = board.spec.shared
    clean = board.columns[CLEAN]
    data = recipe.data.name.removeprefix("./")
    same = "the same " if len(board.rows) > 1 else ""
    images = f"{same}{ranking.images:,} {SPLITS[clean.split]} images"
    external = sum(bool(row.spec.external) for row in board.rows)
    checkpoints = pluralize(external, "external checkpoint")
    if external == len(board.rows):
        return f"{checkpoints}, scored on {images} of {data} at {clean.threat.shown}."
    is_last = "last" in (clean.checkpoint, recipe.select.rule)
    eps = f" at eps {format_eps(clean.eps)}" if clean.eps != recipe.threat.eps else ""
    text = (
        f"{pluralize(len(board.rows) - external, 'row')} trained on {data} at {recipe.threat.shown} "
        f"({recipe.model.name}, {run_length(recipe.train)}, {pluralize(usual_seeds(board), 'seed')}), "
        f"with the {'last' if is_last else 'best'} checkpoint scored{eps} on {images}."
    )
    if not is_last and recipe.select.split == clean.split:
        text += " It was selected on the scored data, which biases the scores upwards."
    return text + _tuning(board) + (f" The table also has {checkpoints}." if external else "")


def usual_seeds(board: Board) -> int:
    """Return how many seeds most rows have."""
    counts = Counter(len(row.seeds) for row in board.rows if row.seeds)
    return max(counts, key=lambda seeds: (counts[seeds], seeds), default=1)


def marks_tuned_rows(board: Board) -> bool | None:
    """Return whether the status marks the tuned rows or the untuned: the fewer. None if all rows are alike in that."""
    counts = Counter(bool(row.config.tuned) for row in board.rows if not row.spec.external)
    return counts[True] <= counts[False] if len(counts) == 2 else None


def _tuning(board: Board) -> str:
    trials = sorted({len(row.config.tuned.trials) for row in board.rows if row.config.tuned})
    if not trials:
        return ""
    budget = (f"{trials[0]} to " if len(trials) > 1 else "") + pluralize(trials[-1], "trial")
    which = {None: "Every row was", True: 'Only the rows marked "tuned" were', False: 'Rows not marked "untuned" were'}
    has_changed = any(row.config.tuned.changed_since for row in board.rows if row.config.tuned)
    since = ", but some settings have changed since" if has_changed else ""
    return f" {which[marks_tuned_rows(board)]} tuned, with {budget} each{since}."


def findings(ranking: Ranking) -> list[Finding]:
    """Return the winner, the best single-step row for its training, and the rows not to trust, where there are any."""
    found = [_winner(ranking), _single_step(ranking)] if len(ranking.entries) > 1 else []
    return list(filter(None, [*found, _distrusted(ranking)]))


def entry_status(ranking: Ranking, entry: Entry) -> list[str]:
    """Return words for what went wrong with a row's networks, and for its runs that lack a score."""
    row, board = entry.row, ranking.board
    asked = [name for name in board.columns if row.was_asked(name)]
    trained = [result for result in row.results if FAILED_TO_TRAIN not in result.status]
    lacking = [result for result in trained if not {*asked} - result.unasked <= result.scores.keys()]
    crashed = sum(result.has_failed_in(asked) for result in lacking)
    counts = {"crashed": crashed, "unfinished": len(lacking) - crashed}
    words = status_words(row) + [row.share(word, count) for word, count in counts.items() if count]
    unasked = Counter(name for run in entry.all_seeds.results for name in run.attacks if name in run.unasked)
    for attack, count in unasked.items():
        word = f"no {board.title(attack)}"
        words.append(word if count == len(row.results) else row.share(word, count))
    return words


def _winner(ranking: Ranking) -> Finding:
    title = ranking.board.short_title
    waiting = sum(not (entry.rank or entry.row.has_failed_to_train) for entry in ranking.entries)
    if not (best := ranking.best):
        if waiting:
            return Finding("Not yet ranked:", f"{pluralize(waiting, 'row')}.")
        return Finding("No winner:", "no row is both robust and to be trusted.")
    where = {WORST: "in the worst case", CLEAN: "clean accuracy"}.get(ranking.column)
    sentences = [f"with {_score(ranking, best, where or f'under {ranking.board.title(ranking.column)}')}."]
    if ranking.tied:
        sentences.append(f"Tied with it: {_listed([title(entry.row) for entry in ranking.tied], MAX_TIED_NAMES)}.")
    elif len(ranking.contenders) > 1 and not ranking.too_noisy:
        sentences.append("No row is tied with it.")
    sentences += _higher_rows(ranking, best)
    if waiting:
        sentences.append(f"Not yet ranked: {pluralize(waiting, 'row')}.")
    return Finding(f"Most {'robust' if ranking.attacks else 'accurate'}: {title(best.row)},", " ".join(sentences))


def _higher_rows(ranking: Ranking, best: Entry) -> list[str]:
    """Return a sentence for each reason why rows that show a higher score than the best are not the best."""
    by_reason = defaultdict(list)
    for entry in ranking.entries:
        if round(entry.points, ranking.decimals) > round(best.points, ranking.decimals):
            scored = f"{ranking.board.short_title(entry.row)} with {_score(ranking, entry)}"
            by_reason[_why_not_best(ranking, entry)].append(scored)
    return [f"Higher, but {reason}: {_listed(rows, MAX_HIGHER_NAMES)}." for reason, rows in by_reason.items()]


def _why_not_best(ranking: Ranking, entry: Entry) -> str:
    if entry.row.has_failed_to_train:
        return "only in the seeds that did train"
    if entry not in ranking.competing:
        return "trained elsewhere"
    return "trained without an attack" if entry.row.is_trusted else "not to be trusted"


def _single_step(ranking: Ranking) -> Finding | None:
    if not (ranking.attacks and (fast := ranking.best_single_step)):
        return None
    title = ranking.board.short_title
    text = f"with {_score(ranking, fast, _effort(ranking, fast))}."
    if slow := next((entry for entry in ranking.contenders if entry.row.config.steps > 1), None):
        text += f" The best multi-step row, {title(slow.row)}, has {_score(ranking, slow, _effort(ranking, slow))}."
    if ranking.effort_kind == COST:
        text += " The rows' times do not compare."
    kind = ranking.effort_kind.removeprefix("fair ")
    return Finding(f"Best single-step method for its {kind}: {title(fast.row)},", text)


def _distrusted(ranking: Ranking) -> Finding | None:
    """Return the rows that have a fault, each under its main one."""
    board = ranking.board
    rows = [entry.row for entry in ranking.entries]
    by_fault = {fault: [row for row in rows if row.main_fault == fault] for fault in FAULTS}
    if total := sum(map(len, by_fault.values())):
        items = [f"{MEANINGS[fault]}: {_names(own, board)}." for fault, own in by_fault.items() if own]
        seeds = "In one seed or more:" if len(board.seeds) > 1 else ""
        return Finding(f"Do not trust {pluralize(total, 'row')}.", seeds, items)
    runs = [run for entry in ranking.entries for run in entry.all_seeds.results]
    are_scored = all(name in run.scores for run in runs for name in (CLEAN, *run.attacks))
    if len(rows) < 2 or not (are_scored and ranking.has_strong_attack):
        return None
    masked = ", masked its gradients" if any(map(pgd_budget, ranking.attacks)) else ""
    return Finding("Rows not to trust: none.", f"No scored network has overfit{masked} or failed to train.")


def _names(rows: Sequence[BoardRow], board: Board) -> str:
    """Return the rows' titles, with one name for a method's rows where all of them, or all with QUB, are there."""

    def by_base(rows: Iterable[BoardRow]) -> dict[str, list[BoardRow]]:
        grouped = defaultdict(list)
        for row in rows:
            grouped[board.short_title(board.base_of(row) or row)].append(row)
        return grouped

    on_board = by_base(board.rows)
    some, whole = [], []
    for base, own in by_base(rows).items():
        if len(own) == len(on_board[base]) > 1:
            whole.append(base)
        elif 1 < len(own) == len(on_board[base]) - 1 and all(row.config.base for row in own):
            some.append(f"{base} + QUB")
        else:
            some += map(board.short_title, own)
    parts = [_listed(some, MAX_DISTRUSTED_NAMES)] if some else []
    if whole:
        parts.append(f"with or without QUB, {_listed(whole, MAX_DISTRUSTED_NAMES)}")
    return "; and, ".join(parts)


def _listed(names: Sequence[str], most: int) -> str:
    more = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(names[:most]) + more


def _score(ranking: Ranking, entry: Entry, words: str = "") -> str:
    """Return a row's accuracy, followed by these words and by any status."""
    status = ", ".join(entry_status(ranking, entry))
    assert entry.accuracy
    return " ".join(filter(None, [f"{entry.accuracy.mean:.{ranking.decimals}f}%", words, status and f"({status})"]))


def _effort(ranking: Ranking, entry: Entry) -> str:
    if (effort := ranking.effort(entry)) is None:
        return "and a time that compares with no other"
    if ranking.effort_kind == COST:
        return f"at a cost of {effort:.3g}"
    unit, seconds, style = time_format(ranking.board)
    return f"after {effort / seconds:{style}} {unit} of training"


def time_format(board: Board) -> tuple[str, int, str]:
    """Return the name of the unit of the board's times, its length in seconds, and their format."""
    unit, seconds = time_unit(row.train_seconds for row in board.rows)
    return unit, seconds, ".2f" if unit == "h" else ".1f"
