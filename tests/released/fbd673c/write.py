"""Writes this folder, with the modules of the release fbd673c."""

import shutil
import subprocess
import sys
from contextlib import chdir, suppress
from pathlib import Path

import torch
from bench.jobs.perform import perform
from bench.jobs.prepare import context_of, prepare
from bench.plan.planner import make_plan
from bench.system.workplace import Stopped, Workplace

from bench import api
from bench.training.trainer import Trainer

HERE = Path(__file__).parent
steps = []


def command(name, *arguments):
    subprocess.run([sys.executable, "-P", "-m", f"bench.{name}", *arguments], check=True)


def work(protocol, grid, results="results", stop=lambda run: False):
    plan = make_plan(protocol, grid, plugins=[Path("files/half_step.py")], results=Path(results))
    for task in prepare(plan, redo=False):
        steps.clear()
        place = Workplace(torch.device("cpu"), 1, stop_requested=lambda task=task: stop(task.folder))
        with suppress(Stopped):
            assert perform(task, context_of(plan, 60), place, print) is None


def counted(trainer, advance=Trainer.advance):
    advance(trainer)
    steps.append(1)


def half_trained(_run):
    return len(steps) >= 7


def half_scored(run):
    return len(list(run.path.glob("shards/pgd10*/*.json"))) >= 2


def write_runs():
    work("digits", "n-fgsm")
    work("files/audited.toml", "n-fgsm")
    work("files/defaults.toml", "fgsm-rs,pgd-at")
    work("files/defaults.toml", "n-fgsm", stop=half_trained)
    work("files/defaults.toml", "n-fgsm", "undisturbed")
    work("files/averaged.toml", "n-fgsm,sora@max_step=1.5,pgd-at-awp,half-step")
    work("files/averaged.toml", "atas,half-step+qub-decreasing", stop=half_trained)
    work("files/averaged.toml", "n-fgsm+qub-static", stop=half_scored)
    work("files/averaged.toml", "atas,half-step+qub-decreasing,n-fgsm+qub-static", "undisturbed")


def write_external_rows():
    for name, row in {"smith": "pgd-at-awp", "jones": "half-step"}.items():
        (run,) = Path("results/averaged/runs").glob(f"{row}-seed0-*")
        torch.save({"state_dict": api.load_model(run).state_dict()}, f"files/rivals/{name}.pt")
    command("evaluate", "files/rivals.toml", "--launcher", "local", "--no-figures")
    model = "--model", "files/network.py:network"
    command("evaluate", "files/rivals/jones.pt", *model, "--add-to", "results/averaged", "--title", "Jones")


def write_tables():
    command("report", "--no-figures")
    Path("tables").mkdir()
    for file in Path("results").glob("*/leaderboard.csv"):
        file.rename(f"tables/{file.parent.name}.csv")


def drop(*patterns):
    for path in [path for pattern in patterns for path in Path().glob(pattern)]:
        (shutil.rmtree if path.is_dir() else Path.unlink)(path)


Trainer.advance = counted
with chdir(HERE):
    write_runs()
    write_external_rows()
    write_tables()
    drop("results/index.*", "results/*/leaderboard*", "results/*/figures")
    # These name the machine.
    drop("*/*/claims", "*/*/runs/*/claims", "*/*/runs/*/log.txt", "*/*/runs/*/tensorboard")
    drop(*(f"undisturbed/*/runs/*/{name}" for name in ("best.safetensors", "progress.json", "stages")))
