"""The flags that say where and how to launch, shared by `run` and `evaluate`."""

import argparse

from bench.core.cli import up_to, user_path
from bench.core.limits import MAX_WORKERS


def add_launch_flags(how: argparse._ActionsContainer, instead: argparse._ActionsContainer) -> None:
    """Add the flags that `grid.options_from` reads, with `--results` and `--dry-run`. `instead` gets --emit-sbatch."""
    how.add_argument("--results", type=user_path, default="results", metavar="DIR", help="default: results")
    how.add_argument("--no-figures", action="store_true", help="write the tables only")
    how.add_argument("--launcher", choices=["auto", "local", "slurm"], default="auto")
    how.add_argument("--cluster", type=user_path, metavar="FILE", help="a SLURM profile")
    how.add_argument("--wait", action="store_true", help="follow SLURM jobs until they end")
    how.add_argument(
        "--workers", type=up_to(MAX_WORKERS), metavar="N", help="local processes; default: one a GPU or core"
    )
    how.add_argument("--dry-run", action="store_true", help="list what would be done, and write nothing")
    instead.add_argument("--emit-sbatch", type=user_path, metavar="DIR", help="write DIR/array.sbatch")
