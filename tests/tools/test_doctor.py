"""Every check of the doctor passes on sound code, and fails on a fault of its kind."""

import getpass
import json
import shutil
import socket
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch

from bench.core.worker_context import WorkerContext
from bench.tools.doctor import autotune, check_process, checks, float64_check, timing
from bench.tools.doctor.context import CheckContext
from bench.tools.doctor.gradients import Comparison
from bench.tools.doctor.report import Finding, Report, as_text
from bench.tools.doctor.resume import check_resume
from bench.tools.doctor.timing import Timed
from tests.support import CPU, CUDA, TINY, tiny_plan, write

FLAGS = "--protocol", "digits", *(f"--set={setting}" for setting in TINY)
ATTACKS = "eval.attacks=pgd10,bim3,fgsm,mi-fgsm,deepfool,cw,aa-audited"

# A network in which one thing goes wrong, but only where tensors are not float64, as on a faulty device.
FAULTY_MODEL = """
import torch
from torch import nn

class Faulty(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.out = nn.Conv2d(1, 4, 3), nn.Linear(144, 10)

    def forward(self, x):
        weight = self.conv.weight
        if x.dtype != torch.float64:
            {fault}
        return self.out(torch.conv2d(x, weight, self.conv.bias).relu().flatten(1))
"""
METHOD = """
import os, time, torch
from methods import Method, register

calls = []

@register("mine", qub=False)
class Mine(Method):
    def perturb(self, step):
        calls.append(1)
        print("a stray print")
        {body}
        return step.project(step.images + step.eps * torch.randn_like(step.images).sign().float())
"""


def context_for(tmp_path, grid, *settings, device=CPU, **options):
    plan = tiny_plan(tmp_path, grid, *settings, **options)
    return CheckContext(plan, plan.source.load(), WorkerContext(device, 1, execution=plan.protocol.settings.execution))


def plugin(tmp_path, body="pass"):
    return write(tmp_path / "mine.py", METHOD.format(body=body))


def all_checks(context):
    findings = [check(context, spec) for spec in context.plan.rows for check in (float64_check.check_row, check_resume)]
    return findings + [
        float64_check.check_attack(context, *attack) for attack in float64_check.attacks_of(context.plan)
    ]


@pytest.fixture
def brief(monkeypatch):
    monkeypatch.setattr(checks, "ROW_SECONDS", 0)
    monkeypatch.setattr(autotune, "TRIAL_SECONDS", 0)


def test_every_row_and_attack_agrees_with_float64_and_resumes(tmp_path):
    findings = all_checks(context_for(tmp_path, "all,mine", ATTACKS, plugins=[plugin(tmp_path)]))
    assert [finding for finding in findings if finding.outcome != "ok"] == []
    attacks = [finding.subject for finding in findings if finding.check == "attack"]
    assert attacks[-5:] == ["margin", "apgd-ce", "apgd-t", "fab-t", "square"]
    assert len(attacks) == 11


@pytest.mark.parametrize("model", ["small-cnn", "wrn-10-1"])
def test_bf16_dropout_and_pooling_pass(tmp_path, model):
    settings = f"model.name={model}", "train.precision=bf16", "eval.search=fast", "train.weight_averaging=0.9"
    findings = all_checks(context_for(tmp_path, "trades,fgsm-ga,fgsm-uap+qub-static", *settings))
    assert [finding for finding in findings if finding.outcome != "ok"] == []
    assert all("bf16" in finding.detail for finding in findings if finding.check != "resume")


def test_the_order_of_a_gpu_s_autograd_thread_passes(tmp_path, monkeypatch):
    backward = torch.autograd._engine_run_backward

    def on_the_device_s_thread(*arguments, **options):
        if torch.get_default_dtype() == torch.float64:
            return backward(*arguments, **options)
        return thread.submit(backward, *arguments, **options).result()

    context = context_for(tmp_path, "fgsm-ga*")
    monkeypatch.setattr(torch.autograd, "_engine_run_backward", on_the_device_s_thread)
    with ThreadPoolExecutor(1) as thread:
        assert [float64_check.check_row(context, spec).outcome for spec in context.plan.rows] == ["ok"] * 3


@pytest.mark.cuda
@pytest.mark.parametrize(("precision", "search"), [("fp32", "tf32"), ("auto", "fast")])
def test_the_gpu_agrees_with_float64(tmp_path, precision, search):
    settings = "model.name=wrn-10-1", f"train.precision={precision}", f"eval.search={search}", ATTACKS
    findings = all_checks(context_for(tmp_path, "all", *settings, device=torch.device("cuda")))
    assert [finding for finding in findings if finding.outcome == "failed"] == []


