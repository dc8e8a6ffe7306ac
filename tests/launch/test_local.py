import os
import signal
import subprocess
import sys

import psutil
import pytest
import torch

from bench import api
from bench.launch import launcher, local
from bench.records.run_folder import find_runs
from tests.support import (
    CRASHING_PLUGIN,
    GATED_PLUGIN,
    ROOT,
    TINY_FLAGS,
    environment,
    fingerprint,
    finished,
    in_this_process,
    read_csv,
    start,
    tiny_plan,
    wait_until,
    work_here,
    write,
)

GATED_ATTACK = """
import os, time, torch

def attack(model, images, labels, eps):
    while os.path.exists({gate!r}) and os.path.exists({gate!r} + ".once"):
        time.sleep(0.1)
    open({gate!r} + ".once", "w").close()
    return (images + eps * torch.randn_like(images).sign()).clamp(0, 1)
"""


def test_the_main_job_with_a_row_that_crashes(cli, tmp_path):
    plugin = write(tmp_path / "crash.py", CRASHING_PLUGIN)
    flags = "--plugin", plugin, *TINY_FLAGS
    status, out, err = cli("run", "--grid", "crash,n-fgsm,n-fgsm+qub-static", *flags)
    assert status == 1
    assert "crash seed 0: FAILED: KeyError: 'lost my keys'" in err
    assert "N-FGSM + QUB-static" in out
    (table,) = tmp_path.glob("results/digits-*")
    lines = read_csv(table / "leaderboard.csv")
    assert [(line["row"], line["seeds"], line["status"]) for line in lines] == [
        ("n-fgsm", "1", "done"),
        ("n-fgsm+qub-static", "1", "done"),
        ("crash", "0", "failed"),
    ]
    assert {"sa", "pgd10", "pgd20", "pgd50_10", "aa", "train_seconds"} <= lines[0].keys()
    shown = cli("status").out
    assert "in training: KeyError: 'lost my keys'" in shown
    log = shown.partition("log: ")[2].strip()
    assert "raise KeyError" in (tmp_path / log).read_text()

    status, out, err = cli("run", "--grid", "n-fgsm", *flags)
    assert (status, "1 done, 0 to do" in err, "worker" in err) == (0, True, False)
    assert len(read_csv(table / "leaderboard.csv")) == 3
    here = finished(tiny_plan(tmp_path / "here"))[0]
    assert fingerprint(here) == fingerprint(next(run for run in find_runs(table) if run.spec.row.name == "n-fgsm"))


@pytest.mark.slow
def test_ctrl_c_then_kill_9_in_training_and_in_scoring(tmp_path):
    slow_training, slow_scoring = tmp_path / "training", tmp_path / "scoring"
    plugin = write(tmp_path / "gated.py", GATED_PLUGIN.format(gate=str(slow_training)))
    attack = write(tmp_path / "attack.py", GATED_ATTACK.format(gate=str(slow_scoring)))
    settings = "train.epochs=20", "eval.shard=10", f"eval.attacks=pgd10,{attack}:attack"
    (calm,) = finished(tiny_plan(tmp_path / "calm", "gated", *settings, plugins=[plugin]))
    plan = tiny_plan(tmp_path / "results", "gated", *settings, plugins=[plugin])
    run = plan.folder(plan.specs[0])
    flags = "--grid", "gated", "--plugin", plugin, *TINY_FLAGS, *(f"--set={setting}" for setting in settings)

    def killed_when(condition):
        launch = start("run", *flags, "--save-every", "0.5")
        wait_until(condition, "the moment to kill")
        workers = psutil.Process(launch.pid).children()
        launch.kill()
        assert workers
        wait_until(lambda: all(not w.is_running() or w.status() == psutil.STATUS_ZOMBIE for w in workers), "its worker")

    slow_training.touch()
    slow_scoring.touch()
    (tmp_path / "scoring.once").unlink()
    launch = start("run", *flags, preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL))
    wait_until(lambda: (progress := run.progress()) and progress.fraction > 0, "training")
    launch.send_signal(signal.SIGINT)
    assert launch.wait() == 130
    assert "Traceback" not in launch.stderr.read()
    assert not run.failure()
    saved = run.resume_file.stat().st_mtime_ns

    killed_when(lambda: run.resume_file.stat().st_mtime_ns != saved)
    slow_training.unlink()
    killed_when(lambda: run.shard_file(plan.measurements[-1], 0).exists())
    slow_scoring.unlink()
    assert fingerprint(finished(plan)[0]) == fingerprint(calm)


