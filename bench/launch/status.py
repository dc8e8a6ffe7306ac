"""What each run is doing, read from its folder and from SLURM's queue."""

import os
import re
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from bench.core import slurm_queue
from bench.core.formatting import format_duration
from bench.launch.slurm.ownership import is_from_elsewhere, is_named_for, is_own, was_own
from bench.records.damage import damaged_files, needs_training_again
from bench.records.differences import differences_by_name, shared_settings
from bench.records.locks import held_locks
from bench.records.progress import Submitted
from bench.records.run_folder import RunFolder, find_runs
from bench.records.scores import Measurement
from bench.records.specs import Stage
from bench.records.storage import Unreadable

LOG_TAIL_BYTES = 20_000
# Only these words of SLURM's messages are taken: the rest names the node, and a cause goes into the records.
ENDINGS = "CANCELLED|TIME LIMIT|PREEMPTION|NODE FAILURE|Out Of Memory|oom.kill|Killed|Segmentation fault"


@dataclass(frozen=True)
class State:
    name: Literal["queued", "running", "done", "paused", "failed", "stopped", "damaged"]
    detail: str = ""
    log: Path | None = None
    lost_job: str | None = None  # one that ended without a result

    @property
    def is_active(self) -> bool:
        return self.name in ("queued", "running")


def run_state(run: RunFolder, measurements: Sequence[Measurement] | None = None) -> State:
    """Return the run's state with respect to `measurements`, by default all that were requested.

    A lost job's ending comes from its log. `with_accounting` asks sacct for it.
    """
    wanted = run.requested() if measurements is None else list(measurements)
    # Liveness is read first: a worker writes its result before it releases its lock.
    submitted = jobs_of(run)
    waiting = live_jobs(run.experiment_dir, submitted)
    held = held_locks(run.locks)
    if run.is_trained() and not run.unscored(wanted):
        return State("done")
    stage = next_stage(run)
    jobs = submitted.score if stage == "score" else submitted.train
    log = next(
        (path for name in jobs.values() if (path := Path(os.path.normpath(run.experiment_dir / name))).is_file()),
        run.log_file,
    )
    if held:
        return State("running", progress_text(run), log)
    if failure := run.failure():
        return State("failed", f"in {'training' if failure.stage == 'train' else 'scoring'}: {failure.cause}", log)
    if jobs and not slurm_queue.can_see(run.submitted_file):
        return State("stopped", f"or queued as job {next(iter(jobs))}, which cannot be seen from here")
    if awaited := [job for job in jobs if job in waiting]:
        return _queued(awaited[0], stage)
    if epoch := run.paused_after():
        return State("paused", f"after epoch {epoch}{latest_metrics(run)}")
    if is_from_elsewhere(run.experiment_dir, submitted):
        return State("stopped", "its jobs point at the path that this folder was moved or copied from: launch again")
    if jobs:
        return _lost(next(iter(jobs)), _slurm_message(log) or "cancelled or killed", log)
    progress = run.progress()
    if not progress or progress.stage != stage:
        return State("stopped", f"yet to {stage}")
    return State("stopped", f"at {progress.detail}{latest_metrics(run) if stage == 'train' else ''}")


def with_accounting(states: Mapping[RunFolder, State]) -> dict[RunFolder, State]:
    """Return the states with SLURM's account of how each lost job ended. One call of sacct serves them all."""
    lost = {run: state.lost_job for run, state in states.items() if state.lost_job}
    endings = slurm_queue.endings(lost.values())
    explained = dict(states)
    for run, job in lost.items():
        if job in endings and was_own(run.experiment_dir, run.submitted(), job, endings[job].name):
            explained[run] = _lost(job, endings[job].how, states[run].log)
    return explained


def _lost(job: str, ending: str, log: Path | None) -> State:
    return State("failed", f"job {job} ended without a result ({ending})", log, lost_job=job)


def _queued(job: str, stage: Stage) -> State:
    known = (slurm_queue.jobs() or {}).get(job)
    if known and known.is_stuck:
        return State("failed", f"job {job} can never start ({known.reason}): correct the profile, and launch again")
    reason = f" ({known.reason})" if known and known.reason != "None" else ""
    return State("queued", f"to {stage} in job {job}{reason}")


def next_stage(run: RunFolder) -> Stage:
    """Return "train" until the run is trained, and "score" from then on."""
    return "score" if run.is_trained() else "train"


def progress_text(run: RunFolder) -> str:
    """Return a few words on how far a running run is, with the time left if that is known."""
    progress = run.progress()
    if not progress or progress.stage != next_stage(run):
        return "starting"
    left = f", about {format_duration(progress.seconds_left)} left" if progress.seconds_left else ""
    return progress.detail + left + (latest_metrics(run) if progress.stage == "train" else "")


def latest_metrics(run: RunFolder) -> str:
    """Return the latest loss and validation accuracies, and any catastrophic overfitting, each after a semicolon."""
    history = run.history()
    if not history:
        return ""
    text = f"; loss {history[-1].loss:.5g}"
    if validated := [epoch for epoch in history if epoch.accuracies]:
        text += f"; after epoch {validated[-1].epoch}: {validated[-1].accuracies}"
    if epoch := run.spec.row.overfitting_epoch(history):
        text += f"; CATASTROPHIC OVERFITTING at epoch {epoch}"
    return text


