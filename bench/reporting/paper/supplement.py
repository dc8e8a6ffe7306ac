"""One archive from which a reviewer can rebuild a paper's tables, or retrain all of its runs."""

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
from bench.reporting.paper.anonymity import giveaways
from bench.reporting.paper.commands import Shell, run_commands, speed_commands
from bench.reporting.paper.finder import PINS, pin_name
from bench.reporting.paper.queries import QueryResult
from bench.reporting.paper.result_index import ResultIndex, files_of

TOP = "supplement"
RETRAINED = Path("retrained")
# A second copy of the records of foreign checkpoints, which cannot be retrained.
EXTERNAL = Path("external")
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
included. Flags such as `--cluster FILE` are passed on to each launch.

`requirements.txt` has the versions that built the tables. The runs were trained and scored with:

{versions}
"""


def write_supplement(evidence: ResultIndex, answers: Sequence[QueryResult], file: Path) -> None:
    """Write the archive, or raise BadInput if anything in it may give an author away."""
    outline = evidence.outline
    own = [outline.file.resolve(), *files_of(evidence.plugins), *(path for each in answers for path in each.files)]
    root = Path(os.path.commonpath([path.parent for path in own]))
    files = {path.relative_to(root).as_posix(): path.read_bytes() for path in own}
    results = {result.folder: result for each in answers for entry in each.present.values() for result in entry.results}
    made = _records(answers) | _scripts(evidence, answers, root)
    made["README.md"] = README.format(runs=len(results), versions=_versions(list(results.values()))).encode()
    made["requirements.txt"] = _requirements().encode()

    paper = outline.file.resolve().relative_to(root).as_posix()
    files[paper] = _without_private_words(files[paper])
    harness = _harness()
    # A method may have been put among the packaged ones.
    used = {f"methods/{path.name}" for path in evidence.method_files(answers)} & harness.keys()
    checked = files | made | {name: harness[name] for name in sorted(used)}
    texts = {name: content.decode(errors="replace") for name, content in checked.items()}
    if found := list(giveaways(texts, outline.common.private, outline.common.harmless)):
        listed = "".join(f"\n  {line}" for line in found[:MAX_LISTED])
        raise BadInput(
            f"the supplement is not written, since it would not be anonymous:{listed}\nRemove these, and make paths "
            f"relative. Editing a comment retrains nothing. Text that names nobody goes in `harmless` in {paper}."
        )
    _write_archive(file, harness | files | made)


def _without_private_words(paper: bytes) -> bytes:
    """Return the paper's file without its `private` words, which are the very ones that must not be in it."""
    return re.sub(rb"""(?m)^(?:\xef\xbb\xbf)?[ \t]*private\s*=\s*(?:\[[^]]*\]|["'].*).*\n""", b"", paper)


def _records(answers: Sequence[QueryResult]) -> dict[str, bytes]:
    """Return the records that the answers were read from, as one results folder even if they come from several."""
    records: dict[Path, Record | None] = {}
    pins = {}
    for answer in answers:
        if board := answer.board:
            pins[pin_name(answer.question)] = board.spec.table_id
            records[timing_file(Path("results", board.folder))] = board.timing
            for result in (result for entry in board.entries for result in entry.results):
                records |= _run_records(result, board, Path("results"))
                if result.spec.external:
                    records |= _run_records(result, board, EXTERNAL)
    files = {path.as_posix(): record.text().encode() for path, record in records.items() if record}
    return files | {f"results/{PINS}": json.dumps(pins, indent=1).encode()}


def _run_records(result: Result, board: Board, results: Path) -> dict[Path, Record | None]:
    run = RunFolder(results / board.folder / "runs" / result.folder.path.name)
    measurements = [each for name, each in board.columns.items() if name in result.scores]
    return {
        run.spec_file: result.spec,
        run.training_file: result.training,
        run.request_file(board.view): Request(time=0, measurements=measurements),
        **{run.own_score_file(score.measurement): score for score in result.scores.values()},
    }


def _scripts(evidence: ResultIndex, answers: Sequence[QueryResult], root: Path) -> dict[str, bytes]:
    outline = evidence.outline
    shell = Shell(root, outline.folder, evidence.plugin_files, RETRAINED, Path("data"))
    launches = [replace(launch, homes=()) for answer in answers for launch in answer.launches]
    rebuild = f"python -m bench.paper {shlex.quote(str(outline.file.resolve().relative_to(root)))}"
    retrain = [
        *(f'{command} --wait "$@"' for command in run_commands(launches, shell)),
        *speed_commands([answer for answer in answers if answer.shows_times], shell),
        f"{rebuild} --results {RETRAINED} {EXTERNAL} --out {RETRAINED}/generated",
    ]
    scripts = {"rebuild.sh": [rebuild], "retrain.sh": retrain}
    return {name: "\n".join(["#!/bin/sh", "set -e", *lines, ""]).encode() for name, lines in scripts.items()}


def _versions(results: Sequence[Result]) -> str:
    """Return a Markdown list of the versions of each package that had a part in the runs."""
    used: dict[str, set[str]] = {}
    for result in results:
        for record in filter(None, [result.training, *result.scores.values()]):
            for package, number in record.versions.items():
                used.setdefault(package, set()).add(number)
    used.pop("harness", None)
    return "\n".join(f"- {package} {', '.join(sorted(numbers))}" for package, numbers in sorted(used.items()))


def _requirements() -> str:
    needed = [re.split(r"[^\w-]", line)[0] for line in requires("fatbench") or [] if "extra ==" not in line]
    needed += [entry.dist.name for entry in entry_points(group=ENTRY_POINT_GROUP) if entry.dist]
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
            entry = zipfile.ZipInfo(f"{TOP}/{name}")
            entry.external_attr = 0o644 << 16
            archive.writestr(entry, contents[name], zipfile.ZIP_DEFLATED)
