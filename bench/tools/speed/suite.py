"""Running the benchmarks, and reporting their figures."""

import re
from collections.abc import Callable, Sequence
from importlib.resources import files
from pathlib import Path
from typing import Any

import torch
from torch import nn

from bench.core.cli import print_stderr
from bench.core.config import Model
from bench.core.device import default_device, device_name
from bench.core.errors import BadInput
from bench.core.formatting import pluralize
from bench.data.dataset import Images
from bench.evaluation.target import Target
from bench.models.weights import load_weights
from bench.planning.planner import Plan
from bench.records.damage import is_readable, rename_damaged
from bench.records.run_folder import find_runs, timing_file
from bench.records.specs import Timing
from bench.reporting.leaderboard.write import refresh
from bench.reporting.render.table import Cell, Table
from bench.tools.speed.benchmark import Case, matmul_rate, run_benchmark
from bench.tools.speed.processes import process_cases
from bench.tools.speed.samples import data_or_noise
from bench.tools.speed.scoring import REDUCED, STANDARD, AttackSetup, scoring_cases
from bench.tools.speed.training import time_grid, training_cases

# No robust ResNet-18 ships with any dependency. Under this eps, about half the images are robust on a natural one.
NATURAL_EPS = 0.5 / 255
SCORING_BENCHMARKS = {"scoring": ("pgd", "aa"), "pgd": ("pgd",), "aa": ("aa",)}


def compare(plan: Plan, only: str | None, rounds: int, images: int | None, compiled: bool) -> dict[str, Any]:
    """Time our training and scoring against the baselines, and return the report that `--json` prints.

    Args:
        plan: The protocol, and the rows whose training is timed.
        only: A key of SCORING_BENCHMARKS to time only that, any other name to time only training, or None for both.
        rounds: How many times each case is timed.
        images: How many test images to attack, or None for 500 on a GPU and 64 on a CPU.
        compiled: Whether to time training with torch.compile too.
    """
    if plan.protocol.settings.threat.norm != "linf":
        raise BadInput("the baselines are for L-infinity: choose another --protocol, or time rows with --grid")
    device = default_device()
    dataset = data_or_noise(plan)
    cases = []
    about = {}
    if only not in SCORING_BENCHMARKS:
        cases += training_cases(plan, dataset, device, compiled=compiled)
        run_benchmark(cases, rounds, device)
    if only is None or only in SCORING_BENCHMARKS:
        on_gpu = device.type == "cuda"
        model, is_trained = _model_to_attack(plan)
        usual_images = 500 if on_gpu else 64
        attacked = dataset.test[: images or usual_images]
        if not (is_trained and plan.source.is_present):
            # The model's own predictions serve as labels. Otherwise nearly all images would be wrong when clean, and
            # we would win by skipping them.
            pixels, _ = attacked.floats(device)
            predictions = Target(model, pixels).judge(pixels)
            attacked = Images(attacked.pixels, predictions.cpu())
        setup = AttackSetup(model, attacked, NATURAL_EPS, device, STANDARD if on_gpu else REDUCED)
        attacks = scoring_cases(setup, SCORING_BENCHMARKS[only or "scoring"])
        run_benchmark(attacks, rounds, device)
        cases += attacks
        about = {"attacked_images": len(attacked), "eps": NATURAL_EPS, "trained": is_trained}
    return _report(plan, cases, device, rounds) | about


def compare_processes(make_plan: Callable[[], Plan], rounds: int) -> dict[str, Any]:
    """Time one split run against independent ones, and return the report that `--json` prints."""
    device = default_device()
    return _report(make_plan(), process_cases(make_plan, device, rounds), device, rounds)


def fair_times(plan: Plan, rounds: int) -> dict[str, Any]:
    """Time the training of every row of the plan, save the times, and return the report that `--json` prints.

    The times join earlier ones from the same device, and the leaderboard shows them.
    """
    device = default_device()
    file = timing_file(plan.experiment_dir)
    timing, cases = time_grid(plan, plan.source.load(), device, rounds)
    if not is_readable(Timing, file):
        rename_damaged(file)
    earlier = Timing.read(file)
    by_row = {"train_seconds", "code", "identities"}
    if earlier and earlier.model_dump(exclude=by_row) == timing.model_dump(exclude=by_row):
        merged = {key: getattr(earlier, key) | getattr(timing, key) for key in by_row}
        timing = timing.model_copy(update=merged)
    elif earlier and (dropped := earlier.train_seconds.keys() - timing.train_seconds.keys()):
        print_stderr(
            f"warning: {pluralize(len(dropped), 'row')} had a time from another device, precision or version: dropped."
        )
    timing.write(file)
    if find_runs(plan.experiment_dir):
        refresh(plan.experiment_dir, figures=True)
    print_stderr(f"Written to {file}, from which the leaderboard takes its Fair time column.")
    return _report(plan, cases, device, rounds) | {"train_seconds": timing.train_seconds}


