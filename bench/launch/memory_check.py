"""Refusing a method whose state for each training image will not fit, before anything is launched."""

from collections.abc import Iterator, Sequence

import psutil
import torch

from bench.core.device import check_build, usable_gpus
from bench.core.errors import BadInput
from bench.launch.estimate import count_batch
from bench.launch.prepare import missing_work
from bench.launch.slurm.memory import warn_of_streamed_data
from bench.launch.slurm.profile import Profile
from bench.launch.slurm.values import memory_bytes
from bench.planning.planner import Plan

GIB = 2**30
# The memory of a cluster's GPUs cannot be seen from where jobs are submitted, so only what no GPU holds is refused.
LARGEST_GPU = 288 * GIB
# While a run warms up: the state itself, a bookmark, and the copy that goes back in its place.
COPIES_ON_GPU = 3
# Counting takes a moment for each row. With fewer pixels than this in all, no method's state can matter.
FEW_PIXELS = 2**26


def check_memory(plans: Sequence[Plan], cluster: Profile | None) -> None:
    """Refuse a row that is still to be trained, if its state alone exceeds the memory here or on the `cluster`."""
    if cluster is None:
        check_build()  # before any GPU is asked for its memory
    for plan in plans:
        spec = plan.specs[0]
        channels, height, width = spec.data.shape
        images = spec.data.train_images + (spec.extra.images if spec.extra else 0)
        if images * channels * height * width < FEW_PIXELS:
            continue
        untrained = {task.run for task in missing_work(plan, redo=False) if "train" in task.stages}
        rows = {spec.row.name: spec for spec in plan.specs if plan.folder(spec).path in untrained}
        if cluster:
            warn_of_streamed_data(rows.values(), cluster)
        sizes = {name: counts[2] for name, spec in rows.items() if (counts := count_batch(plan, spec))}
        for room, where, fix in _rooms(cluster):
            if large := [f"{name} ({size / GIB:,.1f} GiB)" for name, size in sizes.items() if size > room]:
                raise BadInput(
                    f"what these rows keep for each training image will not fit in the {room / GIB:,.1f} GiB of "
                    f"{where}: {', '.join(large)}. Leave them out, {fix}or train on fewer or smaller images."
                )


def _rooms(cluster: Profile | None) -> Iterator[tuple[int, str, str]]:
    """Yield the bytes, the name and a way to enlarge each memory that must hold the state.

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
    if cluster.mem and cluster.mem != "0":
        yield memory_bytes(cluster.mem), "a job's memory", "raise mem in the cluster profile, "
    elif cluster.mem_per_cpu and cluster.mem_per_cpu != "0" and cluster.cpus_per_task:
        yield memory_bytes(cluster.mem_per_cpu) * cluster.cpus_per_task, "a job's memory", "raise mem_per_cpu, "
