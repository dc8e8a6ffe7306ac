"""Adding a model that was trained elsewhere to a leaderboard, scored exactly as the rows that are there."""

import hashlib
from collections.abc import Mapping, Sequence
from pathlib import Path

from bench.core.errors import BadInput
from bench.evaluation.external.loaded_model import LoadedModel
from bench.planning.list_plan import external_spec
from bench.records.columns import CLEAN, column_title
from bench.records.run_folder import RunFolder, run_paths
from bench.records.scores import Measurement, Score
from bench.reporting.leaderboard.board import Board
from bench.reporting.leaderboard.collect import collect
from bench.reporting.leaderboard.write import refresh


def open_board(table: Path) -> Board:
    """Return the main leaderboard in `table`, a protocol's folder. Raise BadInput if it has none."""
    if (table / "runs").is_dir():
        for board in collect([table], warn=lambda _: None):
            if board.view == "leaderboard":
                return board
    raise BadInput(f"{table} has no leaderboard: --add-to takes a protocol's folder, such as results/cifar10")


def board_measurements(board: Board, subject: LoadedModel, asked: Sequence[Measurement] | None) -> list[Measurement]:
    """Return the board's own measurements for the attacks in `asked`, or if that is None, all that need no file.

    Raise BadInput if the subject's data or eps is not the board's, or if the board lacks an attack that was asked for.
    """
    if subject.dataset.facts.fingerprint != board.spec.data.fingerprint:
        raise BadInput(f"{subject.source.path} is not the data of {board.name}: check --data and --dataset")
    if subject.threat != board.columns[CLEAN].threat:
        raise BadInput(f"{board.name} is scored at another eps or norm: leave out --eps and --norm")
    if asked is None:
        return [measurement for measurement in board.columns.values() if measurement.code is None]
    for measurement in asked:
        if measurement.name not in board.columns or board.columns[measurement.name].code != measurement.code:
            raise BadInput(f"{board.name} has no column {column_title(measurement.name)}: leave it out of --attacks")
    return [board.columns[measurement.name] for measurement in asked]


def add_row(table: Path, board: Board, subject: LoadedModel, title: str, scores: Mapping[str, Score]) -> None:
    """Save the scores as a run in `table`, the board's protocol folder, and rewrite the leaderboards there."""
    content = hashlib.sha256()
    for tensor in (*subject.model.parameters(), *subject.model.buffers()):
        content.update(tensor.detach().cpu().double().numpy().tobytes())
    spec = external_spec(board.spec, title, subject.architecture, content.hexdigest()[:16])
    run = RunFolder(run_paths(table).get(spec.id) or RunFolder.of(spec, table).path)
    if run.spec_file.exists() and run.spec.row.source != spec.row.source:
        run.supersede()  # the same weights in another network, whose scores must not stay in the row
        run = RunFolder.of(spec, table)
    spec.write(run.spec_file)
    for score in scores.values():
        run.save_score(score)
    run.request([board.columns[name] for name in scores])
    refresh(table.absolute(), figures=True)
