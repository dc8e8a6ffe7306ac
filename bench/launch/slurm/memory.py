"""Warning of streamed data that exceeds a job's memory, to which SLURM's cgroups charge the page cache."""

import math
from collections.abc import Iterable

from bench.core.cli import say
from bench.data import dataset
from bench.data.cache import stored_side
from bench.launch.slurm.multi_task import with_tasks
from bench.launch.slurm.profile import Profile
from bench.launch.slurm.values import memory_bytes
from bench.records.specs import Spec

GIB = 2**30
# For torch, CUDA's libraries and the batches that are read ahead.
PROCESS_BYTES = 4 * GIB
# Only the shorter side of a resized image is known without reading it. Most photographs have this ratio.
ASPECT_RATIO = 4 / 3


def warn_of_streamed_data(specs: Iterable[Spec], profile: Profile) -> None:
    """Name the memory to ask for, if these runs would read their images from disk again in every epoch."""
    streamed = [(size, spec) for spec in specs if (size := _streamed_bytes(spec))]
    if not streamed or not (request := _memory_request(profile)):
        return
    key, amount, times = request
    # The processes on a node share one copy of the data.
    needed = max(size / _tasks_on_a_node(spec, profile) for size, spec in streamed) + PROCESS_BYTES
    if needed > memory_bytes(amount) * times:
        size = max(size for size, _ in streamed)
        say(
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
