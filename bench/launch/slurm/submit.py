"""Submitting through submitit, and following the jobs: a training array, scoring arrays and a job for the tables."""

import os
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from bench.core import slurm_queue
from bench.core.cli import print_stderr
from bench.core.errors import BadInput
from bench.core.formatting import pluralize
from bench.core.snapshot import snapshot
from bench.launch.monitor import Monitor
from bench.launch.slurm import array_job, job_script
from bench.launch.slurm.arrays import Array, plan_arrays
from bench.launch.slurm.cancel import cancel_kind
from bench.launch.slurm.job_script import flags, for_job
from bench.launch.slurm.ownership import KINDS, folder_key, job_dir_of, job_name, origins
from bench.launch.slurm.profile import NO_ANSWER, Options, Profile, stands_for
from bench.launch.status import jobs_of, live_jobs, record_lost_jobs, run_state, with_accounting
from bench.launch.tasks import Contexts, Task
from bench.records.progress import Submitted

# Sites set these for their users. As variables they would override the profile, so they only fill its gaps.
SITE_DEFAULTS = ("account", "partition", "qos", "reservation")
# Polling slows down as time passes, to spare the controller.
FIRST_POLL_SECONDS = 1
LAST_POLL_SECONDS = 30
SLOWDOWN = 1.02
TABLES_JOB_SECONDS = 30


def check_cluster() -> None:
    """Raise BadInput unless SLURM is set up here and its controller answers."""
    if not slurm_queue.is_configured():
        raise BadInput("SLURM is not set up on this machine: go to a login node, or use --launcher local")
    if slurm_queue.jobs(fresh=True) is None:
        raise BadInput("the SLURM controller does not answer: try again later, or use --launcher local")


def check_profile(profile: Profile) -> None:
    """Refuse or warn of options that suit an emitted script, but not the jobs that fatbench submits itself."""
    for option, value in profile.options().items():
        if stands_for(option, NO_ANSWER):
            raise BadInput(
                f"with extra.{option}, sbatch would not tell fatbench which job it has queued: "
                "remove it from the profile, or use --emit-sbatch"
            )
        if stands_for(option, ["clusters"]) and value != slurm_queue.cluster_name():
            print_stderr(
                f"warning: extra.{option} sends jobs to another cluster. From here, status shows them as failed, "
                "--cancel misses them and a second launch queues them again: use a login node of that cluster."
            )
        if stands_for(option, ["kill-on-invalid-dep"]) and value != "yes":
            print_stderr(
                f"warning: extra.{option} does not hold for scoring jobs, which must end if their training fails"
            )


def preview(job_dir: Path, tasks: Sequence[Task], profile: Profile) -> str:
    """Return the sbatch options of each job, with names in place of ids."""
    check_profile(profile)
    lines = []
    for array in _arrays(job_dir, tasks, profile):
        options = _array_options(job_dir, array, for_job(profile, tasks, array.processes), "TRAINING")
        options |= _added_by_submitit(job_dir, array, profile)
        lines.append(f"{_described(array)}:\n  sbatch {' '.join(flags(options))}")
    options = _tables_options(job_dir, for_job(profile, tasks), ["ALL"]) | _added_by_submitit(job_dir, None, profile)
    return "\n".join([*lines, f"1 task to write the tables:\n  sbatch {' '.join(flags(options))}"])


