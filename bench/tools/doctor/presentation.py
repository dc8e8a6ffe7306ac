"""The doctor's report, for people."""

from bench.core.formatting import count, show_bytes, show_duration
from bench.tools.doctor.report import Finding, Report

# Checks that have a finding for every row or attack. Those that pass are counted, not listed.
COUNTED = {
    "row": "{} against float64 on the CPU",
    "resume": "{} saved and resumed",
    "attack": "{} against float64 on the CPU",
}


def as_text(report: Report) -> str:
    """Return the report as plain text, with its verdict last."""
    software = ", ".join(f"{name} {version}" for name, version in report.versions.items())
    heading = f"{report.protocol}, {count(report.runs, 'run')}, on {report.device or 'no working device'}"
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
                things = count(len(passed), "attack" if check == "attack" else "row")
                lines.append(f"{'ok':8}{check:8}{COUNTED[check].format(things)}")
        lines += [f"{finding.outcome:8}{check:8}{finding.subject}: {finding.detail}" for finding in listed]
    return lines


def _figures(report: Report) -> list[str]:
    if report.training_hours is None or report.scoring_hours is None or report.peak_bytes is None:
        return []
    flags = " ".join(f"--set {setting}" for setting in report.settings)
    lines = [f"Fastest settings: {flags or 'those of the protocol'}"]
    if any(setting.startswith("train.") for setting in report.settings):
        lines.append("train.compile is part of a run's identity: choose it before a table's first run, and keep it.")
    training = show_duration(3600 * report.training_hours)
    scoring = show_duration(3600 * report.scoring_hours)
    return [
        *lines,
        f"The grid, one run at a time: {training} of training, and {scoring} of scoring if half the images survive.",
        f"Peak memory of one run: {show_bytes(report.peak_bytes)}.",
    ]


def _verdict(report: Report) -> list[str]:
    if report.passed:
        return ["Verdict: ready."]
    failed = [finding for finding in report.findings if finding.outcome == "failed"]
    lines = [f"Verdict: not ready, since {count(len(failed), 'check')} failed. Later checks may have been left out."]
    for cure in dict.fromkeys(map(_cure, failed)):
        subjects = ", ".join(f"{finding.check} {finding.subject}" for finding in failed if _cure(finding) == cure)
        lines.append(f"- {subjects}. {cure}")
    return lines


def _cure(finding: Finding) -> str:
    return finding.cure or finding.detail
