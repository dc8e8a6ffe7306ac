"""Memory checks before a launch: a method's state for each training image, and data that is streamed from disk."""

import math
from collections.abc import Iterable, Iterator, Sequence

import psutil
import torch

from bench.core.cli import print_stderr
from bench.core.device import check_build, usable_gpus
from bench.core.errors import BadInput
from bench.data import dataset
from bench.data.cache import stored_side
from bench.launch.counting import count_rows, state_bytes
from bench.launch.prepare import missing_work
from bench.launch.slurm.job_script import with_tasks
from bench.launch.slurm.profile import Profile, memory_bytes
from bench.launch.tasks import Task
from bench.planning.planner import Plan
from bench.records.specs import Spec

GIB = 2**30
# The memory of a cluster's GPUs cannot be seen from where jobs are submitted, so only what no GPU holds is refused.
LARGEST_GPU = 288 * GIB
# While a run warms up: the state itself, a saved copy, and the copy that is restored from that.
COPIES_ON_GPU = 3
# Counting takes a moment for each row. With fewer pixels than this in all, no method's state can matter.
FEW_PIXELS = 2**26
# For torch, CUDA's libraries and the batches that are read ahead.
PROCESS_BYTES = 4 * GIB
# Only the shorter side of a resized image is known without reading it. Most photographs have this ratio.
ASPECT_RATIO = 4 / 3


def check_memory(plans: Sequence[Plan], cluster: Profile | None, tasks: Sequence[Task] | None = None) -> None:
    """Refuse a row that is still to be trained, if its state alone exceeds the memory here or on the `cluster`.

    `tasks` is the missing work, if the caller has found it already.
    """
    if cluster is None:
        check_build()  # before any GPU is asked for its memory
    for plan in plans:
        spec = plan.specs[0]
        channels, height, width = spec.data.shape
        images = spec.data.train_images + (spec.extra.images if spec.extra else 0)
        if images * channels * height * width < FEW_PIXELS:
            continue
        untrained = {task.run for task in tasks or missing_work(plan, redo=False) if "train" in task.stages}
        specs = [spec for spec in plan.specs if plan.folder(spec).path in untrained]
        if cluster:
            warn_of_streamed_data(specs, cluster)
        sizes = count_rows(state_bytes, plan, specs)
        for limit, where, fix in _memory_limits(cluster):
            if large := [f"{name} ({size / GIB:,.1f} GiB)" for name, size in sizes.items() if size > limit]:
                raise BadInput(
                    f"what these rows keep for each training image will not fit in the {limit / GIB:,.1f} GiB of "
                    f"{where}: {', '.join(large)}. Leave them out, {fix}or train on fewer or smaller images."
                )


def _memory_limits(cluster: Profile | None) -> Iterator[tuple[int, str, str]]:
    """Yield each memory that must hold the state: its bytes, its name, and advice on how to get more.

    A run that resumes reads its state into the host's memory, whatever its device.
    """
    if cluster is None:
        for index in range(usable_gpus()):
            memory = torch.cuda.get_device_properties(index).total_memory
            yield memory // COPIES_ON_GPU, f"GPU {index} that each of its {COPIES_ON_GPU} copies can have", ""
        yield psutil.virtual_memory().total, "this machine's memory", ""
        return
    if cluster.device == "cuda":
        yield LARGEST_GPU // COPIES_ON_GPU, f"the largest GPU that each of its {COPIES_ON_GPU} copies can have", ""
    if request := _memory_request(cluster):
        key, amount, times = request
        yield memory_bytes(amount) * times, "a job's memory", f"raise {key} in the cluster profile, "


def warn_of_streamed_data(specs: Iterable[Spec], profile: Profile) -> None:
    """Say how much memory to ask for, if these runs would read their images from disk again in every epoch.

    SLURM's cgroups count the page cache as part of a job's memory.
    """
    streamed = [(size, spec) for spec in specs if (size := _streamed_bytes(spec))]
    if not streamed or not (request := _memory_request(profile)):
        return
    key, amount, times = request
    # The processes on a node share one copy of the data.
    needed = max(size / _tasks_on_a_node(spec, profile) for size, spec in streamed) + PROCESS_BYTES
    if needed > memory_bytes(amount) * times:
        size = max(size for size, _ in streamed)
        print_stderr(
            f'warning: about {size / GIB:,.0f} GiB of training images will not stay in memory with {key} = "{amount}". '
            "Every epoch would read them from disk again, which counts as training time: "
            f'set {key} = "{math.ceil(needed / times / GIB)}G" in the cluster profile.'
        )


def _streamed_bytes(spec: Spec) -> float:
    """Return about how much a run reads in batches from disk, or 0 if its images go onto the device whole."""
    images = min(spec.data.train_images, spec.recipe.data.train_size or spec.data.train_images)
    image_bytes = math.prod(spec.data.shape)
    extra_bytes = spec.extra.images * image_bytes if spec.extra else 0
    if resize := spec.recipe.data.resize:
        return images * 3 * stored_side(resize) ** 2 * ASPECT_RATIO + extra_bytes
    size = images * image_bytes + extra_bytes
    return size if size > dataset.MAX_BYTES else 0


def _memory_request(profile: Profile) -> tuple[str, str, int] | None:
    """Return the key that sets a process's memory, its value, and how many times a process gets that, if known."""
    if profile.mem and profile.mem != "0":
        return "mem", profile.mem, 1
    if profile.mem_per_cpu and profile.mem_per_cpu != "0" and profile.cpus_per_task:
        return "mem_per_cpu", profile.mem_per_cpu, profile.cpus_per_task
    return None


def _tasks_on_a_node(spec: Spec, profile: Profile) -> int:
    return int(with_tasks(profile.options(), spec.recipe.train.processes).get("ntasks-per-node", 1))
