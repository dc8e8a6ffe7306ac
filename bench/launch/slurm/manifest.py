"""What a job reads when it starts: its tasks, and where its snapshot of the code is."""

import secrets
import shlex
import sys
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

from pydantic import BaseModel

from bench.core.errors import BadInput
from bench.core.files import write_text
from bench.launch.slurm.multi_task import step_options
from bench.launch.slurm.profile import Profile
from bench.launch.tasks import Contexts, Task

# -P keeps the working directory, which may be the checkout, from coming before the snapshot.
PYTHON = f"{shlex.quote(sys.executable)} -P"


class Manifest(BaseModel):
    contexts: Contexts
    device: str
    figures: bool
    groups: list[list[Task]]  # by array index

    def write(self, path: Path) -> Path:
        write_text(path, self.model_dump_json())
        return path


def new_stamp() -> str:
    """Return a name for one submission: the time, and a few random digits."""
    return f"{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(2)}"


def setup_lines(code: Path, profile: Profile) -> list[str]:
    """Return the shell lines that run ahead of a job's srun."""
    search_path = f"{shlex.quote(str(code))}:{shlex.quote(str(Path.cwd()))}"
    return [
        *profile.setup,
        f'export PYTHONPATH={search_path}"${{PYTHONPATH:+:$PYTHONPATH}}"',
        # srun inherits sbatch's --export, and would then drop all that these lines have set.
        "export SLURM_EXPORT_ENV=ALL",
    ]


def srun_flags(options: Mapping[str, object], tasks: int = 1) -> list[str]:
    """Return srun's flags in a job with these options, whose runs have up to `tasks` processes."""
    step = step_options(options, tasks)
    if "cpus-per-task" in options:  # some releases do not pass it on
        step["cpus-per-task"] = options["cpus-per-task"]
    return flags(step)


def escaped(options: Mapping[str, object]) -> dict[str, object]:
    """Return the options as #SBATCH lines must hold them. sbatch drops a lone backslash there, even in quotes."""
    return {key: value.replace("\\", "\\\\") if isinstance(value, str) else value for key, value in options.items()}


def flags(options: Mapping[str, object]) -> list[str]:
    """Return the options as words of a command line."""
    return [f"--{key}" if value is True else f"--{key}={shlex.quote(str(value))}" for key, value in options.items()]


def dealt(tasks: Sequence[Task], hands: int) -> list[list[Task]]:
    """Return the tasks dealt out like cards, since neighbouring rows take about as long."""
    return [list(tasks[first::hands]) for first in range(min(hands, len(tasks)))]


def check_log_folder(folder: Path) -> None:
    """Refuse a folder whose path has a character that a job's log path or PYTHONPATH cannot hold."""
    path = str(folder.absolute())
    if not path.isprintable() or set(path) & set("%\\:"):
        raise BadInput(f"a job cannot work in {path}: choose a folder without %, \\ or : in its path")
