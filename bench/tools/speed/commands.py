"""Timing what users call, on a small and a large input: as a whole command, and through `bench.api`."""

import os
import statistics
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from importlib.resources import files
from pathlib import Path
from tempfile import TemporaryDirectory
from time import perf_counter, sleep
from typing import Any

import psutil
import torch

from bench.core.cli import print_stderr
from bench.core.device import default_device, device_name, usable_cores
from bench.core.errors import BadInput
from bench.core.formatting import pluralize
from bench.core.progress import show_progress
from bench.data.catalog import CATALOG
from bench.data.sources import DataSource
from bench.reporting.render.table import Cell, Table
from bench.tools.speed.command_inputs import (
    ASSIGNMENTS,
    MODEL,
    PROTOCOL,
    ROW,
    SETTINGS,
    Inputs,
    make_inputs,
    trained_run,
)

# The grid, the number of seeds, and the number of checkpoints in a list.
SMALL = ROW, 1, 1
LARGE = "all", 14, 20
DOCTOR_GRIDS = ROW, "table1"
IMAGES = 20  # that `evaluate` scores
POLL_SECONDS = 0.02
LAST_CHECK = "the grid needs up to"  # the doctor's finding before its speed trials, which last as long as they are told
LOCAL = "--launcher", "local"
DIGITS = "--protocol", PROTOCOL, *(f"--set={assignment}" for assignment in ASSIGNMENTS)
# It prints the seconds of one call. `network` gives api.evaluate the model that a command reads from a file.
API_SCRIPT = """
from pathlib import Path
from time import perf_counter
from bench import api
from bench.core.config import Model
from bench.data.catalog import CATALOG
from bench.models.weights import load_weights
from bench.models.zoo import build_model

def network(name, dataset, file):
    model = build_model(Model(name=name), CATALOG[dataset].shape, CATALOG[dataset].classes)
    load_weights(model, Path(file))
    return model

start = perf_counter()
{call}
print(perf_counter() - start)
"""


@dataclass(frozen=True)
class Call:
    work: str
    input: str
    arguments: Sequence[object]  # of `python`
    through_api: str | None = None  # the same work, as a line of API_SCRIPT
    # If it is given, the command is ended as soon as this is true of its stderr.
    until: Callable[[str], bool] | None = None


def time_commands(data: Path, rounds: int) -> dict[str, Any]:
    """Return the report that `--json` prints."""
    has_cifar = DataSource.find("cifar10", data).is_present
    results: dict[tuple[str, str], dict[str, Any]] = {}
    with TemporaryDirectory(prefix="fatbench-") as name:
        folder = Path(name)
        print_stderr("Making the inputs")
        original = trained_run(folder / "original")
        small = make_inputs(folder / "small", original, *SMALL)
        large = make_inputs(folder / "large", original, *LARGE)
        for number in range(1, rounds + 1):
            scratch = folder / f"round{number}"
            scratch.mkdir()
            calls = [*_calls(small, large, data, scratch), *(_cifar_calls(data, scratch) if has_cifar else ())]
            with show_progress(f"Round {number}/{rounds}") as set_step:
                for call in calls:
                    set_step(f"Round {number}/{rounds}: {call.work}, {call.input}")
                    line = results.setdefault((call.work, call.input), {"command_seconds": [], "api_seconds": []})
                    line["command_seconds"].append(command_seconds(call, scratch))
                    if call.through_api:
                        line["api_seconds"].append(api_seconds(call.through_api, scratch))
    return {
        "device": device_name(default_device()),
        "cores": usable_cores(),
        "torch": torch.__version__,
        "rounds": rounds,
        "has_cifar10": has_cifar,
        "results": [{"work": work, "input": given} | line for (work, given), line in results.items()],
    }


def _calls(small: Inputs, large: Inputs, data: Path, scratch: Path) -> Iterator[Call]:
    """Yield the calls that need no download. They write under `scratch`, so that none finds its work done."""
    yield Call("import", "torch", ["-c", "import torch"])
    yield Call("import", "bench.api", ["-c", "import bench.api"])
    one_run = _command("run", *DIGITS, *LOCAL, "--grid", ROW, "--results")
    yield Call("run, one epoch", "1 run", [*one_run, scratch / "run"], _api_run(ROW, [0], scratch / "api"))
    yield Call("run --dry-run", "1 run", [*one_run, scratch / "dry", "--dry-run"])
    yield Call("run --dry-run", "all rows of cifar10", [*_all_of_cifar(data, scratch / "dry"), "--dry-run"])
    yield _evaluate(small.checkpoints[0], MODEL, "digits", data)
    for grid in DOCTOR_GRIDS:
        doctor = _command("doctor", *DIGITS, "--grid", grid, "--results", scratch / "doctor")
        yield Call("doctor, to its speed trials", f"--grid {grid}", doctor, until=lambda said: LAST_CHECK in said)
    yield from _calls_on_results(small, scratch / "small")
    yield from _calls_on_results(large, scratch / "large")


