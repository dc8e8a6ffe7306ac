"""What the release 1a09571 stored opens whole, resumes, and is never done again."""

import json
import shutil

import pytest
import safetensors.torch
import torch

from bench import api
from bench.jobs.prepare import prepare
from bench.plan.planner import make_plan
from bench.schema.records import Spec, Training
from bench.schema.scores import Request, Score
from bench.store.runs import find_runs
from tests.support import ROOT, finished, read_csv

FILES = ROOT / "tests" / "released" / "files"
STORED = ROOT / "tests" / "released" / "1a09571"
FINISHED = "n-fgsm,elle-a,zerograd,heir"
UNFINISHED = "elle-a+qub-decreasing,fgsm-uap,heir+qub-static,n-fgsm+qub-static"


@pytest.fixture
def results(tmp_path):
    return shutil.copytree(STORED / "results", tmp_path / "results")


def plan_of(grid, results, *settings):
    plugins = [FILES / "zerograd.py", FILES / "heir.py"]
    return make_plan(FILES / "small.toml", grid, assignments=settings, plugins=plugins, results=results)


@pytest.mark.parametrize(
    "settings", [(), ("eval.search=tf32",), ("eval.attacks=pgd10,aa-audited",), ("execution.graphs=true",)]
)
def test_finished_runs_leave_nothing_to_do(results, capsys, settings):
    assert prepare(plan_of(FINISHED, results, *settings), redo=True) == []
    assert "the code of" not in capsys.readouterr().err
    assert api.leaderboards(results)["small"].status[FINISHED.split(",")].eq("done").all()


def test_a_setting_that_a_method_has_gained_sets_no_pair_apart(cli, results):
    shutil.rmtree(next(results.glob("small/runs/n-fgsm+qub-static-*")))
    finished(plan_of("n-fgsm+qub-static", results))
    assert cli("report", "--no-figures").status == 0
    text = (results / "small" / "leaderboard.md").read_text("utf-8")
    assert "N-FGSM + QUB-static" in text.partition("What QUB changes")[2]
    assert "more than the loss" not in text


def test_the_report_keeps_every_column_and_number(cli, results):
    assert cli("report", "--results", results, "--no-figures").status == 0
    found = read_csv(results / "small" / "leaderboard.csv")
    for expected, line in zip(read_csv(STORED / "leaderboard.csv"), found, strict=True):
        assert expected.items() <= line.items()


def test_unfinished_runs_go_on_to_what_the_release_would_have_given(results):
    undisturbed = {run.spec.id: run for run in find_runs(STORED / "undisturbed")}
    plan = plan_of(UNFINISHED, results)
    for run in finished(plan):
        expected = undisturbed[run.spec.id]
        weights = [safetensors.torch.load_file(each.weights_file("last")) for each in (run, expected)]
        # Another processor rounds differently, and a sign step can magnify that.
        torch.testing.assert_close(*weights, atol=2e-3, rtol=0)
        assert len(run.training().slices) == (1 if run.spec.row.name == "n-fgsm+qub-static" else 2)
        assert run.training().cost == expected.training().cost
        assert [run.score(m).robust for m in plan.measurements] == [expected.score(m).robust for m in plan.measurements]
    assert not (results / "small" / "superseded").exists()


@pytest.mark.parametrize(
    ("kind", "pattern"), [(Spec, "spec.json"), (Training, "train.json"), (Score, "scores/*"), (Request, "requests/*")]
)
def test_a_record_that_uses_nothing_new_is_written_as_the_release_wrote_it(tmp_path, kind, pattern):
    file = min(STORED.glob(f"results/small/runs/n-fgsm-seed*/{pattern}"))
    kind.read(file).write(tmp_path / "again.json")
    assert json.loads((tmp_path / "again.json").read_text()) == json.loads(file.read_text())
