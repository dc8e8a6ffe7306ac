"""Finding damaged files, from a copy that was cut short for instance, so that their work is done again."""

from collections.abc import Iterator
from pathlib import Path

from bench.common.console import say
from bench.schema.records import Outcome, Score
from bench.schema.storage import Record, Unreadable
from bench.store.runs import RunFolder

SCORING_RECORDS: dict[str, type[Record]] = {
    "scores/[!.]*.json": Score,
    "shards/*/[!.]*.json": Outcome,
    "stages/[!.]*.json": Outcome,
}


def set_aside_damaged_scores(run: RunFolder) -> None:
    """Rename each damaged score, shard or stage, and say so."""
    for file in _unreadable(run, SCORING_RECORDS):
        _set_aside(file)


def _unreadable(run: RunFolder, records: dict[str, type[Record]]) -> Iterator[Path]:
    for pattern, kind in records.items():
        for file in sorted(run.path.glob(pattern)):
            try:
                kind.read(file)
            except Unreadable:
                yield file


def _set_aside(file: Path) -> None:
    say(f"warning: {file} is damaged: it is set aside and made again")
    file.replace(file.with_suffix(".damaged"))
