"""A copy of the code as it was at launch, which is what workers run."""

import secrets
import shutil
from pathlib import Path

import bench
import methods
from bench.common.usercode import split_reference
from bench.jobs.tasks import Context


def copy_packages(folder: Path) -> list[Path]:
    """Copy `bench` and `methods` into `folder`, and return where they were copied from."""
    packages = [Path(package.__path__[0]).resolve() for package in (bench, methods)]
    for package in packages:
        shutil.copytree(package, folder / package.name, ignore=shutil.ignore_patterns("__pycache__"))
    return packages


def snapshot(folder: Path, context: Context) -> Context:
    """Copy the code into `folder`. Returns the context with the copies of the user's files."""
    packages = copy_packages(folder)

    def copied(file: Path) -> Path:
        place = folder / "user" / secrets.token_hex(4)
        place.mkdir(parents=True)
        return Path(shutil.copyfile(file, place / file.name))

    plugins = [copied(file) for file in context.plugins if file.resolve().parent not in packages]
    attacks = {name: split_reference(reference) for name, reference in context.attack_files.items()}
    files = {name: f"{copied(file)}:{function}" for name, (file, function) in attacks.items()}
    return context.model_copy(update={"plugins": plugins, "attack_files": files})