def jobs_of(run: RunFolder) -> Submitted:
    """Return the run's recorded jobs, or the task of an emitted script if the user has queued that."""
    submitted = run.submitted()
    with suppress(FileNotFoundError):
        if time.time() - run.submitted_file.stat().st_mtime < slurm_queue.CACHE_SECONDS:
            slurm_queue.clear_cache()  # its remembered answer may be older than these jobs
    if submitted.emitted and not live_jobs(run.experiment_dir, submitted, "train"):
        name, index = submitted.emitted
        queued = {job: "" for job in slurm_queue.jobs_with_prefix(name) if job.endswith(f"_{index}")}
        if queued and is_named_for(name, run.experiment_dir, submitted):
            return submitted.model_copy(update={"train": queued, "score": queued})
    return submitted


def has_live_job(run: RunFolder) -> bool:
    """Return whether a job of this folder's is queued or running for the run."""
    return bool(live_jobs(run.experiment_dir, jobs_of(run)))


def record_lost_jobs(folder: Path) -> None:
    """Record the failures of killed jobs, which could not do so themselves. Tables read records only."""
    states = {}
    for run in find_runs(folder):
        with suppress(Unreadable):
            if run.submitted_file.exists() and not run.failure():
                states[run] = run_state(run)
    for run, state in with_accounting(states).items():
        if state.name == "failed":
            run.fail(next_stage(run), state.detail, is_lost_job=True)


def live_jobs(experiment_dir: Path, submitted: Submitted, stage: Stage | None = None) -> dict[str, str]:
    """Return the recorded jobs, of one stage or both, that are this folder's and have not ended, with their logs."""
    jobs = {"train": submitted.train, "score": submitted.score, None: submitted.train | submitted.score}[stage]
    if not jobs or not slurm_queue.is_configured():
        return {}
    known = slurm_queue.jobs()
    if known is None:  # a controller that does not answer may still have them
        return {} if is_from_elsewhere(experiment_dir, submitted) else jobs
    return {job: jobs[job] for job in jobs if job in known and is_own(experiment_dir, submitted, job, known[job])}


def _slurm_message(log: Path) -> str | None:
    if not log.exists():
        return None
    with log.open("rb") as file:
        file.seek(max(0, log.stat().st_size - LOG_TAIL_BYTES))
        lines = file.read().decode(errors="replace").splitlines()
    endings = [ending for line in lines if "error: " in line for ending in re.findall(ENDINGS, line)]
    return endings[-1] if endings else None


def overview(runs: Sequence[RunFolder]) -> dict[Path, list[tuple[str, State]]]:
    """Return each run's label and state, by experiment and in the order of a leaderboard."""
    states = with_accounting({run: _damaged_state(run) or run_state(run) for run in runs})
    by_experiment: dict[Path, list[tuple[str, State]]] = {run.experiment_dir: [] for run in runs}
    for run in sorted(runs, key=_sort_key):
        by_experiment[run.experiment_dir].append((_sort_key(run)[-1], _with_overfitting(run, states[run])))
    return by_experiment


def swept_settings(runs: Sequence[RunFolder]) -> dict[Path, str]:
    """Return the settings in which each experiment differs from others of its protocol, as a suffix in brackets."""
    settings = {}
    for run in runs:
        if run.experiment_dir.name not in settings:
            with suppress(Unreadable):
                settings[run.experiment_dir.name] = shared_settings(run.spec)
    apart = {name: f" ({text})" for name, text in differences_by_name(settings).items() if text}
    return {run.experiment_dir: apart.get(run.experiment_dir.name, "") for run in runs}


def _with_overfitting(run: RunFolder, state: State) -> State:
    """Return the state, with any catastrophic overfitting of a finished training added to its detail."""
    training = None if state.name == "damaged" else run.training()
    if not training or not (epoch := run.spec.row.overfitting_epoch(training.history)):
        return state
    stopped = f", and was stopped after epoch {training.history[-1].epoch}" if training.stopped_early else ""
    detail = f"{state.detail}; CATASTROPHIC OVERFITTING at epoch {epoch}{stopped}"
    return replace(state, detail=detail.removeprefix("; "))


def _damaged_state(run: RunFolder) -> State | None:
    damaged = damaged_files(run)
    if not damaged:
        return None
    names = ", ".join(file.relative_to(run.path).as_posix() for file in damaged)
    remedy = "trains the run again" if needs_training_again(run, damaged) else "makes it again"
    return State("damaged", f"{names}: the launch command {remedy}")


def _sort_key(run: RunFolder) -> tuple[tuple[int, ...], str, int, str]:
    """Return what to sort the run by, with its label last."""
    try:
        spec = run.spec
    except Unreadable:
        return (), "", 0, run.path.name
    return spec.row.order, spec.row.name, spec.seed, spec.label
