"""Asking SLURM about jobs. A job is named by its id, or by ARRAY_INDEX if it is a task of an array."""

import os
import re
import shutil
import subprocess
import time
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

TIMEOUT_SECONDS = 30
CACHE_SECONDS = 2
HOPELESS_REASONS = r"Partition(TimeLimit|NodeLimit|Config)|BadConstraints|Invalid(Account|QOS)|PerJob|launch failed"
CONFIGURATIONS = ("/etc/slurm", "/etc/slurm-llnl", "/run/slurm/conf", "/usr/local/etc")


def ask(*command: str) -> str | None:
    """A command's output, or None if SLURM gives no answer."""
    # SQUEUE_PARTITION and its like would hide jobs, which would then pass for ended.
    environment = {key: value for key, value in os.environ.items() if not key.startswith(("SQUEUE_", "SCANCEL_"))}
    try:
        answer = subprocess.run(command, capture_output=True, text=True, timeout=TIMEOUT_SECONDS, env=environment)
    except (OSError, subprocess.TimeoutExpired):
        return None
    return answer.stdout if answer.returncode == 0 else None


def is_configured() -> bool:
    """A client without a configuration would search the network for a controller, so none is started."""
    if not (sbatch := shutil.which("sbatch")):
        return False
    if configuration := os.environ.get("SLURM_CONF"):
        return Path(configuration).is_file()
    folders = [*map(Path, CONFIGURATIONS), Path(sbatch).resolve().parent.parent / "etc"]
    return "SLURM_CONF_SERVER" in os.environ or any((folder / "slurm.conf").is_file() for folder in folders)


def controller_answers() -> bool:
    return is_configured() and "is UP" in (ask("scontrol", "ping") or "")


def own_job() -> str | None:
    # In an array's last task SLURM_JOB_ID is the id of the whole array.
    if "SLURM_ARRAY_TASK_ID" in os.environ and "SLURM_ARRAY_JOB_ID" in os.environ:
        return f"{os.environ['SLURM_ARRAY_JOB_ID']}_{os.environ['SLURM_ARRAY_TASK_ID']}"
    return os.environ.get("SLURM_JOB_ID")


def own_restarts() -> int:
    return int(os.environ.get("SLURM_RESTART_COUNT", 0))


class Job(NamedTuple):
    state: str
    restarts: int
    reason: str
    name: str

    @property
    def is_stuck(self) -> bool:
        """SLURM accepts some requests that it can never meet, and leaves them pending for ever."""
        return self.state == "PENDING" and re.search(HOPELESS_REASONS, self.reason) is not None


def jobs(*, fresh: bool = False) -> dict[str, Job] | None:
    """Each of this user's jobs that has not ended; None if SLURM gives no answer."""
    if fresh:
        forget()
    return _jobs(int(time.monotonic() / CACHE_SECONDS))


def forget() -> None:
    _jobs.cache_clear()


@lru_cache(maxsize=1)
def _jobs(_period: int) -> dict[str, Job] | None:
    fields = "JobArrayID:|,State:|,RestartCnt:|,Reason:|,Name:|"
    answer = ask("squeue", "--me", "--all", "--array", "--noheader", f"--Format={fields}") if is_configured() else None
    if answer is None:
        return None
    lines = (map(str.strip, line.split("|")) for line in answer.splitlines())
    return {job: Job(state, int(restarts), reason, name) for job, state, restarts, reason, name, *_ in lines}


def can_see(file: Path) -> bool:
    """Whether `jobs` would list a job that this file names: it lists only this user's, and only on a cluster."""
    return is_configured() and file.stat().st_uid == os.getuid()


def has_ended(job: str, restarts: int) -> bool:
    """Whether that start of a job is provably over."""

    def is_over(known: dict[str, Job] | None) -> bool:
        return known is not None and (
            job not in known or known[job].state == "PENDING" or known[job].restarts > restarts
        )

    # A remembered answer may date from before the job started.
    return is_over(jobs()) and is_over(jobs(fresh=True))


def named(prefix: str) -> list[str]:
    return [job for job, known in (jobs() or {}).items() if known.name.startswith(prefix)]


def log_of(job: str) -> str | None:
    found = re.search(r"^\s*StdOut=(.+)$", ask("scontrol", "show", "job", job) or "", re.MULTILINE)
    return found[1] if found else None


def final_state(job: str) -> str | None:
    """How a job ended, where there is accounting."""
    answer = ask("sacct", "--noheader", "--parsable2", "--allocations", f"--jobs={job}", "--format=State,ExitCode")
    state, _, code = (answer or "").strip().partition("\n")[0].partition("|")
    if state.partition(" ")[0] in ("", "PENDING", "RUNNING", "REQUEUED"):  # accounting lags
        return None
    return f"{state.partition(' ')[0]}, exit code {code}"


def max_array_size() -> int | None:
    answer = ask("scontrol", "show", "config") if is_configured() else None
    found = re.search(r"^MaxArraySize\s*=\s*(\d+)", answer or "", re.MULTILINE)
    return int(found[1]) if found else None
