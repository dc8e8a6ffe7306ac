import sys

import pytest

from bench.planning.planner import make_plan
from bench.records.published import table1
from tests import gpu_check
from tests.reporting.records import fabricate


def test_the_two_doctor_pieces_cover_table_1_once(tmp_path):
    commands = gpu_check.pieces(tmp_path, "data", False, [])
    grids = [commands[piece][-1] for piece in ("doctor", "doctor-qub")]
    rows = [spec.row.name for grid in grids for spec in make_plan("digits", grid).rows]
    assert sorted(rows) == sorted(table1())


def test_only_what_is_not_done_runs_again_and_the_run_takes_the_doctor_s_settings(monkeypatch, tmp_path):
    commands = []

    def attempt(command, _log, _limit):
        commands.append(command)
        status = "unfinished" if len(commands) == 2 else "done"
        return {"status": status, "seconds": 1, "result": {"settings": ["execution.graphs=true"]}}

    monkeypatch.setattr(gpu_check, "attempt", attempt)
    monkeypatch.setattr(sys, "argv", ["gpu-check", "doctor", "run", "--rehearse"])
    assert [gpu_check.main(), gpu_check.main()] == [1, 0]
    assert [command[0] for command in commands] == ["bench.doctor", "bench.run", "bench.run"]
    assert "--set=execution.graphs=true" in commands[-1]


def test_a_piece_is_interrupted_at_its_limit(tmp_path):
    with (tmp_path / "log").open("w") as log:
        assert gpu_check.attempt(["timeit", "import time; time.sleep(600)"], log, 0.5)["status"] == "unfinished"


@pytest.mark.parametrize(("accuracies", "status"), [((79.5, 45.0), "done"), ((79.5, 43.0), "failed")])
def test_fgsm_rs_is_held_to_the_figures_of_its_authors_script(cli, tmp_path, accuracies, status):
    plan = make_plan("cifar10-fast", "fgsm-rs", assignments=["eval.attacks=pgd50-10"], results=tmp_path / "work")
    by_column = dict(zip(("sa", "pgd50-10"), accuracies, strict=True))
    table = fabricate(plan, lambda _, name: by_column[name])
    assert cli("report", "--results", tmp_path / "work", "--no-figures").status == 0
    assert "| 79.50 | 79.42 | +0.08 |" in (table / "leaderboard-details.md").read_text("utf-8")
    assert gpu_check.against_published(tmp_path)["status"] == status
