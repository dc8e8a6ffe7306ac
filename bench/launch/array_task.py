"""One run of a grid, picked by the index of the array task that this process is, as slurm/table1.sbatch does."""

import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

from bench.core import slurm_queue
from bench.core.errors import BadInput
from bench.core.formatting import pluralize
from bench.launch.launcher import Options
from bench.launch.prepare import context_of, missing_work, prepare
from bench.launch.slurm import array_job
from bench.launch.slurm.ownership import record_of_user_job
from bench.launch.status import has_live_job
from bench.planning.planner import Plan
from bench.records.locks import Lock
from bench.records.storage import Unreadable


def run_array_task(plans: Sequence[Plan], options: Options) -> int:
    """Train and score the run that has this array task's index, and return the exit status."""
    runs = [(plan, spec) for plan in plans for spec in plan.specs]
    index = os.environ.get("SLURM_ARRAY_TASK_ID", "")
    if not index.isdecimal() or int(index) >= len(runs):
        raise BadInput(
            f"this grid has {pluralize(len(runs), 'run')}: use --array-task in a job with --array=0-{len(runs) - 1}"
        )
    plan, spec = runs[int(index)]
    for source in (source for each in plans for source in each.downloads):
        raise BadInput(f"{source.name} is not at {source.path}: on the login node, launch once with --fetch")
    first = 0
    for each in plans:
        _create_run_folders(each, first)
        first += len(each.specs)
    own = replace(plan, specs=[spec])
    with Lock.wait_for(plan.experiment_dir / "claims", "launch"):
        tasks = missing_work(own, redo=False) if slurm_queue.own_restarts() else prepare(own, redo=options.redo)
    if not tasks:
        return 0
    group = [tasks[0].model_copy(update={"stages": ["train", "score"]})]
    contexts = {plan.experiment_dir: context_of(plan, options.save_every)}
    device = options.profile.device
    manifest = array_job.Manifest(contexts=contexts, device=device, figures=options.figures, groups=[group])
    status = array_job.work(manifest, 0)
    array_job.exit_if_group_is_open(status)
    return status


def _create_run_folders(plan: Plan, first: int) -> None:
    """Create every run's folder, so that the table lists those yet to start. `first` is the first one's index."""
    with Lock.wait_for(plan.experiment_dir / "claims", "launch"):
        new = [spec for spec in plan.specs if not plan.folder(spec).spec_file.exists()]
        prepare(replace(plan, specs=new), redo=False)
        _record_pending_tasks(plan, first)


def _record_pending_tasks(plan: Plan, first: int) -> None:
    """Record the array's waiting tasks, so that `status` shows their runs as queued."""
    known = slurm_queue.jobs(fresh=True) or {}
    for index, spec in enumerate(plan.specs, first):
        sibling = f"{os.environ.get('SLURM_ARRAY_JOB_ID')}_{index}"
        if sibling not in known or known[sibling].state != "PENDING":
            continue
        run = plan.folder(spec)
        with suppress(Unreadable):  # the run's own task replaces a damaged record
            if not has_live_job(run):
                record = record_of_user_job(plan.experiment_dir, {sibling: ""}, plan.measurements)
                record.write(run.submitted_file, durable=False)
