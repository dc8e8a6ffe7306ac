"""Writes 1a09571/, with the modules of that release."""

import shutil
from contextlib import suppress
from pathlib import Path

import torch
from bench.plan.planner import make_plan
from bench.workplace import Stopped, Workplace

from bench.launch.job import perform
from bench.launch.prepare import context_of, prepare
from bench.training.trainer import Trainer

HERE = Path(__file__).parent
OUT = HERE / "1a09571"
HALF_TRAINED = "elle-a+qub-decreasing", "fgsm-uap", "heir+qub-static"
HALF_SCORED = "n-fgsm+qub-static"
steps = []


def work(grid, results, stop=lambda run: False):
    plugins = [HERE / "files" / name for name in ("zerograd.py", "heir.py")]
    plan = make_plan(HERE / "files" / "small.toml", grid, plugins=plugins, results=results)
    for task in prepare(plan, redo=False):
        steps.clear()
        place = Workplace(torch.device("cpu"), 1, stop_requested=lambda task=task: stop(task.folder))
        with suppress(Stopped):
            assert perform(task, context_of(plan, 60), place, print) is None
        shutil.rmtree(task.folder.claims)


def counted(trainer, advance=Trainer.advance):
    advance(trainer)
    steps.append(1)


Trainer.advance = counted
work("n-fgsm,elle-a,zerograd,heir", OUT / "results")
work(",".join(HALF_TRAINED), OUT / "results", lambda run: len(steps) >= 7)
work(HALF_SCORED, OUT / "results", lambda run: len(list(run.path.glob("shards/pgd10*/*.json"))) >= 2)
work(",".join([*HALF_TRAINED, HALF_SCORED]), OUT / "undisturbed")
for file in [*OUT.glob("undisturbed/*/runs/*/best.safetensors"), *OUT.glob("undisturbed/*/runs/*/requests/*")]:
    file.unlink()
