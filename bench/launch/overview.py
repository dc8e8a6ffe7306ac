"""The state of many runs, as `status` lists them."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from bench.launch.status import State, state_without_accounting, with_accounting
from bench.records.damage import damaged_files, needs_training_again
from bench.records.differences import shared_settings, told_apart
from bench.records.run_folder import RunFolder
from bench.records.storage import Unreadable


def overview(runs: Sequence[RunFolder]) -> dict[Path, list[tuple[str, State]]]:
    """Return each run's label and state, by table and in the order of a leaderboard."""
    states = with_accounting({run: _damage(run) or state_without_accounting(run) for run in runs})
    tables: dict[Path, list[tuple[str, State]]] = {run.table: [] for run in runs}
    for run in sorted(runs, key=_place):
        tables[run.table].append((_place(run)[-1], _with_collapse(run, states[run])))
    return tables


def swept_settings(runs: Sequence[RunFolder]) -> dict[Path, str]:
    """Return what sets each table apart from others of its protocol, in brackets after a space, or else nothing."""
    settings = {}
    for run in runs:
        if run.table.name not in settings:
            with suppress(Unreadable):
                settings[run.table.name] = shared_settings(run.spec)
    apart = {name: f" ({words})" for name, words in told_apart(settings).items() if words}
    return {run.table: apart.get(run.table.name, "") for run in runs}


def _with_collapse(run: RunFolder, state: State) -> State:
    """Return the state, with a word on any collapse if training is over. Until then, the state tells of it."""
    training = None if state.name == "damaged" else run.training()
    if not training or not (epoch := run.spec.row.collapse_epoch(training.history)):
        return state
    stopped = f", and was stopped after epoch {training.history[-1].epoch}" if training.stopped_early else ""
    return replace(state, detail=f"{state.detail}; COLLAPSED at epoch {epoch}{stopped}".removeprefix("; "))


def _damage(run: RunFolder) -> State | None:
    damaged = damaged_files(run)
    if not damaged:
        return None
    names = ", ".join(file.relative_to(run.path).as_posix() for file in damaged)
    cure = "trains the run again" if needs_training_again(run, damaged) else "makes it again"
    return State("damaged", f"{names}: the launch command {cure}")


def _place(run: RunFolder) -> tuple[tuple[int, ...], str, int, str]:
    """Return what to sort the run by, with its label last."""
    try:
        spec = run.spec
    except Unreadable:
        return (), "", 0, run.path.name
    return spec.row.order, spec.row.name, spec.seed, spec.label
