"""The shell commands that make a paper's missing runs, grouped into as few as possible."""

import os
import shlex
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from bench.core.formatting import format_for_set_flag
from bench.records.columns import DIAGNOSTICS, column_order
from bench.reporting.paper.queries import Launch, QueryResult


@dataclass(frozen=True)
class CommandWriter:
    """Formats commands that are to be run in `folder`. Paths in the paper's folder are made relative to it."""

    folder: Path
    paper_folder: Path
    plugins: Sequence[Path]
    results: Path  # for a launch that has no runs yet
    data: Path

    def command(self, name: str, launch: Launch, rows: Iterable[str], more: Iterable[str]) -> str:
        """Return one command for some rows, under the protocol of `launch`."""
        words = ["python", "-m", f"bench.{name}", "--protocol", launch.protocol]
        words += [word for plugin in self.plugins for word in ("--plugin", str(plugin))]
        words += ["--grid", ",".join(rows)]
        words += [word for assignment in launch.assignments for word in ("--set", assignment)]
        start = os.path.relpath(self.paper_folder, self.folder)
        prefix = "" if start == "." else f"{start}{os.sep}"
        words = [word.replace(f"{self.paper_folder}{os.sep}", prefix) for word in [*words, *more]]
        folders = {"results": next(filter(None, launch.results_dirs), self.results), "data": self.data}
        for flag, folder in folders.items():
            if folder != Path(flag):
                words += [f"--{flag}", str(folder)]
        return shlex.join(words)


def run_commands(launches: Iterable[Launch], writer: CommandWriter) -> list[str]:
    """Return the commands that train and score these launches. A row is scored only in the columns that show it."""
    scores: dict[Launch, frozenset[str]] = {}
    for launch in launches:
        runs = replace(launch, scores=frozenset(), is_done=False)
        scores[runs] = scores.get(runs, frozenset()) | launch.scores
    rows: dict[Launch, list[str]] = {}
    for runs, columns in scores.items():
        rows.setdefault(replace(runs, row="", scores=columns), []).append(runs.row)
    values: dict[tuple[Launch, str, tuple[str, ...]], list[str]] = {}
    for launch, names in rows.items():
        key, value = launch.swept or ("", "")
        values.setdefault((replace(launch, swept=None), key, tuple(names)), []).append(value)

    commands = []
    for (launch, key, grid), swept in values.items():
        more = ["--seeds", format_for_set_flag(launch.seeds), *_scoring_flags(launch.scores)]
        if key:
            more += ["--sweep", f"{key}={format_for_set_flag(swept)}"]
        if launch.is_outdated:
            more.append("--redo")
        commands.append(writer.command("run", launch, grid, more))
    return commands


def speed_commands(query_results: Iterable[QueryResult], writer: CommandWriter) -> list[str]:
    """Return the commands that time the rows of each result side by side."""
    rows: dict[Launch, dict[str, None]] = {}
    for launch in (launch for result in query_results for launch in result.launches):
        experiment = Launch(launch.protocol, launch.assignments, launch.swept)
        rows.setdefault(experiment, {})[launch.row] = None
    return [writer.command("speed", experiment, names, []) for experiment, names in rows.items()]


def _scoring_flags(scores: frozenset[str]) -> list[str]:
    ordered = sorted(scores, key=column_order)
    attacks = [name for name in ordered if name not in DIAGNOSTICS]
    flags = ["--set", f"eval.attacks={format_for_set_flag(attacks or None)}"]
    if diagnostics := [name for name in ordered if name in DIAGNOSTICS]:
        flags += ["--set", f"eval.diagnostics={format_for_set_flag(diagnostics)}"]
    return flags
