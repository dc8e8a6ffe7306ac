"""The doctor's checks as one short SLURM job, with the same resources as the grid's jobs."""

import signal
import time
from pathlib import Path

import torch

from bench.core import slurm_queue
from bench.core.cli import print_stderr
from bench.core.device import job_threads
from bench.core.files import write_text
from bench.core.snapshot import snapshot
from bench.launch.estimate import doctor_folder
from bench.launch.slurm import submit
from bench.launch.slurm.job_script import check_log_folder, new_stamp
from bench.launch.slurm.profile import Profile
from bench.planning.planner import Plan
from bench.tools.doctor.check_process import PlanArgs
from bench.tools.doctor.checks import Doctor
from bench.tools.doctor.report import Finding, Report

JOB_MINUTES = 30
POLL_SECONDS = 2


def run_checks_in_job(plan_args: PlanArgs, plan: Plan, profile: Profile, at_once: int) -> Report:
    """Queue the job, wait for it and return its report. Ctrl-C cancels it."""
    submit.check_cluster()
    submit.check_profile(profile)
    folder = doctor_folder(plan) / new_stamp()
    check_log_folder(folder)
    snapshot(folder / "code")
    options = submit.job_options("fatbench-doctor", profile) | {"time": min(profile.time or JOB_MINUTES, JOB_MINUTES)}
    options.pop("time-min", None)
    file = folder / "report.json"
    (job,) = submit.queue_calls(folder, profile, options, _run_checks, [(plan_args, at_once, file)])
    print_stderr(f"Queued job {job}, and waiting for it. Its findings so far are in its log, in {folder}.")
    try:
        ending = _wait_for(job)
    finally:
        if job in (slurm_queue.jobs(fresh=True) or {}):
            slurm_queue.run_client("scancel", job)
    if file.name in (path.name for path in folder.iterdir()):  # listed, since NFS remembers that a file was missing
        return Report.model_validate_json(file.read_bytes())
    cure = "Check the profile's requests, time and set-up lines. The job's log is under doctor/ in --results."
    failure = Finding(check="job", subject="on the cluster", outcome="failed", detail=ending, cure=cure)
    return Report(protocol=plan.protocol.name, runs=len(plan.specs), findings=[failure])


def _wait_for(job: str) -> str:
    """Wait until the job has ended or can never start. Return the message to use if it has left no report."""
    while True:
        known = slurm_queue.jobs(fresh=True)
        if known is not None and job not in known:
            ending = slurm_queue.endings([job]).get(job)
            return f"it ended without a report ({ending.how})" if ending else "it ended without a report"
        if known and known[job].is_stuck:
            return f"it can never start ({known[job].reason})"
        time.sleep(POLL_SECONDS)


def _run_checks(plan_args: PlanArgs, at_once: int, file: Path) -> None:
    signal.signal(signal.SIGUSR2, signal.SIG_IGN)  # submitit would requeue the job, which cannot resume
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    torch.set_num_threads(job_threads())
    report = Doctor(plan_args, plan_args.plan(), at_once).run_checks()
    write_text(file, report.model_dump_json())
