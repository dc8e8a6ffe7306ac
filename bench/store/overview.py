"""The state of many runs, as `status` lists them."""

from collections.abc import Sequence
from pathlib import Path

from bench.schema.storage import Unreadable
from bench.store.damage import damaged_files, needs_training_again
from bench.store.runs import RunFolder
from bench.store.state import State, state_without_accounting, with_accounting


def overview(runs: Sequence[RunFolder]) -> dict[Path, list[tuple[str, State]]]:
    """Return each run's label and state, by table and in the order of a leaderboard."""
    states = with_accounting({run: _damage(run) or state_without_accounting(run) for run in runs})
    tables: dict[Path, list[tuple[str, State]]] = {run.table: [] for run in runs}
    for run in sorted(runs, key=_place):
        tables[run.table].append((_place(run)[-1], states[run]))
    return tables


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
