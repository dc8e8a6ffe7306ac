"""--stop-after pauses runs, and changes nothing of what they come to."""

import pytest

from bench.launch import launcher
from bench.launch.prepare import missing_work
from bench.launch.slurm.arrays import plan_arrays
from bench.records.run_folder import find_runs
from tests.support import TINY_FLAGS, fingerprint, finished, in_this_process, tiny_plan

GRID = "fgsm-pgi,free-at@replays=2"
SIX_EPOCHS = "train.epochs=6"


@pytest.fixture
def launch(cli, monkeypatch):
    monkeypatch.setattr(launcher, "run_locally", in_this_process)
    return lambda *flags: cli("run", "--grid", GRID, *TINY_FLAGS, "--set", SIX_EPOCHS, *flags)


def test_paused_runs_go_on_to_the_undisturbed_result(launch, cli, tmp_path):
    assert "free-at@replays=2 seed 0: train to epoch 2" in launch("--stop-after", 1, "--dry-run").out
    paused = launch("--stop-after", 1)
    assert paused.status == 0
    assert "fgsm-pgi seed 0: paused after epoch 1; loss " in paused.out
    assert "free-at@replays=2 seed 0: paused after epoch 2; loss " in paused.out
    assert "2 paused" in cli("status").out
    assert "0 to do" in launch("--stop-after", 1).err

    assert "fgsm-pgi seed 0: train to epoch 2" in launch("--stop-after", 2, "--dry-run").out
    assert "1 to do" in launch("--stop-after", 2).err
    runs = find_runs(tmp_path / "results")
    assert [[epoch.epoch for epoch in run.history()] for run in runs] == [[1, 2], [2]]
    assert not any(run.score_files() or run.is_trained() for run in runs)

    assert launch().status == 0
    undisturbed = finished(tiny_plan(tmp_path / "undisturbed", GRID, SIX_EPOCHS))
    assert {run.path.name: fingerprint(run) for run in runs} == {run.path.name: fingerprint(run) for run in undisturbed}


def test_a_run_that_ends_by_then_is_scored(launch, cli):
    assert launch("--stop-after", 5).status == 0
    assert "1 done, 1 paused" in cli("status").out


def test_no_scoring_job_is_queued_for_runs_that_pause(tmp_path):
    tasks = missing_work(tiny_plan(tmp_path, GRID, SIX_EPOCHS, stop_after=1), redo=False)
    assert [array.stage for array in plan_arrays(tasks, capacity=100, max_size=100, parts=1)] == ["train"]
