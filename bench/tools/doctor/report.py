"""What the doctor found, as data and for people. It names no host, user or path, so that it can be shared."""

import getpass
import re
import socket
from contextlib import suppress
from typing import Literal

from pydantic import BaseModel, computed_field, field_validator

from bench.core.errors import without_paths
from bench.core.formatting import format_bytes, format_duration, pluralize

Outcome = Literal["ok", "warning", "failed"]
# Checks that have a finding for every row or attack. Those that pass are counted, not listed.
COUNTED = {
    "row": "{} against float64 on the CPU",
    "resume": "{} saved and resumed",
    "attack": "{} against float64 on the CPU",
}


class Finding(BaseModel):
    check: Literal["build", "data", "disk", "fp32", "row", "resume", "attack", "way", "speed", "job"]
    subject: str
    outcome: Outcome
    detail: str
    cure: str = ""

    @field_validator("detail", "cure")
    @classmethod
    def _anonymous(cls, text: str) -> str:
        host = socket.gethostname()
        names = {host: "HOST", host.partition(".")[0]: "HOST"}
        with suppress(KeyError, OSError):  # a container's user may have no name
            names[getpass.getuser()] = "USER"
        text = without_paths(text)
        for name, placeholder in names.items():
            text = re.sub(rf"(?<![\w-]){re.escape(name)}(?![\w-])", placeholder, text)
        return text


class Report(BaseModel):
    protocol: str
    runs: int
    device: str | None = None
    versions: dict[str, str] = {}
    findings: list[Finding] = []
    settings: list[str] = []  # the fastest here, as --set takes them
    step_seconds: dict[str, float] = {}  # by row, under those settings like the figures below
    training_hours: float | None = None
    scoring_hours: float | None = None
    peak_bytes: int | None = None

    @computed_field  # type: ignore[prop-decorator]
    @property
    def passed(self) -> bool:
        """Whether no check failed."""
        return all(finding.outcome != "failed" for finding in self.findings)


def as_text(report: Report) -> str:
    """Return the report as plain text, with its verdict last."""
    software = ", ".join(f"{name} {version}" for name, version in report.versions.items())
    heading = f"{report.protocol}, {pluralize(report.runs, 'run')}, on {report.device or 'no working device'}"
    blocks = [[heading, software], _findings(report), _figures(report), _verdict(report)]
    return "\n\n".join("\n".join(block) for block in blocks if block)


def _findings(report: Report) -> list[str]:
    lines = []
    for check in dict.fromkeys(finding.check for finding in report.findings):
        listed = [finding for finding in report.findings if finding.check == check]
        if check in COUNTED:
            passed = [finding for finding in listed if finding.outcome == "ok"]
            listed = [finding for finding in listed if finding.outcome != "ok"]
            if passed:
                things = pluralize(len(passed), "attack" if check == "attack" else "row")
                lines.append(f"{'ok':8}{check:8}{COUNTED[check].format(things)}")
        lines += [f"{finding.outcome:8}{check:8}{finding.subject}: {finding.detail}" for finding in listed]
    return lines


def _figures(report: Report) -> list[str]:
    if report.training_hours is None or report.scoring_hours is None or report.peak_bytes is None:
        return []
    flags = " ".join(f"--set {setting}" for setting in report.settings)
    lines = [f"Fastest settings: {flags or 'those of the protocol'}"]
    if any(setting.startswith("train.") for setting in report.settings):
        lines.append("train.compile is part of a run's identity: choose it before the first launch, and keep it.")
    training = format_duration(3600 * report.training_hours)
    scoring = format_duration(3600 * report.scoring_hours)
    return [
        *lines,
        f"The grid, one run at a time: {training} of training, and {scoring} of scoring if half the images are robust.",
        f"Peak memory of one run: {format_bytes(report.peak_bytes)}.",
    ]


def _verdict(report: Report) -> list[str]:
    if report.passed:
        return ["Verdict: ready."]
    failed = [finding for finding in report.findings if finding.outcome == "failed"]
    lines = [
        f"Verdict: not ready, since {pluralize(len(failed), 'check')} failed. Later checks may have been left out."
    ]
    for cure in dict.fromkeys(map(_cure, failed)):
        subjects = ", ".join(f"{finding.check} {finding.subject}" for finding in failed if _cure(finding) == cure)
        lines.append(f"- {subjects}. {cure}")
    return lines


def _cure(finding: Finding) -> str:
    return finding.cure or finding.detail
