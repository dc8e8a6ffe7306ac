"""Asking SLURM about jobs. A job is named by its id, or by ARRAY_INDEX if it is a task of an array."""

import os
import re
import secrets
import shutil
import subprocess
import time
from collections.abc import Iterable
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

from bench.core.hashing import short_hash

TIMEOUT_SECONDS = 30
CACHE_SECONDS = 2
STUCK_REASONS = r"Partition(TimeLimit|NodeLimit|Config)|BadConstraints|Invalid(Account|QOS)|PerJob|launch failed"
CONFIG_FOLDERS = ("/etc/slurm", "/etc/slurm-llnl", "/run/slurm/conf", "/usr/local/etc")
# It ends each field of an answer. A job's name may hold any fixed separator, line breaks included.
SEPARATOR = f"|{secrets.token_hex(4)}|"


def run_client(*command: str) -> str | None:
    """Return a command's output, or None if SLURM gives no answer."""
    # SQUEUE_PARTITION and its like would hide jobs, which would then seem to have ended.
    filters = ("SQUEUE_", "SCANCEL_", "SACCT_")
    environment = {key: value for key, value in os.environ.items() if not key.startswith(filters)}
    environment["SLURM_TIME_FORMAT"] = "%s"  # the same in every time zone
    try:
        answer = subprocess.run(
            command, capture_output=True, text=True, errors="replace", timeout=TIMEOUT_SECONDS, env=environment
        )
    except (OSError, subprocess.TimeoutExpired):
        return None
    return answer.stdout if answer.returncode == 0 else None


def is_configured() -> bool:
    """Return whether SLURM is set up here. Without that, a client would search the network for a controller."""
    if not (sbatch := shutil.which("sbatch")):
        return False
    if configuration := os.environ.get("SLURM_CONF"):
        return Path(configuration).is_file()
    folders = [*map(Path, CONFIG_FOLDERS), Path(sbatch).resolve().parent.parent / "etc"]
    return "SLURM_CONF_SERVER" in os.environ or any((folder / "slurm.conf").is_file() for folder in folders)


def controller_answers() -> bool:
    """Return whether SLURM is set up here and its controller is up."""
    return is_configured() and "is UP" in (run_client("scontrol", "ping") or "")


def own_job() -> str | None:
    """Return the job that this process runs in, or None outside SLURM."""
    # In an array's last task SLURM_JOB_ID is the id of the whole array.
    if "SLURM_ARRAY_TASK_ID" in os.environ and "SLURM_ARRAY_JOB_ID" in os.environ:
        return f"{os.environ['SLURM_ARRAY_JOB_ID']}_{os.environ['SLURM_ARRAY_TASK_ID']}"
    return os.environ.get("SLURM_JOB_ID")


def own_restarts() -> int:
    """Return how many times this process's job has been requeued."""
    return int(os.environ.get("SLURM_RESTART_COUNT", 0))


class Job(NamedTuple):
    state: str
    restarts: int
    reason: str
    name: str
    submitted: str

    @property
    def is_stuck(self) -> bool:
        """Return whether SLURM has accepted a request that it can never meet, and will leave it pending for ever."""
        return self.state == "PENDING" and re.search(STUCK_REASONS, self.reason) is not None


def jobs(*, fresh: bool = False) -> dict[str, Job] | None:
    """Return each of this user's jobs that has not ended, or None if SLURM gives no answer."""
    if fresh:
        clear_cache()
    return _jobs(int(time.monotonic() / CACHE_SECONDS))


def clear_cache() -> None:
    """Clear the cached output of squeue and scontrol."""
    _jobs.cache_clear()
    _configuration.cache_clear()


@lru_cache(maxsize=1)
def _jobs(_period: int) -> dict[str, Job] | None:
    columns = ("JobArrayID", "State", "RestartCnt", "Reason", "Name", "SubmitTime")
    fields = ",".join(f"{column}:{SEPARATOR}" for column in columns)
    answer = (
        run_client("squeue", "--me", "--all", "--array", "--noheader", f"--Format={fields}")
        if is_configured()
        else None
    )
    if answer is None:
        return None
    return {
        job: Job(state, int(restarts), reason, name, submitted)
        for job, state, restarts, reason, name, submitted in _rows(answer, len(columns))
    }


def _rows(answer: str, width: int) -> list[list[str]]:
    """Return the fields of an answer, in rows of `width`."""
    fields = [field.strip() for field in answer.split(SEPARATOR)[:-1]]
    return [fields[start : start + width] for start in range(0, len(fields), width)]


def arrays_of(tasks: Iterable[str]) -> list[str]:
    """Return the id of each task's array, once. A job that is no array gives its own id."""
    return list(dict.fromkeys(task.partition("_")[0] for task in tasks))


def can_see(file: Path) -> bool:
    """Return whether `jobs` would list a job that this file names: it lists only this user's, on a cluster."""
    return is_configured() and file.stat().st_uid == os.getuid()


def has_ended(job: str, restarts: int, name_hash: str | None) -> bool:
    """Return whether that start of a job is provably over. A job of another name says nothing about it."""

    def is_over(known: dict[str, Job] | None) -> bool:
        if known is None:
            return False
        if job not in known:
            return True
        if name_hash not in (None, short_hash(known[job].name)):
            return False
        return known[job].state == "PENDING" or known[job].restarts > restarts

    # A cached answer may date from before the job started.
    return is_over(jobs()) and is_over(jobs(fresh=True))


def jobs_with_prefix(prefix: str) -> list[str]:
    """Return this user's jobs that have not ended, and whose names start with `prefix`."""
    return [job for job, known in (jobs() or {}).items() if known.name.startswith(prefix)]


def log_of(job: str) -> str | None:
    """Return the path of a job's output, or None if SLURM does not say."""
    found = re.search(r"^\s*StdOut=(.+)$", run_client("scontrol", "show", "job", job) or "", re.MULTILINE)
    return found[1] if found else None


class Ending(NamedTuple):
    name: str
    how: str


def endings(ended: Iterable[str]) -> dict[str, Ending]:
    """Return how jobs ended, from one call of sacct. Those that accounting does not know are left out."""
    # By array, which keeps the command short.
    arrays = ",".join(arrays_of(ended))
    if not arrays:
        return {}
    columns = ("JobID", "State", "ExitCode", "JobName")
    layout = ("--noheader", "--parsable", f"--delimiter={SEPARATOR}", f"--format={','.join(columns)}")
    answer = run_client("sacct", "--allocations", f"--jobs={arrays}", *layout)
    found = {}
    for job, words, code, name in _rows(answer or "", len(columns)):
        state = words.partition(" ")[0]  # as in "CANCELLED by 0"
        if state not in ("", "PENDING", "RUNNING", "REQUEUED"):  # accounting lags
            found[job] = Ending(name, f"{state}, exit code {code}")
    return found


def max_array_size() -> int | None:
    """Return the most tasks that an array may have on this cluster, or None if SLURM does not say."""
    size = _setting("MaxArraySize")
    return int(size) if size else None


def cluster_name() -> str | None:
    """Return the name of this cluster, or None if SLURM does not say."""
    return _setting("ClusterName")


def _setting(key: str) -> str | None:
    found = re.search(rf"^{key}\s*=\s*(\S+)", _configuration(), re.MULTILINE)
    return found[1] if found else None


@lru_cache(maxsize=1)
def _configuration() -> str:
    answer = run_client("scontrol", "show", "config") if is_configured() else None
    return answer or ""
