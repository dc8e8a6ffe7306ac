"""A copy of the harness and its methods as they were at launch, which is what every worker runs."""

import shutil
from pathlib import Path

import bench
import methods


def snapshot(folder: Path) -> None:
    """Copy `bench` and `methods` into `folder`. The user's own code is sent to workers separately."""
    for package in (bench, methods):
        source = Path(package.__path__[0])
        shutil.copytree(source, folder / source.name, ignore=shutil.ignore_patterns("__pycache__", ".*"))
