import shutil

import pytest

from bench.core.worker_context import Stopped
from bench.records.versions import HARNESS, harness_digest
from tests.support import ROOT, TINY_FLAGS, finished, tiny_plan, work_here


@pytest.mark.parametrize(
    ("file", "changed"),
    [
        ("bench/training/optim.py", {"train"}),
        ("methods/core/objectives.py", {"train"}),
        ("bench/evaluation/attacks/autoattack.py", {"score"}),
        ("bench/evaluation/attacks/pgd.py", {"train", "score"}),
        ("bench/models/resnets.py", {"train", "score"}),
        ("bench/reporting/leaderboard/tables.py", set()),
    ],
)
def test_an_edit_changes_the_digest_of_the_work_that_it_touches(tmp_path, file, changed):
    for package in ("bench", "methods"):
        shutil.copytree(ROOT / package, tmp_path / package, ignore=shutil.ignore_patterns("__pycache__"))
    with (tmp_path / file).open("a") as source:
        source.write("EDITED = True\n")
    assert {stage for stage in HARNESS if harness_digest(stage, tmp_path) != HARNESS[stage]} == changed


@pytest.mark.parametrize(("stage", "work", "verb"), [("train", "training", "trained"), ("score", "scoring", "taken")])
def test_a_change_to_the_harness_is_mentioned_and_redoes_nothing(cli, monkeypatch, stage, work, verb):
    with monkeypatch.context() as earlier:
        earlier.setitem(HARNESS, stage, "earlier")
        finished(tiny_plan("results", "no-at"))
    finished(tiny_plan("results", "gat"))
    _, out, err = cli("run", "--grid", "no-at,gat", *TINY_FLAGS)
    assert f"has changed since the {work} of 1 run" in err
    assert err.count("has changed") == 1
    assert "2 done, 0 to do" in err
    assert f"{verb} with 2 versions of the harness" in " ".join(out.split())


def test_a_run_names_the_harness_of_each_slice(capsys, monkeypatch):
    plan = tiny_plan("results")
    with monkeypatch.context() as earlier, pytest.raises(Stopped):
        earlier.setitem(HARNESS, "train", "earlier")
        work_here(plan, stop=plan.folder(plan.specs[0]).resume_file.exists, save_every=0)
    (run,) = finished(plan)
    assert "has changed since the training of 1 run" in capsys.readouterr().err
    assert [part.harness for part in run.training().slices] == ["earlier", HARNESS["train"]]
