"""The results folders, checkpoints and papers on which commands are timed. All are copies of one short run."""

import json
import shutil
from dataclasses import dataclass
from pathlib import Path

import safetensors.torch

from bench.core.errors import BadInput
from bench.launch.launcher import Options, launch
from bench.launch.prepare import prepare
from bench.planning.planner import Plan, make_plan
from bench.records.run_folder import RunFolder

PROTOCOL = "digits"
MODEL = "digits-cnn"
ROW = "n-fgsm"
SETTINGS: dict[str, object] = {"train.epochs": 1, "eval.attacks": "pgd10"}
ASSIGNMENTS = [f"{key}={value}" for key, value in SETTINGS.items()]
FIGURE_ROWS = 8  # the most that a paper's figure takes


@dataclass(frozen=True)
class Inputs:
    """A finished launch of `grid`, a paper that shows it, and a list of checkpoints."""

    grid: str
    seeds: int
    results: Path
    runs: int
    paper: Path
    checkpoints: list[Path]
    checkpoint_list: Path


def trained_run(folder: Path) -> RunFolder:
    """Train and score the run that all inputs are made from."""
    plan = make_plan(PROTOCOL, ROW, assignments=ASSIGNMENTS, results=folder)
    if launch([plan], Options(figures=False, show=False)):
        raise BadInput("a run on the digits failed, so no command can be timed: run bench.doctor")
    return plan.folder(plan.specs[0])


def make_inputs(folder: Path, original: RunFolder, grid: str, seeds: int, checkpoints: int) -> Inputs:
    """Write into `folder` the inputs for a grid with this many seeds, and for a list of this many checkpoints."""
    results = folder / "results"
    plan = make_plan(PROTOCOL, grid, assignments=[*ASSIGNMENTS, f"seeds={list(range(seeds))}"], results=results)
    _finish_with_copies(plan, original)
    launch([plan], Options(show=False))  # which writes the tables and figures, as the first launch would have
    paper = folder / "paper.toml"
    paper.write_text(_paper(plan, seeds))
    files = [folder / f"model{number}.safetensors" for number in range(checkpoints)]
    _save_distinct_weights(original, files)
    listed = folder / "list.toml"
    # Without a stated standardisation, weights that have hardly been trained may be refused.
    entry = f'[[checkpoint]]\nfile = "*.safetensors"\nmodel = "{MODEL}"\nmean = 0\nstd = 1\n'
    listed.write_text(_protocol_keys() + entry)
    return Inputs(grid, seeds, results, len(plan.specs), paper, files, listed)


def _finish_with_copies(plan: Plan, original: RunFolder) -> None:
    training = original.training()
    assert training
    for task in prepare(plan, redo=False):
        training.model_copy(update={"code": task.code}).write(task.folder.training_file)
        shutil.copytree(original.path / "scores", task.run / "scores")
        for file in original.weights_files:
            shutil.copy(file, task.run)


def _save_distinct_weights(original: RunFolder, files: list[Path]) -> None:
    """A list refuses two checkpoints with the same weights, so each is scaled a little."""
    weights = safetensors.torch.load_file(original.weights_file("best"))
    for number, file in enumerate(files):
        scale = 1 + number / 1000
        scaled = {name: scale * value if value.is_floating_point() else value for name, value in weights.items()}
        safetensors.torch.save_file(scaled, file)


def _protocol_keys() -> str:
    settings = ", ".join(f"{key} = {json.dumps(value)}" for key, value in SETTINGS.items())
    return f'protocol = "{PROTOCOL}"\nset = {{ {settings} }}\n'


def _paper(plan: Plan, seeds: int) -> str:
    """Return a paper's file with one table of all rows, and one figure."""
    rows = [spec.row.name for spec in plan.rows]
    return (
        f"seeds = {list(range(seeds))}\n"
        f"[experiments.digits]\n{_protocol_keys()}"
        f'[tables.main]\nrows = {json.dumps(rows)}\ncolumns = ["sa", "pgd10", "cost"]\n'
        f'[figures.curves]\nkind = "curves"\nrows = {json.dumps(rows[:FIGURE_ROWS])}\n'
    )
