"""Small plans, and running them in this process."""

import csv
import os
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch

from bench.core.worker_context import WorkerContext
from bench.evaluation.attacks.dispatch import run_attack
from bench.launch.job import run_task
from bench.launch.prepare import context_of, prepare
from bench.planning.planner import make_plan
from tests import cuda_stand_in

ROOT = Path(__file__).parent.parent
CPU = torch.device("cpu")
CUDA = torch.device("cuda")
# The stand-in computes on the CPU, where the benchmark's own network would take too long.
CUDA_MODEL = "tiny-cnn" if cuda_stand_in.is_active() else "resnet18"
TINY = ("train.epochs=3", "data.train_size=256", "select.size=32", "eval.size=40", "eval.attacks=pgd10", "tuned=false")
TINY_FLAGS = ("--protocol", "digits", "--no-figures", *(word for setting in TINY for word in ("--set", setting)))

# A model's file, with room for a line at each place where its code runs.
NET_TEMPLATE = """
import torch
{on_import}
class Net(torch.nn.Linear):
    def __init__(self):
        super().__init__(64, 10)
        {on_building}
    def forward(self, x):
        {on_calling}
        return super().forward(x.flatten(1))
"""

CRASHING_PLUGIN = """
from methods import Method, register

@register("crash", qub=False)
class Crash(Method):
    def perturb(self, step):
        raise KeyError("lost my keys")
"""

# A stateful method that crawls from its second epoch on while a gate file exists, so that a test can catch it there.
GATED_PLUGIN = """
import os, time
from methods import register
from methods.fgsm_pgi import FGSMPGI

@register("gated", qub=False)
class Gated(FGSMPGI):
    def loss(self, step):
        if step.epoch and os.path.exists({gate!r}):
            time.sleep(0.5)
        return super().loss(step)
"""


def require(condition, reason):
    """Skip, unless FATBENCH_NO_SKIPS says that everything must be there."""
    if not condition:
        (pytest.fail if os.environ.get("FATBENCH_NO_SKIPS") else pytest.skip)(reason)


def tiny_plan(results, grid="n-fgsm", *settings, protocol="digits", **options):
    return make_plan(protocol, grid, assignments=[*TINY, *settings], results=Path(results), **options)


def work_here(plan, stop=lambda: False, save_every=60, device=CPU):
    """What a launcher would have its workers do. Returns each task's cause of failure."""
    worker, context = WorkerContext(device, 1, stop_requested=stop), context_of(plan, save_every)
    return [run_task(task, context, worker, worker.check_stop) for task in prepare(plan, redo=False)]


def in_this_process(_plans, tasks, contexts, _workers):
    """A replacement for the local launcher, whose workers take seconds to start."""
    return sum(
        run_task(task, contexts[task.folder.experiment_dir], WorkerContext(CPU, 1), print) is not None for task in tasks
    )


def finished(plan, **options):
    """The plan's run folders, once all is done."""
    assert not any(work_here(plan, **options))
    return [plan.folder(spec) for spec in plan.specs]


def fingerprint(run):
    """All of a run that must not depend on how it was launched or interrupted."""
    training = run.training()
    history = [epoch.model_dump(exclude={"train_seconds"}) for epoch in training.history]
    scores = {m.name: (run.score(m).correct, run.score(m).robust) for m in run.requested()}
    return [run.weights_file(name).read_bytes() for name in ("best", "last")], history, training.cost, scores


def robust_examples(*arguments):
    return run_attack(*arguments).robust


def read_csv(path):
    with Path(path).open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def command(name, *arguments):
    return [sys.executable, "-m", f"bench.{name}", *map(str, arguments)]


def environment(code=ROOT):
    path = os.pathsep.join(filter(None, [str(code), os.environ.get("PYTHONPATH")]))
    return os.environ | {"PYTHONPATH": path, "CUDA_VISIBLE_DEVICES": ""}


def start(name, *arguments, **options):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    return subprocess.Popen(command(name, *arguments), env=environment(), text=True, **pipes, **options)


def on_stand_in(*arguments):
    """Run `python -m tests.cuda_stand_in` with options that describe another machine, and return its output."""
    if not cuda_stand_in.is_active():
        pytest.skip("the driver of a real card would show through the stand-in")
    words = [sys.executable, "-m", "tests.cuda_stand_in", *map(str, arguments)]
    result = subprocess.run(words, env=environment(), capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result


def wait_until(condition, what, seconds=240):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(0.1)
    return value


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text, encoding="utf-8")
    return path
