"""What data beyond memory costs: the process's own memory, and the loader's speed. This needs Linux.

The images are noise in a temporary folder, since neither figure depends on what they show.
"""

import shutil
import statistics
import sys
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from tempfile import TemporaryDirectory
from threading import Event, Thread
from time import perf_counter, process_time
from typing import Any

import numpy as np
import psutil
import torch
from PIL import Image

from bench.core.cli import print_stderr
from bench.core.config import Recipe, Select
from bench.core.device import default_device, device_name
from bench.core.errors import BadInput
from bench.core.worker_context import WorkerContext
from bench.data.cache import FOLDER
from bench.data.sources import DataSource
from bench.planning.planner import make_plan
from bench.planning.protocol import load_protocol
from bench.reporting.render.table import Cell, Table
from bench.tools.speed.timer import WarmTrainer, mean_seconds
from bench.training.build import training_kernels
from bench.training.loader import training_batches

PROTOCOL = "imagenet100"
CIFAR_BYTES = 60_000 * 3 * 32 * 32
IMAGE_SHAPE = (256, 341, 3)  # as a photograph of 4 to 3 is kept for crops of 224 pixels
CLASSES = 4
# Each folder's decoded size in units of CIFAR-10's, and the bytes of memory that its process may allocate.
FOLDERS = ((2, None), (10, None), (10, 1_500_000_000))
CPU_BATCH = 16  # for the timed step, which would take a CPU ten seconds at the protocol's size
CPU = torch.device("cpu")


def measure_loading(rounds: int) -> dict[str, Any]:
    """Return the report that `--json` prints. It takes about 2.3 GB of temporary files."""
    if sys.platform != "linux":
        raise BadInput("--only loading measures memory in a way that only Linux offers: run it there")
    with TemporaryDirectory() as temporary:
        sizes = {size for size, _ in FOLDERS}
        folders = {size: _noise_folder(Path(temporary, str(size)), size * CIFAR_BYTES) for size in sizes}
        memory = []
        for size, cap in FOLDERS:
            print_stderr(f"Decoding and reading {size} times CIFAR-10's bytes" + (", under a cap" if cap else ""))
            with ProcessPoolExecutor(1, get_context("spawn")) as process:
                figures = process.submit(_read_epochs, folders[size], cap, 1 if cap else rounds).result()
            memory.append({"data_bytes": size * CIFAR_BYTES, "cap_bytes": cap, **figures})
        print_stderr("Timing steps")
        return {"folders": memory, "step": _step_share(folders[min(folders)], rounds)}


def loading_table(report: dict[str, Any]) -> Table:
    """Return the table for a report from `measure_loading`."""
    step = report["step"]
    caption = [
        "Each line is a new process that decodes a folder and reads all of it in random resized crops of 224 pixels. "
        "Memory is its peak of anonymous memory, and a cap limits what it may allocate.",
        f"An N-FGSM step of ResNet-18 at batch {step['batch_size']} takes {step['seconds']:.3g} s on {step['device']}. "
        f"The loader's processor time is {step['work_share']:.1%} of that, and the step waits for it "
        f"{step['waiting_share']:.2%} of the time.",
    ]
    table = Table("Loading", ["Data (GB)", "Cap (GB)", "Memory (GB)", "Images a second for each core"], caption)
    for line in report["folders"]:
        sizes = [line["data_bytes"], line["cap_bytes"], line["anonymous_bytes"]]
        texts = [*(f"{size / 1e9:.2f}" if size else "-" for size in sizes), f"{line['images_per_core_second']:,.0f}"]
        table.rows.append([Cell(text) for text in texts])
    return table


def _noise_folder(root: Path, size: int) -> Path:
    """Return a folder of `size` bytes of pixels. Its files are all links to one, so it takes no room until decoded."""
    root.mkdir()
    pixels = np.random.default_rng(0).integers(256, size=IMAGE_SHAPE, dtype=np.uint8)
    Image.fromarray(pixels).save(root / "noise.jpg")
    for number in range(size // pixels.nbytes + 1):
        split = "val" if number < CLASSES else "train"
        file = root / split / str(number % CLASSES) / f"{number}.jpg"
        file.parent.mkdir(parents=True, exist_ok=True)
        file.hardlink_to(root / "noise.jpg")
    return root


def _read_epochs(folder: Path, cap: int | None, epochs: int) -> dict[str, float]:
    """Decode a folder afresh and read it through, in a process of its own. Return its peak memory and median speed."""
    import resource  # which not every system has

    if cap:
        resource.setrlimit(resource.RLIMIT_DATA, (cap, cap))
    torch.set_num_threads(1)
    shutil.rmtree(folder / FOLDER, ignore_errors=True)
    samples: list[int] = []
    over = Event()
    Thread(target=_watch_memory, args=(samples, over), daemon=True).start()
    recipe = _recipe()
    batches = training_batches(DataSource.find(str(folder), folder, recipe.data.resize).load(), recipe, 0, CPU, cores=2)
    rates = []
    for epoch in range(epochs):
        start = process_time()  # of all threads
        for index in range(len(batches)):
            batches.get(epoch, index)
        rates.append(batches.samples / (process_time() - start))
    over.set()
    return {"anonymous_bytes": max(samples), "images_per_core_second": statistics.median(rates)}


def _recipe() -> Recipe:
    return load_protocol(PROTOCOL).settings.recipe.model_copy(update={"select": Select()})


def _watch_memory(samples: list[int], over: Event) -> None:
    process = psutil.Process()
    while not over.is_set():
        memory = process.memory_info()
        samples.append(memory.rss - memory.shared)  # what is shared is backed by files
        over.wait(0.02)


def _step_share(folder: Path, rounds: int) -> dict[str, Any]:
    """Return the seconds of a training step, and the shares of it that the loader works and that it is waited for."""
    device = default_device()
    settings = [f"data.name={folder}", "data.classes=none", "select.size=1"]
    if device.type == "cpu":
        settings.append(f"train.batch_size={CPU_BATCH}")
    plan = make_plan(PROTOCOL, "n-fgsm", assignments=settings, results=folder / "results")
    spec = plan.specs[0]
    worker = WorkerContext(device, torch.get_num_threads())
    trainer = WarmTrainer(plan, spec, plan.source.load(), worker).trainer
    batches = trainer.batches
    waits = []

    def step() -> None:
        epoch, index = divmod(trainer.position, len(batches))
        start = perf_counter()
        batch = batches.get(epoch, index)
        waits.append(perf_counter() - start)
        trainer.update(batch, epoch, index)
        trainer.position += 1

    with training_kernels(worker.execution):
        steps = [mean_seconds(step, device) for _ in range(1 + rounds)]
    start = process_time()
    for index in range(len(batches)):
        batches.get(trainer.position, index)  # of an epoch that has not been read ahead
    work = (process_time() - start) / len(batches)
    seconds = statistics.median(steps[1:])
    return {
        "device": device_name(device),
        "batch_size": spec.recipe.train.batch_size,
        "seconds": seconds,
        "work_share": work / seconds,
        "waiting_share": sum(waits[1:]) / sum(steps[1:]),
    }
