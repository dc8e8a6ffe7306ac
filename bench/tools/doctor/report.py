"""What the doctor found. It names no host, user or path, so that it can be attached to a bug report."""

import getpass
import re
import socket
from contextlib import suppress
from typing import Literal

from pydantic import BaseModel, computed_field, field_validator

from bench.core.errors import without_folders

Outcome = Literal["ok", "warning", "failed"]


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
        text = without_folders(text)
        for name, stand_in in names.items():
            text = re.sub(rf"(?<![\w-]){re.escape(name)}(?![\w-])", stand_in, text)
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
