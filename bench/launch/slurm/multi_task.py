"""What a job asks for when its runs are split among processes. A profile's requests are those of one process."""

import re
from collections.abc import Mapping, Sequence

from bench.core.errors import BadInput
from bench.launch.slurm import values
from bench.launch.slurm.profile import Profile
from bench.launch.tasks import Task, most_processes

Options = dict[str, str | int | bool]
# Each of these hides from a task the GPUs of the others, which NCCL must see.
BINDING_OPTIONS = ("gpus-per-task", "ntasks-per-gpu", "gpu-bind", "tres-bind")


def for_job(profile: Profile, launch: Sequence[Task], processes: int = 1) -> Profile:
    """Return the profile for one job of a launch. Nodes that are asked for split runs are not for its other jobs."""
    if processes == most_processes(launch):
        return profile
    return profile.model_copy(update={"extra": {key: value for key, value in profile.extra.items() if key != "nodes"}})


def with_tasks(options: Options, tasks: int) -> Options:
    """Return a job's options for this many tasks, spread evenly over its nodes. A single task changes nothing."""
    if tasks == 1:
        return options
    nodes = str(options.get("nodes", 1))
    if not nodes.isdecimal() or not int(nodes) or tasks % int(nodes):
        raise BadInput(f"{tasks} processes cannot be spread evenly over {nodes} nodes: change extra.nodes")
    on_a_node = tasks // int(nodes)
    options = _without_binding(options)
    scaled = options | {"ntasks": tasks, "ntasks-per-node": on_a_node}
    if "mem" in options:
        scaled["mem"] = re.sub(r"\d+", lambda amount: str(int(amount[0]) * on_a_node), str(options["mem"]))
    if "gres" in options:
        requests = str(options["gres"]).split(",")
        scaled["gres"] = ",".join(_times(each, on_a_node) if values.is_gpu(each) else each for each in requests)
    for option, factor in (("gpus-per-node", on_a_node), ("gpus", tasks)):
        if option in options:
            scaled[option] = ",".join(_times(each, factor) for each in str(options[option]).split(","))
    return scaled


def step_options(options: Mapping[str, object], tasks: int) -> dict[str, object]:
    """Return how many nodes and tasks srun is to use, however much the job was given."""
    if tasks == 1:
        return {"nodes": 1, "ntasks": 1}
    # The death of one task must end the others, which would wait for it.
    return {"nodes": options.get("nodes", 1), "ntasks": tasks, "kill-on-bad-exit": 1}


def _without_binding(options: Options) -> Options:
    """Return one task's options, with its GPUs asked for by the node.

    srun's --gpu-bind=none is no cure. SLURM 22.05 then unsets CUDA_VISIBLE_DEVICES, so that without cgroups the tasks
    would take other jobs' GPUs.
    """
    unbound = {option: value for option, value in options.items() if option not in BINDING_OPTIONS}
    if "gpus-per-task" in options and not any(map(values.is_gpu, str(options.get("gres", "")).split(","))):
        unbound.setdefault("gpus-per-node", options["gpus-per-task"])
    return unbound


def _times(request: str, factor: int) -> str:
    """Return a request for GPUs, such as "gpu:a100:1", "2" or "gpu", for `factor` times as many."""
    kind, colon, number = request.rpartition(":")
    return f"{kind}{colon}{int(number) * factor}" if number.isdecimal() else f"{request}:{factor}"
