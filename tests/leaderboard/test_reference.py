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


@pytest.mark.parametrize(("name", "seeds"), [("digits", "3"), ("cifar10-small", "1")])
def test_the_full_grids_are_complete(name, seeds):
    lines = [line for line in read_csv(REFERENCE / name / "leaderboard.csv") if "@" not in line["row"]]
    assert len(lines) == 31
    assert all(line["seeds"] == seeds and line["status"] == "done" and line["aa"] for line in lines)
