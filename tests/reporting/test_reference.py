"""The committed results, and the figures that the README and the manual quote from them."""

import json
import re
import shutil
import statistics
import tarfile

import pytest

from bench.records.published import PUBLICATIONS
from bench.reporting.leaderboard.write import read
from tests.support import ROOT

REFERENCE = ROOT / "results" / "reference"
MAX_BYTES = 10_000_000
RECORD = re.compile(r"runs/[^/]+/(spec|train|failure|history|(requests|scores)/[^/]+)\.json")
FAST = "cifar10-fast"
FULL = "qub-cifar10-127a379c"
SMALL = "qub-cifar10-small"


@pytest.fixture(scope="module")
def boards(reference):
    return {board.name: board for board in read([reference])}


def tables_in(folder):
    return {path.relative_to(folder) for path in [*folder.glob("*/leaderboard*.md"), folder / "index.md"]}


def table_lines(page, start):
    lines = (ROOT / page).read_text("utf-8").splitlines()
    return [line.strip("| ").split(" | ") for line in lines if re.match(rf"\| {start}", line)]


def test_every_committed_table_is_what_its_records_give(cli, tmp_path, reference):
    status, _, err = cli("report", "--results", reference, "--out", tmp_path)
    assert (status, "warning" in err) == (0, False)
    assert tables_in(REFERENCE) == tables_in(tmp_path)
    assert len(tables_in(REFERENCE)) > 1
    for table in tables_in(REFERENCE):
        assert (tmp_path / table).read_text("utf-8") == (REFERENCE / table).read_text("utf-8"), table


@pytest.mark.parametrize("name", [FAST, FULL, SMALL])
def test_qub_s_changes_are_what_their_records_give(cli, tmp_path, reference, name):
    assert cli("analyze", "qub", reference / name, "--attack", "margin", "--out", tmp_path).status == 0
    assert (tmp_path / "qub.md").read_text("utf-8") == (REFERENCE / name / "qub.md").read_text("utf-8")


@pytest.mark.parametrize(("name", "rows", "seeds"), [(FAST, 3, 1), (FULL, 2, 1), (SMALL, 31, 3), ("mnist", 4, 1)])
def test_the_grids_are_complete(boards, name, rows, seeds):
    board = boards[name]
    assert len(board.rows) == rows
    assert {len(board.scores(column)) for column in board.columns} == {rows * seeds}


def test_the_overfitting_table_is_what_the_manual_says(boards):
    rows = boards["overfitting-last"].rows
    runs = [result for row in rows for result in row.results]
    overfit = [run for run in runs if run.has_overfit]
    seen_by_validation = [run for run in overfit if run.overfitting_epoch]
    assert {(row.config.variant, row.config.tuned.budget.trials, *row.seeds) for row in rows} == {(None, 4, 0, 1, 2)}
    assert [run.status for run in runs if run.value("aa") is None] == [{"failed to train"}]
    manual = " ".join((ROOT / "docs" / "results.md").read_text("utf-8").split())
    assert f"{len(overfit)} of the {len(runs)} runs overfit" in manual
    assert f"Validation flags {len(seen_by_validation)} of them" in manual


def test_no_table_spans_two_versions_of_the_harness():
    tables = list(REFERENCE.rglob("leaderboard*.md"))
    assert tables
    assert [table for table in tables if "versions of the harness" in table.read_text("utf-8")] == []


def test_the_files_are_small_enough_for_every_clone():
    ignored = ("*.pdf", "*.tex", "reference/*/leaderboard*.csv", "reference/*/leaderboard*.json")
    files = [path for path in REFERENCE.rglob("*") if path.is_file() and not any(map(path.match, ignored))]
    unpacked = {path for archive in REFERENCE.glob("*/runs.tar.gz") for path in archive.parent.glob("runs/**/*")}
    assert sum(path.stat().st_size for path in files if path not in unpacked) < MAX_BYTES


def test_the_archives_hold_only_records():
    archives = list(REFERENCE.glob("*/runs.tar.gz"))
    assert archives
    for path in archives:
        with tarfile.open(path) as archive:
            names = [member.name for member in archive if not member.isdir()]
        assert [name for name in names if not RECORD.fullmatch(name)] == []


def test_runs_that_are_still_packed_are_named(cli, tmp_path):
    shutil.copytree(REFERENCE / "overfitting", tmp_path / "packed", ignore=shutil.ignore_patterns("runs", "figures"))
    shutil.copytree(REFERENCE / "mnist", tmp_path / "plain")
    for folder, expected in ((tmp_path, 0), (tmp_path / "packed", 2)):
        status, _, err = cli("report", "--results", folder, "--no-figures")
        assert status == expected
        assert f"the runs in {tmp_path / 'packed' / 'runs.tar.gz'} are left out: unpack them" in err


def test_the_readme_quotes_the_records_and_the_published_figures(boards):
    lines = table_lines("README.md", r".*, \d+ epochs")
    assert len(lines) == 5
    for recipe, title, *cells in lines:
        (row,) = [row for row in boards[FAST if "15" in recipe else FULL].rows if row.title == title]
        published = PUBLICATIONS[row.spec.published_in].figures()[row.name] if row.spec.published_in else {}
        expected = [
            f"{row.summary(column).mean:.1f}" + (f" ({published[key]:.1f})" if key in published else "")
            for column, key in (("sa", "sa"), ("pgd50-10", "pgd50_10"), ("margin", "aa"))
        ]
        assert cells == expected


def test_the_manual_quotes_the_first_epoch_s_losses():
    lines = table_lines("docs/results.md", "`")
    assert len(lines) == 2
    for row, ours, theirs, difference in lines:
        files = sorted(REFERENCE.glob(f"fastat/runs/{row.strip('`')}-seed*/history.json"))
        losses = [json.loads(file.read_bytes())["epochs"][0]["loss"] for file in files]
        assert ours == ", ".join(f"{loss:.4f}" for loss in losses)
        assert difference == f"{statistics.fmean(losses) - statistics.fmean(map(float, theirs.split(','))):+.4f}"
