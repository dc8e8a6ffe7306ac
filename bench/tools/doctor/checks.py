"""All of the doctor's checks, in order. A check is left out once an earlier one has shown that it must fail."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Literal

import torch

from bench.core.cli import say
from bench.core.device import device_name
from bench.core.formatting import show_duration
from bench.launch.estimate import Speeds, estimate, pass_key, step_key, store_speeds
from bench.launch.prepare import missing_work
from bench.launch.tasks import Task
from bench.planning.planner import Plan
from bench.records.versions import versions
from bench.tools.doctor import autotune, float64_check, machine
from bench.tools.doctor.check_process import CheckFailed, CheckProcess, PlanArgs
from bench.tools.doctor.report import Finding, Report
from bench.tools.doctor.resume import check_resume
from bench.tools.doctor.timing import Timed, time_row, time_search

ROW_SECONDS = 0.5
RAISED_CURE = "Find the cause with bench.run --debug for a row, or with bench.evaluate for an attack."


@dataclass
class Examination:
    referral: PlanArgs
    plan: Plan
    at_once: int  # how many runs may train at one time

    def __post_init__(self) -> None:
        software = versions("train", "fatbench", "torch", "pyautoattack")
        self.report = Report(protocol=self.plan.protocol.name, runs=len(self.plan.specs), versions=software)
        self._timed: dict[str, Timed] = {}  # by key, so that what a setting cannot change is timed once

    def carry_out(self) -> Report:
        """Run the checks, say each finding as it comes, and store the speeds for `--dry-run`."""
        for check in (self._check_machine, self._check_steps, self._check_space, self._check_speed):
            if self.report.passed:
                check()
        return self.report

    def _note(self, finding: Finding) -> None:
        self.report.findings.append(finding)
        say(f"{finding.outcome}: {finding.check} {finding.subject}: {finding.detail}")

    def _check_machine(self) -> None:
        device = torch.device(self.referral.device)
        self._note(machine.check_build(self.plan, device))
        if self.report.passed:
            self.report.device = device_name(device)
        self._note(machine.check_data(self.plan))
        self._note(machine.check_writable(self.referral.results))

    def _check_space(self) -> None:
        """Only after the rows have passed, since counting their state runs their code in this process."""
        needed = estimate(self.plan, missing_work(self.plan, redo=False), self.at_once).disk_bytes
        self._note(machine.check_space(self.referral.results, needed))

    def _check_speed(self) -> None:
        fastest = autotune.fastest_training(self.referral, self.plan, self._note)
        fastest += autotune.fastest_search(self.referral, self.plan, self._note)
        if self.report.passed and self._time_grid([]) and fastest:
            self._time_grid(fastest)

    def _check_steps(self) -> None:
        with CheckProcess(self.referral) as ward:

            def passes(
                kind: Literal["fp32", "row", "resume", "attack"],
                subject: str,
                check: Callable[..., Finding],
                *arguments: object,
            ) -> bool:
                try:
                    finding = ward.run(check, *arguments)
                except CheckFailed as mishap:
                    finding = Finding(
                        check=kind, subject=subject, outcome="failed", detail=str(mishap), cure=RAISED_CURE
                    )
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
        referral = self.referral.with_settings(settings)
        plan = referral.plan() if settings else self.plan
        way = " ".join(settings) or "as the protocol sets it"
        say(f"Timing every row, {way}")
        trials: dict[str, tuple[str, Callable[..., Timed]]] = {
            step_key(plan, spec): (spec.row.name, partial(time_row, spec=spec)) for spec in plan.rows
        }
        trials[pass_key(plan)] = "attacks", time_search
        with CheckProcess(referral) as ward:
            for key, (subject, trial) in trials.items():
                try:
                    if key not in self._timed:
                        self._timed[key] = ward.run(partial(trial, seconds=ROW_SECONDS))
                except CheckFailed as mishap:
                    found = partial(Finding, check="speed", subject=f"{subject}, {way}", detail=str(mishap))
                    if settings:
                        self._note(found(outcome="warning", cure="So this way is not recommended."))
                    else:
                        self._note(found(outcome="failed", cure=autotune.FULL_SIZE_CURE))
                    return False
        self._sum_up(plan, settings, way, {key: self._timed[key] for key in trials})
        return True

    def _sum_up(self, plan: Plan, settings: list[str], way: str, timed: dict[str, Timed]) -> None:
        report = self.report
        speeds = Speeds(device=str(report.device), seconds={key: each.seconds for key, each in timed.items()})
        store_speeds(plan, self.referral.device, speeds)
        whole = estimate(plan, _whole_grid(plan), self.at_once, speeds)
        hours = whole.training_hours + whole.scoring_hours
        self._note(Finding(check="speed", subject=f"the grid, {way}", outcome="ok", detail=show_duration(3600 * hours)))
        if not settings or hours < (report.training_hours or 0) + (report.scoring_hours or 0):
            report.settings = settings
            report.step_seconds = {spec.row.name: timed[step_key(plan, spec)].seconds for spec in plan.rows}
            report.training_hours = whole.training_hours
            report.scoring_hours = whole.scoring_hours
            report.peak_bytes = max(each.peak_bytes for each in timed.values())


def _whole_grid(plan: Plan) -> list[Task]:
    """Finished runs too, so that two ways to run are compared on the same work."""
    return [
        Task(run=plan.folder(spec).path, stages=["train", "score"], measurements=plan.measurements)
        for spec in plan.specs
    ]