@pytest.mark.parametrize(
    ("fault", "in_row", "in_attack"),
    [
        ("x = x * 1.02", "features", "logits"),
        ("x = 1.1 * x - 0.1 * x.detach()", "input gradients", "input gradients"),
        ("weight = 1.2 * weight - 0.2 * weight.detach()", "weight gradients", None),
        ("x = x.relu()", "the device came to a ReLU", "the device came to a ReLU"),
    ],
)
def test_a_wrong_kernel_is_found_and_named(tmp_path, fault, in_row, in_attack):
    model = write(tmp_path / "faulty.py", FAULTY_MODEL.format(fault=fault))
    row, _, attack = all_checks(context_for(tmp_path, "n-fgsm", f"model.name={model}:Faulty"))
    assert (row.outcome, in_row in row.detail) == ("failed", True)
    assert attack.outcome == ("failed" if in_attack else "ok")
    assert (in_attack or "") in attack.detail


def test_wrong_arithmetic_in_a_method_or_an_attack_is_found(tmp_path):
    shift = "(images + 0.05 * (images.dtype == torch.float32)).clamp(0, 1)"
    attack = write(tmp_path / "attack.py", f"import torch\ndef hit(model, images, labels, eps):\n    return {shift}\n")
    plugins = [plugin(tmp_path, f"images = step.images; return {shift}")]
    row, _, attacked = all_checks(context_for(tmp_path, "mine", f"eval.attacks={attack}:hit", plugins=plugins))
    assert [(each.outcome, "images are" in each.detail) for each in (row, attacked)] == [("failed", True)] * 2


def test_state_that_is_not_saved_fails_the_resume(tmp_path):
    context = context_for(tmp_path, "mine", plugins=[plugin(tmp_path, "return step.images * 0.9 ** len(calls)")])
    finding = check_resume(context, context.plan.specs[0])
    assert (finding.outcome, "on self" in finding.cure) == ("failed", True)


def test_code_that_cannot_run_in_float64_is_said_to_be_unchecked(tmp_path):
    context = context_for(tmp_path, "mine", plugins=[plugin(tmp_path, "assert step.images.dtype == torch.float32")])
    finding = float64_check.check_row(context, context.plan.specs[0])
    assert (finding.outcome, "not compared" in finding.detail) == ("warning", True)


def test_missing_data_fails_before_any_training(cli):
    status, out, _ = cli("doctor", "--protocol", "cifar10", "--grid", "n-fgsm", "--json")
    outcomes = {finding["check"]: finding["outcome"] for finding in json.loads(out)["findings"]}
    assert (status, outcomes) == (1, {"build": "ok", "data": "failed", "disk": "ok"})
    assert "--fetch" in out


def test_a_disk_that_is_too_small_or_closed_fails(cli, monkeypatch, tmp_path):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=10**5))
    monkeypatch.setattr(checks.Doctor, "_check_steps", lambda _: None)
    status, out, _ = cli("doctor", *FLAGS)
    assert (status, out.splitlines()[-1].startswith("- disk --results. Free some space")) == (1, True)
    assert checks.check_writable(write(tmp_path / "file", "") / "results").outcome == "failed"


def test_a_job_without_its_gpu_fails_the_build(tmp_path, monkeypatch):
    monkeypatch.setattr(torch, "ones", lambda *_, **__: (_ for _ in ()).throw(RuntimeError("no NVIDIA driver")))
    finding = checks.check_build(None, torch.device("cuda"))
    assert (finding.outcome, "no NVIDIA driver" in finding.detail) == ("failed", True)


def test_a_crash_is_only_a_finding_and_the_report_is_anonymous(cli, tmp_path):
    secret = f"{getpass.getuser()} at {socket.gethostname()} lost {tmp_path}/keys.txt"
    crashing = plugin(tmp_path, "os.abort()")
    raising = write(tmp_path / "other.py", METHOD.format(body=f"raise OSError({secret!r})").replace("mine", "other"))
    flags = "--grid", "mine,other,no-at", "--plugin", crashing, "--plugin", raising
    status, out, _ = cli("doctor", *FLAGS, *flags)
    assert status == 1
    assert "mine: its process died with exit status -6" in out
    assert "other: OSError: USER at HOST lost keys.txt" in out
    assert "1 row against float64" in out
    assert out.splitlines()[-1].startswith("- row mine, row other. Find the cause with bench.run --debug")


def test_a_hang_is_only_a_finding(tmp_path, monkeypatch):
    monkeypatch.setattr(check_process, "TIMEOUT_SECONDS", 0)
    plan_args = check_process.PlanArgs("digits", "no-at", TINY, (), tmp_path, tmp_path, "cpu")
    with check_process.CheckProcess(plan_args) as process, pytest.raises(check_process.CheckFailed, match="no answer"):
        process.run(timing.time_search, 1000)


