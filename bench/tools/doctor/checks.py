"""All of the doctor's checks, in order. A check is left out once an earlier one has shown that it must fail."""

import shutil
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from tempfile import TemporaryFile
from typing import Literal

import torch

from bench.core.cli import print_stderr
from bench.core.device import INSTALL_HINT, build_name, card_problem, device_name, driver_problem, open_device
from bench.core.errors import BadInput
from bench.core.formatting import format_bytes, format_duration
from bench.core.precision import emulation_warning
from bench.core.progress import show_progress
from bench.launch.estimate import Speeds, disk_bytes, estimate, pass_key, step_key, store_speeds
from bench.launch.prepare import missing_work
from bench.launch.tasks import Task
from bench.planning.planner import Plan
from bench.records.versions import versions
from bench.tools.doctor import autotune, float64_check
from bench.tools.doctor.check_process import CheckFailed, CheckProcess, PlanArgs
from bench.tools.doctor.report import Finding, Report
from bench.tools.doctor.resume import check_resume
from bench.tools.doctor.timing import Timed, time_row, time_search

ROW_SECONDS = 0.5
RAISED_CURE = "Find the cause with bench.run --debug for a row, or with bench.evaluate for an attack."


@dataclass
class Doctor:
    plan_args: PlanArgs
    plan: Plan
    at_once: int  # how many runs may train at one time

    def __post_init__(self) -> None:
        software = versions("train", "fatbench", "torch", "pyautoattack")
        self.report = Report(protocol=self.plan.protocol.name, runs=len(self.plan.specs), versions=software)
        self._timed: dict[str, Timed] = {}  # by key, so that what a setting cannot change is timed once

    def run_checks(self) -> Report:
        """Run the checks, say each finding as it comes, and store the speeds for `--dry-run`."""
        for check in (self._check_machine, self._check_steps, self._check_space, self._check_speed):
            if self.report.passed:
                check()
        return self.report

    def _note(self, finding: Finding) -> None:
        self.report.findings.append(finding)
        print_stderr(f"{finding.outcome}: {finding.check} {finding.subject}: {finding.detail}")

    def _check_machine(self) -> None:
        device = torch.device(self.plan_args.device)
        self._note(check_build(self.plan, device))
        if self.report.passed:
            self.report.device = device_name(device)
        self._note(check_data(self.plan))
        self._note(check_writable(self.plan_args.results))

    def _check_space(self) -> None:
        """Only after the rows have passed, since counting their state runs their code in this process."""
        needed = disk_bytes(self.plan, missing_work(self.plan, redo=False), self.at_once)
        self._note(check_space(self.plan_args.results, needed))

    def _check_speed(self) -> None:
        fastest = autotune.fastest_training(self.plan_args, self.plan, self._note)
        fastest += autotune.fastest_search(self.plan_args, self.plan, self._note)
        if self.report.passed and self._time_grid([]) and fastest:
            self._time_grid(fastest)

    def _check_steps(self) -> None:
        with CheckProcess(self.plan_args) as process:

            def passes(
                kind: Literal["fp32", "row", "resume", "attack"],
                name: str,
                check: Callable[..., Finding],
                *arguments: object,
            ) -> bool:
                try:
                    with show_progress(f"Checking {kind} {name}"):
                        finding = process.run(check, *arguments)
                except CheckFailed as error:
                    finding = Finding(check=kind, subject=name, outcome="failed", detail=str(error), cure=RAISED_CURE)
                self._note(finding)
                return finding.outcome != "failed"

            passes("fp32", "products", float64_check.check_fp32)
            for spec in self.plan.rows:
                if passes("row", spec.row.name, float64_check.check_row, spec):
                    passes("resume", spec.row.name, check_resume, spec)
            for name, measurement in dict(float64_check.attacks_of(self.plan)).items():
                passes("attack", name, float64_check.check_attack, name, measurement)

    def _time_grid(self, settings: list[str]) -> bool:
        """Time every row and the attacks, and return whether all ran. The report takes the faster `settings`."""
        plan_args = self.plan_args.with_settings(settings)
        plan = plan_args.plan() if settings else self.plan
        options = " ".join(settings) or "as the protocol sets it"
        print_stderr(f"Timing every row, {options}")
        trials: dict[str, tuple[str, Callable[..., Timed]]] = {
            step_key(plan, spec): (spec.row.name, partial(time_row, spec=spec)) for spec in plan.rows
        }
        trials[pass_key(plan)] = "attacks", time_search
        with CheckProcess(plan_args) as process, show_progress("Timing") as set_step:
            for number, (key, (name, trial)) in enumerate(trials.items(), 1):
                set_step(f"Timing {number}/{len(trials)}, {name}")
                try:
                    if key not in self._timed:
                        self._timed[key] = process.run(partial(trial, seconds=ROW_SECONDS))
                except CheckFailed as error:
                    found = partial(Finding, check="speed", subject=f"{name}, {options}", detail=str(error))
                    if settings:
                        self._note(found(outcome="warning", cure="So these options are not recommended."))
                    else:
                        self._note(found(outcome="failed", cure=autotune.FULL_SIZE_CURE))
                    return False
        self._record_speeds(plan, settings, options, {key: self._timed[key] for key in trials})
        return True

    def _record_speeds(self, plan: Plan, settings: list[str], options: str, timed: dict[str, Timed]) -> None:
        report = self.report
        speeds = Speeds(device=str(report.device), seconds={key: each.seconds for key, each in timed.items()})
        store_speeds(plan, self.plan_args.device, speeds)
        whole = estimate(plan, _whole_grid(plan), self.at_once, speeds)
        hours = whole.training_hours + whole.scoring_hours
        self._note(
            Finding(check="speed", subject=f"the grid, {options}", outcome="ok", detail=format_duration(3600 * hours))
        )
        if not settings or hours < (report.training_hours or 0) + (report.scoring_hours or 0):
            report.settings = settings
            report.step_seconds = {spec.row.name: timed[step_key(plan, spec)].seconds for spec in plan.rows}
            report.training_hours = whole.training_hours
            report.scoring_hours = whole.scoring_hours
            report.peak_bytes = max(each.peak_bytes for each in timed.values())


