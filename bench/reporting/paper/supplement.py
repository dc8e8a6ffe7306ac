"""An anonymous archive from which a reviewer can rebuild a paper's tables, or retrain all of its runs."""

import json
import os
import re
import shlex
import zipfile
from collections.abc import Sequence
from dataclasses import replace
from importlib.metadata import entry_points, requires, version
from pathlib import Path
from tempfile import TemporaryDirectory

from bench.core.errors import BadInput
from bench.core.files import atomic_write
from bench.core.snapshot import snapshot
from bench.plugins.registry import ENTRY_POINT_GROUP
from bench.records.run_folder import RunFolder, timing_file
from bench.records.scores import Request
from bench.records.storage import Record
from bench.reporting.leaderboard.board import Board, Result
from bench.reporting.leaderboard.collect import Run
from bench.reporting.paper.anonymity import find_identifying_text
from bench.reporting.paper.appendices import Appendix
from bench.reporting.paper.commands import CommandWriter, run_commands, speed_commands
from bench.reporting.paper.finder import PINS, pin_name
from bench.reporting.paper.queries import QueryResult
from bench.reporting.paper.result_index import ResultIndex, files_of
from bench.reporting.paper.tuning import distinct_searches
from bench.reporting.paper.tuning_table import range_records, trial_records
from bench.reporting.render.formats import csv

TOP = "supplement"
RETRAINED = Path("retrained")
# A second copy of the records of external checkpoints, which cannot be retrained.
EXTERNAL = Path("external")
# Trials stay out of `results`, where they could be taken for the paper's runs.
TUNING = Path("tuning")
MAX_LISTED = 10
README = """\
# Supplement

This folder holds the records of the {runs} runs behind the paper, the code and the protocols that made them, and
fatbench, the harness that ran them (`bench/` and `methods/`). Type all commands in this folder.

    pip install -r requirements.txt
    sh rebuild.sh

That rebuilds every table and figure from the records in `results/`. It needs no data and no GPU.

    sh retrain.sh

That trains and scores all runs again, into `retrained/`, and builds the paper's tables from those. Data sets go in
`data/`, where the standard ones are downloaded. Any files of data or of starting weights that a protocol names are not
included: name their folder with `--data DIR`. Other flags, such as `--cluster FILE`, are passed on to each launch. If
the new runs' times do not compare, the methods are also timed side by side, on the machine that runs the script.
It copies any appendix as it is, and repeats no tuning; if there was any, `tuning/` has its trials.

`requirements.txt` has the versions that built the tables. The runs were trained and scored with:

{versions}
"""
TUNING_README = """\
# Tuning

`ranges.csv` has the searched ranges and the chosen values. `trials.csv` has every trial with its settings, its score in
percent and the ID of its run. A masked trial failed the masking test, so its score includes Square. The folders here
hold the records of {found} of those {trials} runs, as `runs/trial-ID`.

`retrain.sh` uses the chosen values, which the protocols hold. The trials were made by:

{commands}
"""
# Every command needs --data, but only a launch takes the other flags.
FIND_DATA_FLAG = """\
data=data
previous=
for word in "$@"; do
    if [ "$previous" = --data ]; then data=$word; fi
    case $word in --data=*) data=${word#--data=} ;; esac
    previous=$word
done"""


def write_supplement(
    index: ResultIndex, query_results: Sequence[QueryResult], appendices: Sequence[Appendix], file: Path
) -> None:
    """Write the archive, or raise BadInput if anything in it may identify an author."""
    config = index.config
    own = [config.file.resolve(), *files_of(index.plugins), *(path for each in query_results for path in each.files)]
    own += [path for appendix in appendices for path in appendix.files]
    root = Path(os.path.commonpath([path.parent for path in own]))
    files = {path.relative_to(root).as_posix(): path.read_bytes() for path in own}
    runs = {
        run.folder: run for each in query_results for board_row in each.present.values() for run in board_row.results
    }
    generated = _records(query_results) | _tuning(index, query_results) | _scripts(index, query_results, root)
    generated["README.md"] = README.format(runs=len(runs), versions=_versions(list(runs.values()))).encode()
    generated["requirements.txt"] = _requirements().encode()

    paper = config.file.resolve().relative_to(root).as_posix()
    files[paper] = _without_private_words(files[paper])
    harness = _harness()
    # A method may have been put among the packaged ones.
    used = {f"methods/{path.name}" for path in index.method_files(query_results)} & harness.keys()
    checked = files | generated | {name: harness[name] for name in sorted(used)}
    # The compressed bytes of a figure would match by chance.
    texts = {name: "" if name.endswith(".pdf") else each.decode(errors="replace") for name, each in checked.items()}
    if found := list(find_identifying_text(texts, config.common.private, config.common.harmless)):
        listed = "".join(f"\n  {line}" for line in found[:MAX_LISTED])
        raise BadInput(
            f"the supplement is not written, since it would not be anonymous:{listed}\nRemove these, and make paths "
            f"relative. Editing a comment retrains nothing. Text that names nobody goes in `harmless` in {paper}."
        )
    _write_archive(file, harness | files | generated)


def _without_private_words(paper: bytes) -> bytes:
    """Return the paper's file without its `private` words, which are the very ones that must not be in it."""
    return re.sub(rb"""(?m)^(?:\xef\xbb\xbf)?[ \t]*private\s*=\s*(?:\[[^]]*\]|["'].*).*\n""", b"", paper)