def submit(tasks: Sequence[Task], contexts: Contexts, profile: Profile, figures: bool) -> None:
    """Queue arrays for the tasks that have no job yet, and a last job that writes the tables."""
    check_cluster()
    job_dir = job_dir_of(contexts)
    arrays = _arrays(job_dir, tasks, profile)
    if not arrays and (slurm_queue.jobs_with_prefix(job_name(job_dir, "tables")) or not _working_jobs(job_dir)):
        print_stderr("Nothing to submit: all that is missing is queued or running.")
        return
    cancel_kind(job_dir, "tables")  # a new one takes its place, which also waits for the new jobs
    folder = job_dir / "slurm" / job_script.new_stamp()
    snapshot(folder / "code")
    training = ""
    for number, array in enumerate(arrays):
        manifest = array_job.Manifest(contexts=contexts, device=profile.device, figures=False, groups=array.groups)
        path = str(manifest.write(folder / f"manifest-{number}.json"))
        calls = [(path, index) for index in range(len(array.groups))]
        # However a task with several runs ends, those that it has trained must still be scored.
        teardown = ["exit 0"] if array.stage == "train" and len(array.groups[0]) > 1 else []
        options = _array_options(job_dir, array, for_job(profile, tasks, array.processes), training)
        jobs = queue_calls(folder, profile, options, array_job.run_group, calls, teardown, array.processes)
        _record(array, jobs, folder)
        name = jobs[0].partition("_")[0]
        if array.stage == "train":
            training = name
        print_stderr(f"Queued job {name}: {_described(array)}.")
    options = _tables_options(job_dir, for_job(profile, tasks), _working_jobs(job_dir))
    (last,) = queue_calls(folder, profile, options, array_job.write_tables, [(str(job_dir), figures)])
    print_stderr(f"Queued job {last}: writes the tables in {job_dir} when those have ended.")


def _arrays(job_dir: Path, tasks: Sequence[Task], profile: Profile) -> list[Array]:
    others = len(slurm_queue.jobs() or {}) - len(slurm_queue.jobs_with_prefix(job_name(job_dir, "tables")))
    max_size = slurm_queue.max_array_size() or profile.max_queued
    arrays = plan_arrays(tasks, profile.max_queued - others - 1, max_size, profile.scoring_tasks)
    if arrays and arrays[-1].groups[0][0].parts < profile.scoring_tasks:
        print_stderr(
            f"warning: max_queued leaves no room for {profile.scoring_tasks} scoring_tasks, so each run gets one"
        )
    return arrays


def _working_jobs(job_dir: Path) -> list[str]:
    slurm_queue.clear_cache()
    jobs = [job for kind in KINDS if kind != "tables" for job in slurm_queue.jobs_with_prefix(job_name(job_dir, kind))]
    return slurm_queue.arrays_of(jobs)


def _described(array: Array) -> str:
    runs = sum(len(group) for group in array.groups)
    return f"{pluralize(len(array.groups), 'task')} to {array.stage} {pluralize(runs, 'run')}"


def _array_options(job_dir: Path, array: Array, profile: Profile, training: str) -> Options:
    options = job_script.with_tasks(job_options(job_name(job_dir, array.stage), profile), array.processes)
    if array.after == "training":
        # An array of one is submitted as a plain job, which has no index to match.
        kind = "aftercorr" if len(array.groups) > 1 else "afterok"
        return options | {"dependency": f"{kind}:{training}", "kill-on-invalid-dep": "yes"}
    return options | _after_any(array.after)


def _tables_options(job_dir: Path, profile: Profile, jobs: Sequence[str]) -> Options:
    return job_options(job_name(job_dir, "tables"), profile, for_tables=True) | _after_any(jobs)


def job_options(name: str, profile: Profile, *, for_tables: bool = False) -> Options:
    """Return the sbatch options that the site and the profile give to a job."""
    site = {key: value for key in SITE_DEFAULTS if (value := os.environ.get(f"SBATCH_{key.upper()}"))}
    return {"job-name": name, **site, **profile.options(for_tables=for_tables)}


def _after_any(jobs: Sequence[str]) -> Options:
    return {"dependency": f"afterany:{':'.join(jobs)}"} if jobs else {}


def _added_by_submitit(job_dir: Path, array: Array | None, profile: Profile) -> Options:
    size = len(array.groups) if array else 1
    indices = {"array": f"0-{size - 1}%{min(size, profile.parallelism or size)}"} if size > 1 else {}
    log = job_dir / "slurm" / "STAMP" / f"{'%A_%a' if size > 1 else '%j'}_0_log.out"
    return {**indices, "signal": f"USR2@{profile.warning}", "open-mode": "append", "output": str(log)}