@pytest.mark.slow
def test_an_option_that_crashes_is_not_recommended_and_the_dry_run_uses_the_timings(cli, tmp_path, brief):
    body = "if step._learner._compiled: os.abort()"
    flags = *FLAGS, "--grid", "mine", "--plugin", plugin(tmp_path, body), "--set", "train.epochs=900000"
    assert "run bench.doctor first" in cli("run", *flags, "--dry-run").err
    status, out, _ = cli("doctor", *flags, "--json")
    report = json.loads(out)
    assert (status, report["passed"]) == (0, True)
    (crashed,) = [finding for finding in report["findings"] if finding["outcome"] != "ok"]
    assert "train.compile=true" in crashed["subject"]
    assert "train.compile=true" not in report["settings"]
    assert report["training_hours"] > 900_000 * 4 * report["step_seconds"]["mine"] / 3600 > 0
    assert report["peak_bytes"] > 10**8

    estimate = cli("run", *flags, *(f"--set={setting}" for setting in report["settings"]), "--dry-run").err
    assert f"{report['training_hours']:,.1f} hours of training" in estimate
    assert "run bench.doctor first" not in estimate
    assert "run bench.doctor first" in cli("run", *flags, "--set", "train.batch_size=7", "--dry-run").err
    assert "assumed" in cli("run", *flags, "--emit-sbatch", "jobs", "--dry-run").err  # a GPU job


@pytest.mark.parametrize(
    ("compiled", "graphed", "expected"),
    [
        (Timed(0.95, 0, 2), Timed(0.5, 0, 2), ["execution.graphs=true"]),
        (Timed(0.7, 0, 2), Timed(0.5, 0, 2), ["train.compile=true", "execution.graphs=true"]),
        (Timed(0.7, 0, 2), Timed(0.65, 0, 2), ["train.compile=true"]),
        (Timed(0.1, 0, 3), Timed(0.5, 0, 2, "it needs the host"), []),
    ],
)
def test_only_a_clear_gain_with_the_same_loss_is_recommended(tmp_path, monkeypatch, compiled, graphed, expected):
    def run(process, _):
        last = process.plan_args.assignments[-1]
        timed = {"train.compile=true": compiled, "execution.graphs=true": graphed}.get(last, Timed(1, 0, 2))
        return timed, Comparison("logits", 0, 0.1)

    monkeypatch.setattr(check_process.CheckProcess, "run", run)
    plan_args = check_process.PlanArgs("digits", "nuat,n-fgsm", TINY, (), tmp_path, tmp_path, "cuda")
    findings = []
    assert autotune.fastest_training(plan_args, plan_args.plan(), findings.append) == expected
    assert findings[1].subject == "n-fgsm, execution.layout=channels-last"


def test_a_row_that_cannot_have_the_protocol_s_graphs_still_gets_other_options(tmp_path, monkeypatch):
    def run(process, _):
        seconds = 0.5 if "train.compile=true" in process.plan_args.assignments else 1
        return Timed(seconds, 0, 2, "it needs the host"), Comparison("logits", 0, 0.1)

    monkeypatch.setattr(check_process.CheckProcess, "run", run)
    settings = *TINY, "execution.graphs=true"
    plan_args = check_process.PlanArgs("digits", "nuat", settings, (), tmp_path, tmp_path, "cuda")
    findings = []
    assert autotune.fastest_training(plan_args, plan_args.plan(), findings.append) == ["train.compile=true"]
    assert (findings[0].outcome, "since it needs the host" in findings[0].detail) == ("warning", True)


@pytest.mark.cuda
def test_graphs_are_timed_as_they_would_run(tmp_path, replays):
    context = context_for(tmp_path, "n-fgsm,nuat", "execution.graphs=true", device=CUDA)
    graphed, refused = (timing.time_row(context, spec, 0) for spec in context.plan.rows)
    assert (graphed.refusal, len(replays) > 4) == (None, True)
    assert "graphs=True" in refused.refusal


def test_the_text_ends_with_the_settings_the_hours_and_the_verdict():
    figures = {"training_hours": 3, "scoring_hours": 0.5, "peak_bytes": 2_500_000_000}
    report = Report(protocol="p", runs=2, settings=["execution.graphs=true"], **figures)
    text = as_text(report)
    assert "--set execution.graphs=true" in text
    assert all(figure in text for figure in ("3.0 h of training", "30 min of scoring", "2.5 GB"))
    assert text.endswith("Verdict: ready.")
    report.findings.append(Finding(check="disk", subject="--results", outcome="failed", detail="full", cure="Free it."))
    assert as_text(report).endswith("- disk --results. Free it.")


@pytest.mark.parametrize(
    "recipe",
    [
        "optimizer=adamw lr=0.001 schedule=cosine warmup=0.2 clip_norm=0.1",
        "nesterov=true schedule=one-cycle peak_momentum=0.8 weight_averaging=0.9 average_from=first-update processes=2",
    ],
)
def test_other_optimisers_and_schedules_pass(tmp_path, recipe):
    context = context_for(tmp_path, "fgsm-ga", *(f"train.{setting}" for setting in recipe.split()))
    (spec,) = context.plan.rows
    assert [check(context, spec).outcome for check in (float64_check.check_row, check_resume)] == ["ok", "ok"]