def _records(query_results: Sequence[QueryResult]) -> dict[str, bytes]:
    """Return the records that the results were read from, as one results folder even if they come from several."""
    records: dict[Path, Record | None] = {}
    pins = {}
    for result in query_results:
        if board := result.board:
            pins[pin_name(result.query)] = board.spec.table_id
            records[timing_file(Path("results", board.folder))] = board.timing
            for run in (run for board_row in board.rows for run in board_row.results):
                records |= _run_records(run, board, Path("results"))
                if run.spec.external:
                    records |= _run_records(run, board, EXTERNAL)
    files = {path.as_posix(): record.text().encode() for path, record in records.items() if record}
    return files | {f"results/{PINS}": json.dumps(pins, indent=1).encode()}


def _run_records(run: Result, board: Board, results: Path) -> dict[Path, Record | None]:
    folder = RunFolder(results / board.folder / "runs" / run.folder.path.name)
    measurements = [each for name, each in board.columns.items() if name in run.scores]
    return {
        folder.spec_file: run.spec,
        folder.training_file: run.training,
        folder.request_file(board.view): Request(time=0, measurements=measurements),
        **{folder.own_score_file(score.measurement): score for score in run.scores.values()},
    }


def _tuning(index: ResultIndex, query_results: Sequence[QueryResult]) -> dict[str, bytes]:
    """Return the CSV files of all searches, and the records of those of their trials that are in the results."""
    if not (searches := distinct_searches(query_results)):
        return {}
    ids = {trial.run for search in searches for trial in search.tuned.trials}
    runs = index.finder.runs_with(ids)
    commands = dict.fromkeys(f"    {search.tuned.budget.command}" for search in searches)
    texts = {
        TUNING / "README.md": TUNING_README.format(found=len(runs), trials=len(ids), commands="\n".join(commands)),
        TUNING / "ranges.csv": csv(range_records(searches)),
        TUNING / "trials.csv": csv(trial_records(searches)),
    }
    texts |= {path: record.text() for run in runs for path, record in _trial_records(run).items() if record}
    return {path.as_posix(): text.encode() for path, text in texts.items()}


def _trial_records(run: Run) -> dict[Path, Record | None]:
    folder = RunFolder(TUNING / run.folder.experiment_dir.name / "runs" / f"trial-{run.spec.id}")
    return {
        folder.spec_file: run.spec,
        folder.training_file: run.training,
        folder.failure_file: run.failure,
        **{folder.request_file(view): each.model_copy(update={"time": 0.0}) for view, each in run.requests.items()},
        **{folder.own_score_file(measurement): score for measurement, score in run.scores.items()},
    }


def _scripts(index: ResultIndex, query_results: Sequence[QueryResult], root: Path) -> dict[str, bytes]:
    config = index.config
    writer = CommandWriter(root, config.folder, index.plugin_files, RETRAINED, Path("data"))
    launches = [replace(launch, results_dirs=()) for result in query_results for launch in result.launches]
    rebuild = f"python -m bench.paper {shlex.quote(str(config.file.resolve().relative_to(root)))}"
    build = f'{rebuild} --results {RETRAINED} {EXTERNAL} --out {RETRAINED}/generated --data "$data"'
    retrain = [FIND_DATA_FLAG, *(f'{command} --wait "$@"' for command in run_commands(launches, writer))]
    if timings := speed_commands([result for result in query_results if result.shows_times], writer):
        retrain += [f"if {build}; then exit; fi", *(f'{command} --data "$data"' for command in timings)]
    retrain.append(build)
    scripts = {"rebuild.sh": [rebuild], "retrain.sh": retrain}
    return {name: "\n".join(["#!/bin/sh", "set -e", *lines, ""]).encode() for name, lines in scripts.items()}


def _versions(runs: Sequence[Result]) -> str:
    """Return a Markdown list of the versions of each package that had a part in the runs."""
    used: dict[str, set[str]] = {}
    for run in runs:
        for record in filter(None, [run.training, *run.scores.values()]):
            for package, number in record.versions.items():
                used.setdefault(package, set()).add(number)
    used.pop("harness", None)
    return "\n".join(f"- {package} {', '.join(sorted(numbers))}" for package, numbers in sorted(used.items()))


def _requirements() -> str:
    needed = [re.split(r"[^\w-]", line)[0] for line in requires("fatbench") or [] if "extra ==" not in line]
    needed += [point.dist.name for point in entry_points(group=ENTRY_POINT_GROUP) if point.dist]
    # A local part, as in +cu130, names a build that PyPI does not have.
    return "".join(f"{name}=={version(name).partition('+')[0]}\n" for name in needed)


def _harness() -> dict[str, bytes]:
    with TemporaryDirectory() as temporary:
        folder = Path(temporary)
        snapshot(folder)
        return {file.relative_to(folder).as_posix(): file.read_bytes() for file in folder.rglob("*") if file.is_file()}


def _write_archive(file: Path, contents: dict[str, bytes]) -> None:
    with atomic_write(file, durable=False) as target, zipfile.ZipFile(target, "w") as archive:
        for name in sorted(contents):
            # With no date and no owner, which would hint at a time zone and a name.
            member = zipfile.ZipInfo(f"{TOP}/{name}")
            member.external_attr = 0o644 << 16
            archive.writestr(member, contents[name], zipfile.ZIP_DEFLATED)