def _calls_on_results(inputs: Inputs, scratch: Path) -> Iterator[Call]:
    runs = pluralize(inputs.runs, "run")
    results = "--results", inputs.results
    seeds = list(range(inputs.seeds))
    again = _command("run", *DIGITS, *LOCAL, *results, "--grid", inputs.grid, "--seeds", ",".join(map(str, seeds)))
    yield Call("run, nothing to do", runs, again, _api_run(inputs.grid, seeds, inputs.results))
    scoring = _command("evaluate", inputs.checkpoint_list, *LOCAL, "--results", scratch / "list")
    yield Call("evaluate a list", pluralize(len(inputs.checkpoints), "file"), scoring)
    yield Call("status", runs, _command("status", *results), f"api.runs({str(inputs.results)!r})")
    report = _command("report", *results, "--out", scratch / "report")
    yield Call("report", runs, report, f"api.leaderboards({str(inputs.results)!r})")
    yield Call("paper", runs, _command("paper", inputs.paper, *results, "--out", scratch / "paper"))


def _cifar_calls(data: Path, scratch: Path) -> Iterator[Call]:
    results = scratch / "cifar10"
    yield Call(
        "run, to its first step",
        "all rows of cifar10",
        _all_of_cifar(data, results),
        until=lambda _: any(results.glob("*/runs/*/progress.json")),
    )
    yield _evaluate(Path(str(files("pyautoattack") / "examples" / "model_test.pt")), "resnet18", "cifar10", data)


def _command(name: str, *arguments: object) -> list[object]:
    return ["-m", f"bench.{name}", *arguments]


def _all_of_cifar(data: Path, results: Path) -> list[object]:
    return _command("run", "--protocol", "cifar10", "--grid", "all", *LOCAL, "--data", data, "--results", results)


def _api_run(grid: str, seeds: list[int], results: Path) -> str:
    return f"api.run({grid!r}, protocol={PROTOCOL!r}, seeds={seeds}, settings={SETTINGS}, results={str(results)!r})"


def _evaluate(file: Path, model: str, dataset: str, data: Path) -> Call:
    loading = "--model", model, "--mean", 0, "--std", 1, "--dataset", dataset, "--data", data
    command = _command("evaluate", file, *loading, "--attacks", "pgd10", "--size", IMAGES)
    eps = CATALOG[dataset].eps["linf"]
    keywords = {"dataset": dataset, "eps": eps, "data": str(data), "attacks": ["pgd10"], "size": IMAGES}
    through_api = f"api.evaluate(network({model!r}, {dataset!r}, {str(file)!r}), **{keywords})"
    return Call("evaluate a file", f"{model}, {IMAGES} images", command, through_api)


def api_seconds(call: str, scratch: Path) -> float:
    """Return how long a call takes in a new process that has imported `bench.api`."""
    command_seconds(Call("", "", ["-c", API_SCRIPT.format(call=call)]), scratch)
    return float((scratch / "stdout.txt").read_text())


def command_seconds(call: Call, scratch: Path) -> float:
    """Return how long the command takes in a new process, whose output goes under `scratch`, or raise BadInput."""
    log = scratch / "stderr.txt"
    environment = os.environ | {"XDG_CACHE_HOME": str(scratch / "cache"), "TMPDIR": str(scratch)}
    words = [sys.executable, *map(str, call.arguments)]
    start = perf_counter()
    with (scratch / "stdout.txt").open("w") as stdout, log.open("w") as stderr:
        process = psutil.Popen(words, stdout=stdout, stderr=stderr, env=environment)
    try:
        while call.until and process.poll() is None:
            if call.until(log.read_text(errors="replace")):
                return perf_counter() - start
            sleep(POLL_SECONDS)
        if process.wait() or call.until:
            raise BadInput(f"{' '.join(words)} did not do its work, and said:\n{log.read_text(errors='replace')}")
        return perf_counter() - start
    finally:
        _kill(process)


def _kill(process: psutil.Popen) -> None:
    """End the process and its workers, if it is still running."""
    if process.poll() is None:
        workers = process.children()
        process.kill()
        psutil.wait_procs([process, *workers], timeout=10)  # a worker ends with its parent


def commands_table(report: dict[str, Any]) -> Table:
    """Return the table for a report from `time_commands`."""
    caption = [
        f"{report['device']}, {pluralize(report['cores'], 'core')}, torch {report['torch']}. "
        f"Seconds are medians of {pluralize(report['rounds'], 'round')}.",
        "A command starts a new Python. The API's time is that of a first call, after its import. api.runs stands for "
        "status, and api.leaderboards for report.",
    ]
    if not report["has_cifar10"]:
        caption.append("CIFAR-10 is not under --data, so the dry run read no images, and two lines are left out.")
    table = Table("Commands", ["Work", "Input", "Command", "API"], caption, alignments="llrr")
    works = list(dict.fromkeys(line["work"] for line in report["results"]))
    for line in sorted(report["results"], key=lambda line: works.index(line["work"])):
        seconds = (line["command_seconds"], line["api_seconds"])
        medians = [f"{statistics.median(each):.2f}" if each else "-" for each in seconds]
        table.rows.append([*map(Cell, [line["work"], line["input"], *medians])])
    return table
