"""Plain sbatch, for people and sites that do not use submitit. Each array task trains and scores its runs."""

import shlex
from collections.abc import Sequence
from pathlib import Path

from bench.core import slurm_queue
from bench.core.cli import print_stderr
from bench.core.files import write_text
from bench.core.formatting import pluralize
from bench.core.snapshot import snapshot
from bench.launch.slurm.array_job import Manifest
from bench.launch.slurm.arrays import round_robin
from bench.launch.slurm.job_script import PYTHON, escaped, flags, new_stamp, setup_lines, srun_flags, with_tasks
from bench.launch.slurm.ownership import folder_key, job_dir_of, job_name
from bench.launch.slurm.profile import Profile
from bench.launch.status import has_live_job
from bench.launch.tasks import Contexts, Task, most_processes
from bench.records.progress import Submitted


def directives(folder: Path, job_dir: Path, tasks: Sequence[Task], profile: Profile, stamp: str) -> list[str]:
    """Return the #SBATCH lines of the script for `tasks`, which logs under `folder`."""
    size = len(_groups(tasks, profile))
    options = {
        "job-name": _name(job_dir, stamp),
        "array": f"0-{size - 1}" + (f"%{profile.parallelism}" if profile.parallelism else ""),
        **with_tasks(profile.options(), most_processes(tasks)),
        "signal": f"USR2@{profile.warning}",
        "open-mode": "append",
        "output": folder.absolute() / "logs" / "%A_%a.log",
    }
    return [f"#SBATCH {flag}" for flag in flags(escaped(options))]


def emit(folder: Path, tasks: Sequence[Task], contexts: Contexts, profile: Profile, figures: bool) -> None:
    """Write the script. Each has its own manifest and code, so an array that is already queued is not disturbed."""
    folder = folder.absolute()
    job_dir = job_dir_of(contexts)
    stamp = new_stamp()
    (folder / "logs").mkdir(parents=True, exist_ok=True)
    # Both stages, since the script may be run again at any point.
    groups = _groups([task.model_copy(update={"stages": ["train", "score"]}) for task in tasks], profile)
    code = folder / f"code-{stamp}"
    snapshot(code)
    contents = Manifest(contexts=contexts, device=profile.device, figures=figures, groups=groups)
    manifest = contents.write(folder / f"manifest-{stamp}.json")
    step = srun_flags(profile.options(), most_processes(tasks))
    lines = [
        "#!/bin/bash",
        f"# {pluralize(len(tasks), 'run')} of fatbench. Submit it again to retry: finished work is never repeated.",
        *directives(folder, job_dir, tasks, profile, stamp),
        "",
        *setup_lines(code, profile),
        "",
        "# Through srun, since the warning before the time limit reaches job steps only.",
        " ".join(["srun --unbuffered", *step, PYTHON, "-m bench.launch.slurm.array_job \\"]),
        f"    {shlex.quote(str(manifest))}",
    ]
    write_text(folder / "array.sbatch", "\n".join(lines) + "\n")
    for index, group in enumerate(groups):
        for task in group:
            if not has_live_job(task.folder):
                awaited = Submitted(
                    measurements=task.measurements,
                    code=task.code,
                    emitted=(_name(job_dir, stamp), index),
                    folder=folder_key(task.folder.experiment_dir),
                )
                awaited.write(task.folder.submitted_file, durable=False)
    print_stderr(
        f"Wrote {pluralize(len(groups), 'task')}. Submit with: sbatch {shlex.quote(str(folder / 'array.sbatch'))}"
    )


def _groups(tasks: Sequence[Task], profile: Profile) -> list[list[Task]]:
    return round_robin(tasks, min(profile.max_queued, slurm_queue.max_array_size() or profile.max_queued))


def _name(job_dir: Path, stamp: str) -> str:
    return f"{job_name(job_dir, 'array')}-{stamp}"
