"""Running the contests, and gathering their figures."""

from collections.abc import Sequence
from importlib.resources import files
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from bench.common.console import say
from bench.common.notation import count
from bench.data.dataset import Dataset, Images
from bench.leaderboard.publish import refresh
from bench.models.weights import load_weights
from bench.plan.planner import Plan
from bench.schema.records import Timing
from bench.schema.settings import Model
from bench.scoring.target import Target
from bench.store.damage import is_readable, set_aside
from bench.store.runs import find_runs, timing_file
from bench.system.hardware import default_device, device_name
from bench.timing.contest import Rival, hold_contest, matmul_rate
from bench.timing.scoring import CUT, STANDARD, Scene, scoring_rivals
from bench.timing.training import time_grid, training_rivals

# No robust ResNet-18 ships with any dependency. Under this eps, about half the images survive on a natural one.
NATURAL_EPS = 0.5 / 255
SCORING_CONTESTS = {"scoring": ("pgd", "aa"), "pgd": ("pgd",), "aa": ("aa",)}


def compare(plan: Plan, only: str | None, rounds: int, images: int | None, compiled: bool) -> dict[str, Any]:
    device, dataset, rivals = default_device(), _data(plan), []
    about = {"model": plan.protocol.settings.model.name, "batch_size": plan.protocol.settings.train.batch_size}
    if only not in SCORING_CONTESTS:
        rivals += training_rivals(plan, dataset, device, compiled=compiled)
        hold_contest(rivals, rounds, device)
    if only is None or only in SCORING_CONTESTS:
        on_gpu = device.type == "cuda"
        model, is_trained = _model_to_attack(plan)
        attacked = dataset.test[: images or (500 if on_gpu else 64)]
        if not (is_trained and plan.source.is_present):
            # Or nearly all images would be wrong when clean, and we would win by skipping them.
            pixels, _ = attacked.floats(device)
            attacked = Images(attacked.pixels, Target(model, pixels).judge(pixels).cpu())
        scene = Scene(model, attacked, NATURAL_EPS, device, STANDARD if on_gpu else CUT)
        attacks = scoring_rivals(scene, SCORING_CONTESTS[only or "scoring"])
        hold_contest(attacks, rounds, device)
        rivals += attacks
        about |= {"attacked_images": len(attacked), "eps": NATURAL_EPS, "trained": is_trained}
    return _report(rivals, device, rounds) | about | {"data": plan.source.name if plan.source.is_present else "noise"}


def fair_times(plan: Plan, rounds: int) -> dict[str, Any]:
    """They join earlier ones from the same device, and the leaderboard shows them."""
    device, file = default_device(), timing_file(plan.table)
    timing, rivals = time_grid(plan, plan.source.load(), device, rounds)
    if not is_readable(Timing, file):
        set_aside(file)
    earlier = Timing.read(file)
    by_row = {"train_seconds", "code", "identities"}
    if earlier and earlier.model_dump(exclude=by_row) == timing.model_dump(exclude=by_row):
        timing = timing.model_copy(update={key: getattr(earlier, key) | getattr(timing, key) for key in by_row})
    elif earlier and (dropped := earlier.train_seconds.keys() - timing.train_seconds.keys()):
        say(f"warning: {count(len(dropped), 'row')} had a time from another device, precision or version: dropped.")
    timing.write(file)
    if find_runs(plan.table):
        refresh(plan.table, figures=True)
    say(f"Written to {file}, from which the leaderboard takes its Fair time column.")
    settings = plan.protocol.settings
    about = {"model": settings.model.name, "batch_size": settings.train.batch_size, "data": plan.source.name}
    return _report(rivals, device, rounds) | about | {"train_seconds": timing.train_seconds}


def _report(rivals: Sequence[Rival], device: torch.device, rounds: int) -> dict[str, Any]:
    first = {rival.work: rival for rival in reversed(rivals)}
    medians = {(rival.work, rival.name): rival.median for rival in rivals}
    results = []
    for rival in rivals:
        baseline = first[rival.work]
        base = medians.get((rival.work.partition(" + QUB")[0], rival.name)) if " + QUB" in rival.work else None
        results.append(
            {
                "work": rival.work,
                "code": rival.name,
                "precision": rival.precision,
                "median": rival.median,
                "seconds": rival.seconds,
                "warmup_seconds": rival.warmup_seconds,
                "speedup": None if baseline.name.startswith("fatbench") else baseline.median / rival.median,
                "over_base": rival.median / base if base else None,
                "flops": rival.flops() / rival.median if rival.flops else None,
                "survivors": rival.survivors,
            }
        )
    precisions = dict.fromkeys(rival.precision for rival in rivals if rival.flops)
    return {
        "device": device_name(device),
        "threads": torch.get_num_threads(),
        "torch": torch.__version__,
        "rounds": rounds,
        "matmul_flops": {precision: matmul_rate(device, precision) for precision in precisions},
        "results": results,
    }


def _data(plan: Plan) -> Dataset:
    """Speed does not depend on what images show, so nothing is downloaded for it."""
    if plan.source.is_present:
        return plan.source.load()
    say(f"{plan.source.name} is not at {plan.source.path}, so the images are noise. --data gives real ones.")
    facts, random = plan.specs[0].data, np.random.default_rng(0)
    pixels = random.integers(256, size=(2048, *facts.shape[1:], facts.shape[0]), dtype=np.uint8)
    images = Images.from_arrays(pixels, random.integers(facts.classes, size=len(pixels)))
    return Dataset(images, images, facts.classes)


def _model_to_attack(plan: Plan) -> tuple[nn.Module, bool]:
    """pyautoattack's example ResNet-18 where it fits, and otherwise the protocol's network, untrained."""
    settings = plan.protocol.settings
    torch.manual_seed(0)
    model = plan.network()
    if fits := (settings.model, plan.source.name) == (Model(), "cifar10"):
        load_weights(model, Path(str(files("pyautoattack") / "examples" / "model_test.pt")))
    return model, fits