def queue_calls(
    folder: Path,
    profile: Profile,
    options: Options,
    function: Callable[..., None],
    calls: Sequence[tuple[Any, ...]],
    teardown: Sequence[str] = (),
    processes: int = 1,
) -> list[str]:
    """Queue a task for each call of `function`, to run the code that is copied in `folder`. Return their ids."""
    import submitit

    executor = submitit.SlurmExecutor(folder, python=job_script.PYTHON)
    written = job_script.escaped(options)
    # Given by name where submitit has a default of its own, which would otherwise stand beside ours.
    named = {key.replace("-", "_"): written.get(key) for key in ("job-name", "time", "nodes")}
    executor.update_parameters(
        **named,
        wckey=None,
        additional_parameters={key: value for key, value in written.items() if key.replace("-", "_") not in named},
        array_parallelism=profile.parallelism or len(calls),
        signal_delay_s=profile.warning,
        stderr_to_stdout=True,
        setup=job_script.setup_lines(folder / "code", profile),
        teardown=list(teardown),
        srun_args=job_script.srun_flags(options, processes),
    )
    configuration = {key: value for key, value in os.environ.items() if key.startswith("SLURM_CONF")}
    try:
        # Inside an allocation, its variables would leak into the new jobs.
        with submitit.helpers.clean_env():
            os.environ.update(configuration)
            return [queued.job_id for queued in executor.map_array(function, *zip(*calls, strict=True))]
    except submitit.core.utils.FailedSubmissionError:
        raise BadInput(
            "sbatch did not name the job that it was given. End any that is queued with python -m bench.status "
            "--cancel, and use --emit-sbatch at this site."
        ) from None
    except submitit.core.utils.FailedJobError as error:
        reason = " ".join(str(error).replace("sbatch: error: ", "").split())
        raise BadInput(
            f"sbatch refused a job: {reason}\nAny job listed above stays queued. Correct the cluster profile (lower "
            "max_queued if a limit was reached), and the same command submits the rest."
        ) from None


def _record(array: Array, jobs: Sequence[str], folder: Path) -> None:
    for queued, group in zip(jobs, array.groups, strict=True):
        for task in group:
            job_log = {queued: os.path.relpath(folder / f"{queued}_0_log.out", task.folder.experiment_dir)}
            if array.stage == "train":
                submitted = Submitted(train=job_log, code=task.code, folder=folder_key(task.folder.experiment_dir))
            else:
                submitted = _with_scoring(task, array, job_log)
            submitted.write(task.folder.submitted_file, durable=False)


def _with_scoring(task: Task, array: Array, job_log: dict[str, str]) -> Submitted:
    """Return the run's record of jobs, with a scoring job added."""
    experiment_dir = task.folder.experiment_dir
    before = task.folder.submitted() if array.after == "training" else jobs_of(task.folder)
    earlier = before.score if task.part else live_jobs(experiment_dir, before, "score")
    # Its measurements count as submitted only once all parts are queued.
    measurements = task.measurements if task.part == task.parts - 1 else []
    return Submitted(
        train=before.train,
        score=earlier | job_log,
        measurements=measurements,
        code=before.code,
        folder=folder_key(experiment_dir),
        origins=origins(live_jobs(experiment_dir, before)),
    )


def follow(job_dir: Path, tasks: Sequence[Task]) -> int:
    """Show the tasks' progress until none is queued or running, and return how many did not finish."""
    print_stderr("Following the jobs. Ctrl-C stops following, and leaves them running.")
    active = list(tasks)
    failures = 0
    pause = float(FIRST_POLL_SECONDS)
    with Monitor(tasks) as monitor:
        while active:
            time.sleep(pause)
            pause = min(LAST_POLL_SECONDS, pause * SLOWDOWN)
            found = {task.folder: run_state(task.folder, task.measurements) for task in active}
            found = with_accounting(found)
            states = [(task, found[task.folder]) for task in active]
            for task, state in states:
                if state.name == "done" or (state.name == "paused" and task.stop_after):
                    monitor.finished(task, None, state.log)
                elif not state.is_active:
                    failures += 1
                    monitor.finished(task, state.detail, state.log)
            active = [task for task, state in states if state.is_active]
            monitor.show([task for task, state in states if state.name == "running"])
    record_lost_jobs(job_dir)
    deadline = time.monotonic() + TABLES_JOB_SECONDS
    while not failures and slurm_queue.jobs_with_prefix(job_name(job_dir, "tables")) and time.monotonic() < deadline:
        time.sleep(FIRST_POLL_SECONDS)
    return failures
