"""The parts of a job's script that both SLURM launchers write: sbatch options, set-up lines and srun's flags."""

import re
import secrets
import shlex
import sys
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

from bench.core.errors import BadInput
from bench.launch.slurm.profile import Options, Profile, is_gpu
from bench.launch.tasks import Task, most_processes

# Each of these hides from a task the GPUs of the others, which NCCL must see.
BINDING_OPTIONS = ("gpus-per-task", "ntasks-per-gpu", "gpu-bind", "tres-bind")
# -P keeps the working directory, which may be the checkout, from coming before the snapshot.
PYTHON = f"{shlex.quote(sys.executable)} -P"


def new_stamp() -> str:
    """Return a name for one submission: the time, and a few random digits."""
    return f"{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(2)}"


def setup_lines(code: Path, profile: Profile) -> list[str]:
    """Return the shell lines that run ahead of a job's srun."""
    search_path = f"{shlex.quote(str(code))}:{shlex.quote(str(Path.cwd()))}"
    return [
        *profile.setup,
        f'export PYTHONPATH={search_path}"${{PYTHONPATH:+:$PYTHONPATH}}"',
        # srun inherits sbatch's --export, and would then drop all that these lines have set.
        "export SLURM_EXPORT_ENV=ALL",
    ]


def srun_flags(options: Mapping[str, object], tasks: int = 1) -> list[str]:
    """Return srun's flags in a job with these options, whose runs have up to `tasks` processes."""
    step: dict[str, object] = {"nodes": 1, "ntasks": 1}
    if tasks > 1:  # the death of one task must end the others, which would wait for it
        step = {"nodes": options.get("nodes", 1), "ntasks": tasks, "kill-on-bad-exit": 1}
    if "cpus-per-task" in options:  # some releases do not pass it on
        step["cpus-per-task"] = options["cpus-per-task"]
    return flags(step)


def escaped(options: Mapping[str, object]) -> dict[str, object]:
    """Return the options as #SBATCH lines must hold them. sbatch drops a lone backslash there, even in quotes."""
    return {key: value.replace("\\", "\\\\") if isinstance(value, str) else value for key, value in options.items()}


def flags(options: Mapping[str, object]) -> list[str]:
    """Return the options as words of a command line."""
    return [f"--{key}" if value is True else f"--{key}={shlex.quote(str(value))}" for key, value in options.items()]


def check_log_folder(folder: Path) -> None:
    """Refuse a folder whose path has a character that a job's log path or PYTHONPATH cannot hold."""
    path = str(folder.absolute())
    if not path.isprintable() or set(path) & set("%\\:"):
        raise BadInput(f"a job cannot work in {path}: choose a folder without %, \\ or : in its path")


def for_job(profile: Profile, launch: Sequence[Task], processes: int = 1) -> Profile:
    """Return the profile for one job of a launch. Nodes that are asked for split runs are not for its other jobs."""
    if processes == most_processes(launch):
        return profile
    return profile.model_copy(update={"extra": {key: value for key, value in profile.extra.items() if key != "nodes"}})


def with_tasks(options: Options, tasks: int) -> Options:
    """Scale one process's options to this many tasks, which are spread evenly over the job's nodes."""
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
        scaled["gres"] = ",".join(_times(each, on_a_node) if is_gpu(each) else each for each in requests)
    for option, factor in (("gpus-per-node", on_a_node), ("gpus", tasks)):
        if option in options:
            scaled[option] = ",".join(_times(each, factor) for each in str(options[option]).split(","))
    return scaled


def _without_binding(options: Options) -> Options:
    """Return one task's options, with its GPUs asked for by the node.

    srun's --gpu-bind=none does not help. SLURM 22.05 then unsets CUDA_VISIBLE_DEVICES, so that without cgroups the
    tasks would take other jobs' GPUs.
    """
    unbound = {option: value for option, value in options.items() if option not in BINDING_OPTIONS}
    if "gpus-per-task" in options and not any(map(is_gpu, str(options.get("gres", "")).split(","))):
        unbound.setdefault("gpus-per-node", options["gpus-per-task"])
    return unbound


def _times(request: str, factor: int) -> str:
    """Return a request for GPUs, such as "gpu:a100:1", "2" or "gpu", for `factor` times as many."""
    kind, colon, number = request.rpartition(":")
    return f"{kind}{colon}{int(number) * factor}" if number.isdecimal() else f"{request}:{factor}"
