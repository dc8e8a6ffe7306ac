"""Launching a plan, from the check of its data to its tables."""

import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import torch

from bench.common.console import say
from bench.common.errors import BadInput
from bench.common.notation import count
from bench.jobs.prepare import context_of, missing_work, prepare
from bench.jobs.tasks import Task
from bench.launch.estimate import estimate
from bench.launch.local import run_locally
from bench.launch.speeds import stored_speeds
from bench.leaderboard.publish import refresh
from bench.plan.planner import Plan
from bench.slurm import sbatch, submit
from bench.slurm.cancel import cancel_stuck, mention_jobs_from_elsewhere
from bench.slurm.follow import follow
from bench.slurm.manifest import check_log_folder
from bench.slurm.profile import Profile, load_profile
from bench.store.claims import Claim
from bench.system import queue
from bench.system.build import check_build

Launcher = Literal["local", "slurm", "sbatch"]


@dataclass(frozen=True)
class Options:
    launcher: Launcher = "local"
    profile: Profile = Profile()  # noqa: RUF009 (it is frozen)
    sbatch_folder: Path | None = None
    workers: int | None = None
    save_every: float = 60
    redo: bool = False
    wait: bool = False
    figures: bool = True
    show: bool = True  # the leaderboard, on stdout


def choose_launcher(requested: str, cluster: Path | None, sbatch_folder: Path | None) -> tuple[Launcher, Profile]:
    """Return the launcher and the cluster profile that the flags ask for.

    Args:
        requested: "local", "slurm" or "auto". That means SLURM if a controller answers and this is not a job already.
        cluster: The file of a cluster profile, if there is one.
        sbatch_folder: Where to write an sbatch script. If it is given, `requested` is ignored.
    """
    profile = load_profile(cluster) if cluster else Profile()
    if sbatch_folder:
        return "sbatch", profile
    if requested != "auto":
        return ("slurm" if requested == "slurm" else "local"), profile
    if queue.own_job() is None and queue.controller_answers():
        return "slurm", profile
    if cluster:
        why = "this is already a SLURM job" if queue.own_job() else "no SLURM controller answers"
        raise BadInput(f"--cluster was given, but {why}: choose with --launcher slurm or --launcher local")
    return "local", profile


def default_protocol(launcher: Launcher) -> tuple[str, str]:
    """Return the name of the protocol to use when none is given, and the reason for that choice."""
    if launcher != "local":
        return "cifar10", "this goes to a cluster"
    if torch.cuda.is_available():
        return "cifar10", "there is a GPU"
    return "digits", "there is no usable GPU"


def confirm(plan: Plan, options: Options) -> None:
    """Ask before a large launch that nobody named."""
    if sys.stdin.isatty() and sys.stderr.isatty() and (tasks := missing_work(plan, redo=options.redo)):
        say(f"{count(len(tasks), 'run')} to do. {_estimate(plan, tasks, options)}\nGo on? [y/N]")
        if sys.stdin.readline().strip().lower() not in ("y", "yes"):
            raise BadInput("nothing was started: try --protocol digits first, or a narrower --grid")


def dry_run(plan: Plan, options: Options) -> None:
    """Print what a launch would do for each run, what it would submit, and what it would take."""
    tasks = missing_work(plan, redo=options.redo)
    stages = {task.run: " and ".join(task.stages) for task in tasks}
    for spec in plan.specs:
        path = plan.folder(spec).path
        print(f"{spec.label}: {stages.get(path, 'done')} ({path.name})")
    if not plan.source.is_present:
        say(f"{plan.source.name} would be downloaded to {plan.source.path.parent}; run names depend on its content.")
    if tasks and options.sbatch_folder:
        say("\n".join(sbatch.directives(options.sbatch_folder, plan.table, tasks, options.profile, "STAMP")))
    elif tasks and options.launcher == "slurm":
        say(submit.preview(plan.table, tasks, options.profile))
    if tasks:
        say(_estimate(plan, tasks, options))


def runs_at_once(options: Options, tasks: int) -> int:
    """Return how many of this many runs may be training at one time."""
    if options.launcher == "local":
        return options.workers or torch.cuda.device_count() or torch.get_num_threads()
    return options.profile.parallelism or tasks


def device_kind(options: Options) -> Literal["cpu", "cuda"]:
    """Return the kind of device that the launch's runs will have."""
    if options.launcher != "local":
        return options.profile.device
    return "cuda" if torch.cuda.is_available() else "cpu"


def _estimate(plan: Plan, tasks: Sequence[Task], options: Options) -> str:
    speeds = stored_speeds(plan, device_kind(options))
    return estimate(plan, tasks, runs_at_once(options, len(tasks)), speeds).text


def launch(plan: Plan, options: Options) -> int:
    """Do or submit the plan's missing work, and return how many runs failed: 0 if they are not waited for."""
    context = context_of(plan, options.save_every)
    if options.launcher == "slurm":
        submit.check_cluster()
        submit.check_profile(options.profile)
        cancel_stuck(plan.table)
    if options.launcher == "local":
        check_build()
    else:
        check_log_folder(options.sbatch_folder or plan.table)
    # One launch at a time, so that the second of two sees what the first has queued.
    with Claim.wait_for(plan.table / "claims", "launch"):
        mention_jobs_from_elsewhere(plan.table)
        tasks = prepare(plan, redo=options.redo)
        say(
            f"{count(len(plan.specs), 'run')} in {plan.table}: {len(plan.specs) - len(tasks)} done, {len(tasks)} to do."
        )
        if tasks and options.launcher == "slurm":
            submit.submit(plan.table, tasks, context, options.profile, options.figures)
    if tasks and options.sbatch_folder:
        sbatch.emit(options.sbatch_folder, plan.table, tasks, context, options.profile, options.figures)
        return 0
    failures = 0
    if tasks and options.launcher == "local":
        failures = run_locally(plan, tasks, context, options.workers)
    elif tasks and not options.wait:
        say("The tables are written as scores arrive. Follow the runs with python -m bench.status.")
        return 0
    elif tasks:
        failures = follow(plan.table, tasks)
    refresh(plan.table, figures=options.figures, show=plan.measurements[0] if options.show else None)
    return failures
