"""Launching one or several plans, from the check of their data to their tables."""

import sys
from argparse import Namespace
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import torch

from bench.core import slurm_queue
from bench.core.cli import print_stderr
from bench.core.device import usable_gpus
from bench.core.errors import BadInput
from bench.core.formatting import pluralize
from bench.core.progress import show_progress
from bench.launch.estimate import estimate_text
from bench.launch.local import run_locally
from bench.launch.memory_check import check_memory
from bench.launch.prepare import context_of, missing_work, prepare
from bench.launch.slurm import sbatch, submit
from bench.launch.slurm.cancel import cancel_stuck, warn_of_jobs_from_elsewhere
from bench.launch.slurm.job_script import check_log_folder
from bench.launch.slurm.ownership import job_dir_of
from bench.launch.slurm.profile import Profile, load_profile
from bench.launch.status import latest_metrics
from bench.launch.tasks import Task
from bench.planning.planner import Plan
from bench.planning.sweep import swept_values
from bench.records.locks import Lock
from bench.records.run_folder import find_runs
from bench.reporting.leaderboard.write import write_experiment, write_index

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

    @property
    def cluster(self) -> Profile | None:
        """The profile, unless the work is done on this machine."""
        return None if self.launcher == "local" else self.profile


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
    if slurm_queue.own_job() is None and slurm_queue.controller_answers():
        return "slurm", profile
    if cluster:
        why = "this is already a SLURM job" if slurm_queue.own_job() else "no SLURM controller answers"
        raise BadInput(f"--cluster was given, but {why}: choose with --launcher slurm or --launcher local")
    return "local", profile


def options_from(flags: Namespace, *, here: bool = False) -> Options:
    """Return the options that the flags of `add_launch_flags` give. Work that is done `here` needs no cluster."""
    launcher, profile = choose_launcher("local" if here else flags.launcher, flags.cluster, flags.emit_sbatch)
    if flags.workers and launcher != "local":
        raise BadInput("--workers is for local runs: add --launcher local, or set parallelism in the cluster profile")
    return Options(launcher, profile, flags.emit_sbatch, flags.workers, wait=flags.wait, figures=not flags.no_figures)


def default_protocol(launcher: Launcher) -> str:
    """Return the name of the protocol to use when none is given, and say why."""
    if launcher != "local":
        protocol, why = "cifar10", "this goes to a cluster"
    elif torch.cuda.is_available():
        protocol, why = "cifar10", "there is a GPU"
    else:
        protocol, why = "digits", "there is no usable GPU"
    print_stderr(f"Protocol {protocol}, since {why}. Choose another with --protocol.")
    return protocol


def confirm(plans: Sequence[Plan], options: Options) -> None:
    """Ask for confirmation on a terminal, before a large launch under the default protocol."""
    if not (sys.stdin.isatty() and sys.stderr.isatty()):
        return
    if tasks := [task for plan in plans for task in missing_work(plan, redo=options.redo)]:
        print_stderr(f"{pluralize(len(tasks), 'run')} to do. {_estimate(plans, tasks, options)}\nGo on? [y/N]")
        if sys.stdin.readline().strip().lower() not in ("y", "yes"):
            raise BadInput("nothing was started: try --protocol digits first, or a narrower --grid")


def dry_run(plans: Sequence[Plan], options: Options) -> None:
    """Print what a launch would do for each run, what it would submit, and what it would take."""
    tasks = [task for plan in plans for task in missing_work(plan, redo=options.redo)]
    check_memory(plans, options.cluster, tasks)
    stages = {task.run: task.summary for task in tasks}
    swept = swept_values(plans)
    for plan in plans:
        for spec in plan.specs:
            run = plan.folder(spec)
            idle = "paused" if run.paused_after() else "done"
            print(f"{spec.label}{swept[plan.experiment_dir]}: {stages.get(run.path, idle)} ({run.path.name})")
    for source in dict.fromkeys(source for plan in plans for source in plan.downloads):
        print_stderr(f"{source.name} would be downloaded to {source.path.parent}; run names depend on its content.")
    job_dir = job_dir_of(swept)
    if tasks and options.sbatch_folder:
        print_stderr("\n".join(sbatch.directives(options.sbatch_folder, job_dir, tasks, options.profile, "STAMP")))
    elif tasks and options.launcher == "slurm":
        print_stderr(submit.preview(job_dir, tasks, options.profile))
    # An estimate counts the passes of the protocol's network, which a list's checkpoints need not have.
    if tasks and not plans[0].specs[0].external:
        print_stderr(_estimate(plans, tasks, options))


