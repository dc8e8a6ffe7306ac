"""The committed records are in format 1, so this also shows that stored results still open."""

import pytest

from tests.support import ROOT, read_csv

REFERENCE = ROOT / "results" / "reference"


def test_every_committed_table_is_what_its_records_give(cli, tmp_path):
    status, _, err = cli("report", "--results", REFERENCE, "--out", tmp_path)
    assert (status, "warning" in err) == (0, False)
    tables = [*REFERENCE.glob("*/leaderboard*"), REFERENCE / "index.md"]
    assert len(tables) == len([*tmp_path.glob("*/leaderboard*"), tmp_path / "index.md"]) > 1
    for table in tables:
        assert (tmp_path / table.relative_to(REFERENCE)).read_text("utf-8") == table.read_text("utf-8"), table


@pytest.mark.parametrize(
    ("name", "rows", "seeds"), [("digits", 31, "3"), ("cifar10-small", 31, "1"), ("mnist", 4, "1")]
)
def test_the_grids_are_complete(name, rows, seeds):
    lines = read_csv(REFERENCE / name / "leaderboard.csv")
    assert len(lines) == rows
    assert all(line["seeds"] == seeds and line["status"] == "done" and line["aa"] for line in lines)


def test_the_readme_quotes_the_leaderboard():
    lines = {line["title"]: line for line in read_csv(REFERENCE / "digits" / "leaderboard.csv")}
    quoted = [row.strip("| ").split(" | ") for row in (ROOT / "README.md").read_text("utf-8").splitlines()]
    quoted = [cells for cells in quoted if cells[0] in lines]
    assert quoted
    for title, *cells, _ in quoted:
        figures = [(float(lines[title][key]), float(lines[title][f"{key}_sd"])) for key in ("sa", "pgd50_10", "aa")]
        assert cells == [f"{mean:.2f} ± {sd:.2f}" for mean, sd in figures]