def _report(plan: Plan, cases: Sequence[Case], device: torch.device, rounds: int) -> dict[str, Any]:
    first = {case.work: case for case in reversed(cases)}
    medians = {(case.work, case.name): case.median for case in cases}
    results = []
    for case in cases:
        baseline = first[case.work]
        base = None  # the median of the same code on the row without QUB
        if " + QUB" in case.work:
            base = medians.get((re.sub(r" \+ QUB-\w+", "", case.work), case.name))
        results.append(
            {
                "work": case.work,
                "code": case.name,
                "precision": case.precision,
                "median": case.median,
                "seconds": case.seconds,
                "warmup_seconds": case.warmup_seconds,
                "speedup": None if baseline.name.startswith("fatbench") else baseline.median / case.median,
                "over_base": case.median / base if base else None,
                "flops": case.flops() / case.median if case.flops else None,
                "survivors": case.robust_images,
            }
        )
    precisions = dict.fromkeys(case.precision for case in cases if case.flops)
    return {
        "device": device_name(device),
        "threads": torch.get_num_threads(),
        "torch": torch.__version__,
        "rounds": rounds,
        "matmul_flops": {precision: matmul_rate(device, precision) for precision in precisions},
        "results": results,
        "model": plan.protocol.settings.model.name,
        "batch_size": plan.protocol.settings.train.batch_size,
        "data": plan.source.name if plan.source.is_present else "noise",
    }


def _model_to_attack(plan: Plan) -> tuple[nn.Module, bool]:
    """Return a model, and whether it is trained.

    It is pyautoattack's example ResNet-18 where that fits, and otherwise the protocol's network, untrained.
    """
    settings = plan.protocol.settings
    torch.manual_seed(0)
    model = plan.network()
    fits = settings.model == Model() and plan.source.name == "cifar10"
    if fits:
        load_weights(model, Path(str(files("pyautoattack") / "examples" / "model_test.pt")))
    return model, fits


def as_table(report: dict[str, Any]) -> Table:
    """Return the table for a report from `suite.compare` or `suite.fair_times`."""
    ceilings = ", ".join(f"{rate / 1e9:,.0f} GFLOP/s in {name}" for name, rate in report["matmul_flops"].items())
    machine = f"{report['device']}, {pluralize(report['threads'], 'thread')}, torch {report['torch']}."
    caption = [
        f"{machine} Matrix products: {ceilings}." if ceilings else machine,
        f"{report['model']} on {report['data']}. Seconds are for a training step at batch {report['batch_size']}"
        + (_about_attacks(report) if "eps" in report else "."),
        f"Medians of {pluralize(report['rounds'], 'interleaved round')}, after warm-up.",
    ]
    if any(line["precision"] == "tf32" for line in report["results"]):
        caption.append("The baselines keep cuDNN's default, TF32 convolutions. Our fp32 is strict.")
    header = ["Work", "Code", "Seconds", "Range", "Speed-up", "Over base", "GFLOP/s", "Of ceiling", "Robust"]
    table = Table("Speed", header, caption)
    for line in report["results"]:
        rate = line["flops"]
        texts = [
            line["work"],
            line["code"],
            f"{line['median']:.4g}",
            f"{min(line['seconds']):.3g} to {max(line['seconds']):.3g}",
            f"{line['speedup']:.2f}x" if line["speedup"] else "-",
            f"{line['over_base']:.2f}x" if line["over_base"] else "-",
            f"{rate / 1e9:,.0f}" if rate else "-",
            f"{rate / report['matmul_flops'][line['precision']]:.0%}" if rate else "-",
            "-" if line["survivors"] is None else str(line["survivors"]),
        ]
        table.rows.append([Cell(text) for text in texts])
    return table


def _about_attacks(report: dict[str, Any]) -> str:
    model = "a naturally trained" if report["trained"] else "an untrained"
    return f", or an attack on {report['attacked_images']} images, at eps {255 * report['eps']:g}/255 on {model} model."