def _whole_grid(plan: Plan) -> list[Task]:
    """Return tasks for finished runs too, so that two sets of options are compared on the same work."""
    return [
        Task(run=plan.folder(spec).path, stages=["train", "score"], measurements=plan.measurements)
        for spec in plan.specs
    ]


def check_build(plan: Plan, device: torch.device) -> Finding:
    """Check that torch can compute on the device, and that it leaves no GPU idle."""
    name = build_name()
    if problem := card_problem() or driver_problem():
        return Finding(check="build", subject=name, outcome="failed", detail=problem, cure=INSTALL_HINT)
    try:
        open_device(device.type)
    except BadInput as error:
        return Finding(check="build", subject=name, outcome="failed", detail=str(error))
    precisions = {spec.recipe.train.precision for spec in plan.rows}
    wants_bf16 = "bf16" in precisions or plan.protocol.settings.eval.search == "fast"
    if wants_bf16 and (warning := emulation_warning("this grid", device)):
        return Finding(check="build", subject=name, outcome="warning", detail=warning.removeprefix("warning: "))
    return Finding(check="build", subject=name, outcome="ok", detail=f"runs on {device_name(device)}")


def check_data(plan: Plan) -> Finding:
    """Check that the data is there. Planning has read all of it already."""
    name = plan.source.name
    if not plan.source.is_present:
        cure = "Point --data at the folder that has it, or download it with bench.run --fetch."
        return Finding(check="data", subject=name, outcome="failed", detail="it is not under --data", cure=cure)
    data = plan.specs[0].data
    detail = f"{data.train_images:,} training and {data.test_images:,} test images, fingerprint {data.fingerprint}"
    return Finding(check="data", subject=name, outcome="ok", detail=detail)


def check_writable(results: Path) -> Finding:
    """Check that files can be made under `results`."""
    found = partial(Finding, check="disk", subject="--results")
    try:
        results.mkdir(parents=True, exist_ok=True)
        TemporaryFile(dir=results).close()
    except OSError as error:
        return found(outcome="failed", detail=f"it cannot be written ({error.strerror})", cure="Choose another.")
    return found(outcome="ok", detail="it can be written")


def check_space(results: Path, needed: int) -> Finding:
    """Check that there is room for `needed` bytes under `results`."""
    found = partial(Finding, check="disk", subject="--results")
    free = shutil.disk_usage(results).free
    detail = f"the grid needs up to {format_bytes(needed)}, and {format_bytes(free)} is free, quotas aside"
    if needed > free:
        return found(outcome="failed", detail=detail, cure="Free some space, choose another, or run fewer at once.")
    return found(outcome="ok", detail=detail)
