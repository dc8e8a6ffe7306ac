"""Each class's accuracy, from the verdicts that a run's records hold for each image. Nothing is attacked."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pandas as pd

from bench.data.class_names import class_names
from bench.records.columns import CLEAN, column_key
from bench.reporting.leaderboard.board import WORST, Board, Result
from bench.reporting.leaderboard.ranking import Ranking
from bench.tools.analysis.inputs import load_run_data

COLUMNS = ["table", "row", "title", "seed", "run", "score", "label", "name", "images", "accuracy"]


def class_scores(boards: Sequence[Board], data: Path, size: int | None = None) -> pd.DataFrame:
    """Return a line for each run, score and class that has scored images, among the first `size` if given."""
    loaded = {}
    lines = []
    for board in boards:
        fingerprint = board.spec.data.fingerprint
        if fingerprint not in loaded:
            source, dataset = load_run_data(board.spec, data)
            loaded[fingerprint] = dataset, class_names(source, dataset)
        dataset, names = loaded[fingerprint]
        labels = dataset.split(board.columns[CLEAN].split, board.spec.shared).labels.numpy()
        ranking = Ranking.of(board)
        for row in board.rows:
            for result, ranked in zip(row.results, ranking.entry_of(row).all_seeds.results, strict=True):
                seed = None if result.spec.external else result.spec.seed
                run = board.folder, row.name, row.title, seed, str(result.folder.path)
                for column, verdicts in _verdicts(board, result, ranked).items():
                    for label, images, accuracy in _by_class(verdicts[:size], labels):
                        lines.append((*run, score_key(board, column), label, names[label], images, accuracy))
    return pd.DataFrame(lines, columns=COLUMNS)


def score_key(board: Board, column: str) -> str:
    """Return the name that `api.runs` gives a column of this leaderboard, such as pgd20_last."""
    return column_key(column) + board.view.removeprefix("leaderboard").replace("-", "_")


def _verdicts(board: Board, result: Result, ranked: Result) -> dict[str, str]:
    """Return the run's 0 or 1 for each image, by column. The worst case is that of `ranked`, as the ranking has it."""
    verdicts = {name: result.outcomes(name) for name in (CLEAN, *board.attacks)} | {WORST: ranked.outcomes(WORST)}
    return {column: outcomes for column, outcomes in verdicts.items() if outcomes}


def _by_class(verdicts: str, labels: np.ndarray) -> list[tuple[int, int, float]]:
    """Return each label that occurs among the first images, with its number of images and its accuracy in percent."""
    scored = labels[: len(verdicts)]
    images = np.bincount(scored)
    right = np.bincount(scored, weights=[verdict == "1" for verdict in verdicts])
    return [(label, int(images[label]), 100 * right[label] / images[label]) for label in np.unique(scored).tolist()]
