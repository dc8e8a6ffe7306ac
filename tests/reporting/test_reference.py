"""The digits' records are the first release's, so this also shows that stored results still open."""

import pytest

from tests.support import ROOT, read_csv

REFERENCE = ROOT / "results" / "reference"
RESULTS_FOLDERS = [REFERENCE, REFERENCE / "n-fgsm"]
MAX_BYTES = 10_000_000


def tables_in(folder):
    return {path.relative_to(folder) for path in [*folder.glob("*/leaderboard*"), folder / "index.md"]}


@pytest.mark.parametrize("folder", RESULTS_FOLDERS, ids=lambda folder: folder.name)
def test_every_committed_table_is_what_its_records_give(cli, tmp_path, folder):
    status, _, err = cli("report", "--results", folder, "--out", tmp_path)
    assert (status, "warning" in err) == (0, False)
    assert tables_in(folder) == tables_in(tmp_path)
    assert len(tables_in(folder)) > 1
    for table in tables_in(folder):
        assert (tmp_path / table).read_text("utf-8") == (folder / table).read_text("utf-8"), table


@pytest.mark.parametrize(
    ("table", "rows", "seeds", "attack"),
    [
        ("digits/leaderboard", 31, "3", "aa"),
        ("mnist/leaderboard", 4, "1", "aa"),
        ("overfitting/leaderboard-last", 44, "3", "aa"),
        ("n-fgsm/digits/leaderboard", 5, "10", "aa"),
        ("n-fgsm/cifar10-small/leaderboard", 5, "3", "apgd"),
    ],
)
def test_the_grids_are_complete(table, rows, seeds, attack):
    lines = read_csv(REFERENCE / f"{table}.csv")
    assert len(lines) == rows
    assert all(line["seeds"] == seeds and line["status"] == "done" and line[attack] for line in lines)


def test_no_table_spans_two_versions_of_the_harness():
    tables = list(REFERENCE.rglob("leaderboard*.md"))
    assert tables
    assert [table for table in tables if "versions of the harness" in table.read_text("utf-8")] == []


def test_the_files_are_small_enough_for_every_clone():
    assert sum(path.stat().st_size for path in REFERENCE.rglob("*") if path.is_file()) < MAX_BYTES


def test_the_readme_quotes_the_leaderboard():
    lines = {line["title"]: line for line in read_csv(REFERENCE / "overfitting" / "leaderboard-last.csv")}
    readme = (ROOT / "README.md").read_text("utf-8").replace("†", " (You & Lee's version)")
    quoted = [row.strip("| ").split(" | ") for row in readme.splitlines()]
    quoted = [cells for cells in quoted if cells[0] in lines]
    assert len(quoted) == 6
    for title, *cells, overfit, cost in quoted:
        line = lines[title]
        figures = [(float(line[key]), float(line[f"{key}_sd"])) for key in ("sa", "pgd50_10", "aa")]
        assert cells == [f"{mean:.1f} ± {sd:.1f}" for mean, sd in figures]
        assert (overfit, float(cost)) == (f"{line['overfit']} of 3", float(line["cost"]))