def test_a_worker_that_dies_fails_only_its_run(tmp_path):
    plugin = write(
        tmp_path / "crash.py", CRASHING_PLUGIN.replace('raise KeyError("lost my keys")', "import os; os._exit(7)")
    )
    settings = {"train.epochs": 1, "eval.attacks": [], "data.train_size": 64}
    board = api.run("crash,no-at", protocol="digits", seeds=[3], settings=settings, plugins=[plugin])
    assert board.status.to_dict() == {"no-at": "done", "crash": "failed"}
    assert "exit status 7" in board.notes["crash"]


def test_changed_code_is_reported_and_redo_retrains(cli, tmp_path, monkeypatch):
    monkeypatch.setattr(launcher, "run_locally", in_this_process)
    source = (ROOT / "docs" / "examples" / "zerograd.py").read_text()
    plugin = write(tmp_path / "zerograd.py", source)
    (run,) = finished(tiny_plan("results", "zerograd", plugins=[plugin]))
    flags, old = ("--grid", "zerograd", "--plugin", plugin, *TINY_FLAGS), run.training().code

    def after_edit(text, *more):
        write(plugin, text)
        return cli("run", *flags, *more)

    assert "has changed" not in after_edit(source + "# a remark\n").err
    assert "add --redo" in after_edit(source + "EDITED = True\n").err
    finished(tiny_plan("results", "zerograd+qub-static", plugins=[plugin]))
    assert "mix versions of its code" in cli("run", *flags).out
    assert "mix versions" not in cli("run", *flags, "--redo").out
    assert run.training().code != old
    assert len(list(run.experiment_dir.glob("superseded/*/train.json"))) == 1


def test_an_edited_default_is_what_a_retry_trains_with(tmp_path):
    source = (ROOT / "docs" / "examples" / "zerograd.py").read_text()
    plugin = write(tmp_path / "zerograd.py", source.replace("0.35", "7.0"))
    stale = tiny_plan(tmp_path, "zerograd", plugins=[plugin])
    assert "quantile" in work_here(stale)[0]
    edited = tiny_plan(tmp_path, "zerograd", plugins=[write(plugin, source)])
    assert finished(edited)[0].spec.row.settings["quantile"] == 0.35


def test_a_torn_score_is_made_again(tmp_path):
    plan = tiny_plan(tmp_path)
    (run,) = finished(plan)
    before = fingerprint(run)
    run.score_file(plan.measurements[1]).write_text('{"format": 1, "corr')
    assert fingerprint(finished(plan)[0]) == before


def test_debug_runs_here_with_full_tracebacks_and_no_record(cli, tmp_path):
    status, out, _ = cli("run", "--grid", "elle-a+qub-static", "--debug", *TINY_FLAGS)
    assert status == 0
    assert "step 5: loss" in out
    assert "linearity_error" in out
    assert "cost: 17 " in out
    with pytest.raises(KeyError):
        cli("run", "--grid", "crash", "--debug", "--plugin", write(tmp_path / "crash.py", CRASHING_PLUGIN), *TINY_FLAGS)
    assert not (tmp_path / "results").exists()


@pytest.mark.parametrize(
    ("variables", "gpus", "runs", "expected"),
    [
        ({}, 0, 31, [(1, 8, None)] * 8),
        ({}, 0, 2, [(4, 2, None)] * 2),
        ({"OMP_NUM_THREADS": "4"}, 0, 31, [(4, 2, None)] * 2),
        ({"CUDA_VISIBLE_DEVICES": "3,5"}, 2, 31, [(4, 1, "3"), (4, 1, "5")]),
    ],
)
def test_sharing_the_machine(tmp_path, monkeypatch, variables, gpus, runs, expected):
    plan = tiny_plan(tmp_path, "no-at", "train.threads=none", f"seeds={list(range(runs))}")
    monkeypatch.setattr(os, "environ", variables)
    monkeypatch.setattr(local, "usable_cores", lambda: 8)
    monkeypatch.setattr(local, "WORKER_BYTES", 1)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: gpus > 0)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: gpus)
    assert local.share_machine([plan], runs, None) == [local.Slot(*slot) for slot in expected]


def test_help_status_and_report_never_import_torch(trained, tmp_path):
    results = str(trained["no-at"].experiment_dir)
    code = f"""
import contextlib, importlib, sys
from bench.__main__ import COMMANDS
calls = [[name, "--help"] for name in COMMANDS]
for sys.argv in [*calls, ["status", "--results", {results!r}], ["report", "--results", {results!r}, "--out", "."]]:
    with contextlib.suppress(SystemExit):
        assert importlib.import_module("bench." + sys.argv[0]).main() == 0
assert not {{"torch", "methods"}} & sys.modules.keys()
"""
    assert subprocess.run([sys.executable, "-c", code], env=environment()).returncode == 0
    assert list(tmp_path.glob("*/leaderboard.md"))
