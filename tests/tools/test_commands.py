import psutil
import pytest

from bench.core.errors import BadInput
from bench.launch import launcher
from bench.tools.speed import command_inputs, commands
from bench.tools.speed.commands import Call, command_seconds
from tests.support import environment, in_this_process


def test_the_copied_runs_are_finished_and_make_a_paper(cli, tmp_path, monkeypatch):
    monkeypatch.setattr(launcher, "run_locally", in_this_process)
    original = command_inputs.trained_run(tmp_path / "original")
    inputs = command_inputs.make_inputs(tmp_path / "inputs", original, "fgsm,gat", 2, 2)
    said = {}
    for call in commands._calls_on_results(inputs, tmp_path):
        _, module, *arguments = call.arguments
        status, _, said[call.work] = cli(module.removeprefix("bench."), *arguments)
        assert status == 0, said[call.work]
    assert "4 done, 0 to do" in said["run, nothing to do"]
    assert "0 done, 2 to do" in said["evaluate a list"]
    assert (tmp_path / "paper" / "table-main.tex").exists()


def test_a_command_that_fails_or_ends_too_soon_has_no_time(tmp_path):
    with pytest.raises(BadInput, match="no such luck"):
        command_seconds(Call("", "", ["-c", "raise SystemExit('no such luck')"]), tmp_path)
    with pytest.raises(BadInput, match="did not do its work"):
        command_seconds(Call("", "", ["-c", "pass"], until=lambda said: "ready" in said), tmp_path)


def test_a_command_is_ended_once_it_has_got_far_enough(tmp_path):
    code = "import os, sys, threading; print(os.getpid(), 'ready', file=sys.stderr); threading.Event().wait()"
    command_seconds(Call("", "", ["-c", code], until=lambda said: "ready" in said), tmp_path)
    assert not psutil.pid_exists(int((tmp_path / "stderr.txt").read_text().split()[0]))


@pytest.mark.slow
def test_the_benchmark_has_a_line_for_each_command(cli, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", environment()["PYTHONPATH"])
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.setattr(commands, "LARGE", ("fgsm", 2, 2))
    monkeypatch.setattr(commands, "DOCTOR_GRIDS", ["fgsm"])
    status, out, err = cli("speed", "--only", "commands", "--rounds", 1)
    assert status == 0, err
    for work in ("one epoch", "nothing to do", "--dry-run", "a file", "a list", "doctor", "status", "report", "paper"):
        assert work in out
    assert "CIFAR-10 is not under --data" in out
