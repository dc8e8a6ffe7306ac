"""Going on with what the first release stored under the hash of a user's main file alone.

Such work keeps that hash for as long as the other files stay as they were when this release first saw them.
"""

from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path

from bench.common.hashing import Hashes, digest
from bench.schema.records import Adopted
from bench.schema.scores import Measurement, Score
from bench.schema.storage import Unreadable
from bench.store.runs import adopted_file, find_runs
from bench.usercode.loading import UserFunction


def stored_hash(hashes: Hashes, table: Path, is_in_use: Callable[[], bool]) -> str:
    """Return the hash under which `table` knows the code. `is_in_use` says whether the release used the main one."""
    adopted = adopted_in(table).get(hashes.main)
    if adopted is None:
        keeps_main = hashes.main != hashes.whole and is_in_use()
        return hashes.main if keeps_main else hashes.whole
    if adopted == hashes.whole:
        return hashes.main
    return digest([hashes.whole]) if hashes.whole == hashes.main else hashes.whole


def as_stored(measurements: list[Measurement], files: Mapping[str, UserFunction], table: Path) -> list[Measurement]:
    """Return the measurements, with each attack in the user's `files` under the hash that `table` knows it by."""
    stored = []
    for measurement in measurements:
        if function := files.get(measurement.name):
            hashes = function.code.hashes
            code = stored_hash(hashes, table, partial(_has_scored_with, table, hashes.main))
            measurement = measurement.model_copy(update={"code": code})
        stored.append(measurement)
    return stored


def adopted_in(table: Path) -> dict[str, str]:
    """Return the whole hash that each main one stands for in the table."""
    with suppress(Unreadable):
        if record := Adopted.read(adopted_file(table)):
            return record.wholes
    return {}


def has_trained_with(table: Path, code: str) -> bool:
    """Return whether a run of the table was begun with a method that has this hash."""
    for run in find_runs(table):
        with suppress(Unreadable):
            if code in (record.code for record in (run.training(), run.progress(), run.submitted()) if record):
                return True
    return False


def _has_scored_with(table: Path, code: str) -> bool:
    """Return whether a run of the table was asked for a score by an attack that has this hash."""
    for run in find_runs(table):
        with suppress(Unreadable):
            scores = filter(None, map(Score.read, run.path.glob("scores/*.py_*.json")))
            if code in (m.code for m in (*run.requested(), *(score.measurement for score in scores))):
                return True
    return False