def runs_at_once(options: Options, tasks: int) -> int:
    """Return how many of this many runs may be training at one time."""
    if options.launcher == "local":
        return options.workers or usable_gpus() or torch.get_num_threads()
    return options.profile.parallelism or tasks


def device_kind(options: Options) -> Literal["cpu", "cuda"]:
    """Return the kind of device that the launch's runs will have."""
    if options.launcher != "local":
        return options.profile.device
    return "cuda" if torch.cuda.is_available() else "cpu"


def _estimate(plans: Sequence[Plan], tasks: Sequence[Task], options: Options) -> str:
    """Return a line on what each plan's tasks will take."""
    swept = swept_values(plans)
    at_once = runs_at_once(options, len(tasks))
    kind = device_kind(options)
    lines = []
    for plan in plans:
        if own := [task for task in tasks if task.folder.experiment_dir == plan.experiment_dir]:
            lines.append(estimate_text(plan, own, at_once, kind) + swept[plan.experiment_dir])
    return "\n".join(lines)


def launch(plans: Sequence[Plan], options: Options) -> int:
    """Do or submit the plans' missing work, and return how many runs failed: 0 if they are not waited for."""
    check_memory(plans, options.cluster)
    contexts = {plan.experiment_dir: context_of(plan, options.save_every) for plan in plans}
    job_dir = job_dir_of(contexts)
    if options.launcher == "slurm":
        submit.check_cluster()
        submit.check_profile(options.profile)
        cancel_stuck(contexts)
    if options.launcher != "local":
        check_log_folder(options.sbatch_folder or job_dir)
    with ExitStack() as locks:
        # One launch at a time, so that the second of two sees what the first has queued. The order rules out deadlock.
        for experiment_dir in sorted(contexts):
            locks.enter_context(Lock.wait_for(experiment_dir / "claims", "launch"))
        tasks = _prepared(plans, options)
        if tasks and options.launcher == "slurm":
            submit.submit(tasks, contexts, options.profile, options.figures)
    if tasks and options.sbatch_folder:
        sbatch.emit(options.sbatch_folder, tasks, contexts, options.profile, options.figures)
        return 0
    failures = 0
    if tasks and options.launcher == "local":
        failures = run_locally(plans, tasks, contexts, options.workers)
    elif tasks and not options.wait:
        print_stderr("The tables are written as scores arrive. Follow the runs with python -m bench.status.")
        return 0
    elif tasks:
        failures = submit.follow(job_dir, tasks)
    for plan in plans:
        _show_results(plan, options)
    write_index(plans[0].experiment_dir.parent)
    return failures


def _show_results(plan: Plan, options: Options) -> None:
    """Write the plan's tables. Print the loss of each paused run, and the leaderboard unless all are paused."""
    paused = [run for run in map(plan.folder, plan.specs) if plan.stop_after and run.paused_after()]
    for run in paused:
        print(f"{run.spec.label}: paused after epoch {run.paused_after()}{latest_metrics(run)}")
    if paused:
        print_stderr("The same command without --stop-after trains them to the end.")
    show = options.show and len(paused) < len(plan.specs)
    with show_progress("Writing the tables and figures" if options.figures else "Writing the tables"):
        write_experiment(plan.experiment_dir, figures=options.figures, show=plan.measurements if show else ())


def _prepared(plans: Sequence[Plan], options: Options) -> list[Task]:
    swept = swept_values(plans)
    tasks = []
    for plan in plans:
        warn_of_jobs_from_elsewhere(plan.experiment_dir, find_runs(plan.experiment_dir))
        runs = len(plan.specs)
        with show_progress(f"Preparing {pluralize(runs, 'run')}"):
            own = prepare(plan, redo=options.redo)
        where = f"{plan.experiment_dir}{swept[plan.experiment_dir]}"
        print_stderr(f"{pluralize(runs, 'run')} in {where}: {runs - len(own)} done, {len(own)} to do.")
        tasks += own
    return tasks
