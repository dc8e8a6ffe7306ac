"""Adding a model that was trained elsewhere to a leaderboard, scored exactly as the rows that are there."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from bench.core.errors import BadInput
from bench.evaluation.external.named_model import EvalSetup
from bench.evaluation.external.rows import external_spec
from bench.launch.prepare import supersede_replaced_rows
from bench.models.checkpoints.loader import LoadedModel
from bench.records.columns import CLEAN, column_title
from bench.records.damage import move_damaged_files
from bench.records.run_folder import RunFolder, run_paths
from bench.records.scores import Measurement, Score
from bench.records.specs import Spec
from bench.reporting.leaderboard.board import Board
from bench.reporting.leaderboard.collect import collect
from bench.reporting.leaderboard.write import refresh


@dataclass(frozen=True)
class AddTo:
    """The leaderboard that `--add-to` names."""

    experiment_dir: Path
    board: Board

    @classmethod
    def open(cls, experiment_dir: Path) -> "AddTo":
        """Read the main leaderboard in an experiment's folder, or raise BadInput if it has none."""
        if (experiment_dir / "runs").is_dir():
            for board in collect([experiment_dir], warn=lambda _: None):
                if board.view == "leaderboard":
                    return cls(experiment_dir, board)
        raise BadInput(
            f"{experiment_dir} has no leaderboard: --add-to takes a protocol's folder, such as results/cifar10"
        )

    def measurements(self, setup: EvalSetup, asked: Sequence[Measurement] | None) -> list[Measurement]:
        """Return the leaderboard's own measurements for the attacks in `asked`, or else all that need no file."""
        board = self.board
        if setup.dataset.info.fingerprint != board.spec.data.fingerprint:
            raise BadInput(f"{setup.source.path} is not the data of {board.name}: check --data and --dataset")
        if setup.threat != board.columns[CLEAN].threat:
            raise BadInput(f"{board.name} is scored at another eps or norm: leave out --eps and --norm")
        if asked is None:
            return [measurement for measurement in board.columns.values() if measurement.code is None]
        for each in asked:
            if each.name not in board.columns or board.columns[each.name].code != each.code:
                raise BadInput(f"{board.name} has no column {column_title(each.name)}: leave it out of --attacks")
        return [board.columns[each.name] for each in asked]

    def find_row(self, loaded: LoadedModel, title: str, setup: EvalSetup) -> tuple[Spec, dict[str, Score]]:
        """Return the spec of the model's row, and the scores that are already stored for it, by name."""
        spec = external_spec(loaded, title, self.board.spec, self._folder, setup.dataset)
        run = self._folder(spec)
        move_damaged_files(run)
        return spec, {name: score for name, column in self.board.columns.items() if (score := run.score(column))}

    def save_row(self, spec: Spec, scores: Mapping[str, Score]) -> None:
        """Save the scores that the row lacks, and rewrite the experiment's leaderboards."""
        supersede_replaced_rows(self.experiment_dir, [spec])
        run = self._folder(spec)
        spec.write(run.spec_file)
        columns = [self.board.columns[name] for name in scores]
        for column in run.unscored(columns):
            run.save_score(scores[column.name])
        run.request(columns)
        refresh(self.experiment_dir.absolute(), figures=True)

    def _folder(self, spec: Spec) -> RunFolder:
        return RunFolder(run_paths(self.experiment_dir).get(spec.id) or RunFolder.of(spec, self.experiment_dir).path)
