import importlib
import os
import shutil
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import pytest
import torch
from hypothesis import settings

from bench.core import progress, slurm_queue
from bench.core.cli import exit_with
from bench.core.config import Execution
from bench.training import outside_load
from bench.training.build import training_kernels
from tests.support import ROOT, finished, require, tiny_plan

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=50, database=None)
settings.load_profile("seeded")
torch.set_num_threads(1)
# Here, not in `isolated`, so that it holds for session fixtures too. Workers inherit it.
os.environ[outside_load.IGNORE_VARIABLE] = "1"
progress.INTERVAL_SECONDS = 3600  # so that no test's stderr depends on how long it takes


class Outcome(NamedTuple):
    status: int
    out: str
    err: str


@pytest.fixture(autouse=True)
def isolated(request, monkeypatch, tmp_path):
    """No test sees a real cluster, or a GPU that it did not ask for."""
    for name in [name for name in os.environ if name.startswith(("SLURM_", "SBATCH_"))]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("SLURM_CONF", str(tmp_path / "no-cluster"))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.chdir(tmp_path)
    slurm_queue.clear_cache()
    if not request.node.get_closest_marker("cuda"):
        monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
        monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    else:
        require(torch.cuda.is_available(), "there is no CUDA card: `make test-cuda` runs this test on the stand-in")


@pytest.fixture
def replays(monkeypatch):
    """A list that gains an entry whenever a CUDA graph is replayed."""
    entries, replay = [], torch.cuda.CUDAGraph.replay

    def counted(graph):
        entries.append(id(graph))
        replay(graph)

    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", counted)
    return entries


@pytest.fixture
def deterministic():
    """So that a real card gives the same bits twice."""
    with training_kernels(Execution(deterministic=True)):
        yield


@pytest.fixture
def cli(monkeypatch, capsys):
    """A command, run in this process."""

    def call(name, *arguments):
        capsys.readouterr()
        monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
        with pytest.raises(SystemExit) as ended:
            exit_with(importlib.import_module(f"bench.{name}").main)
        return Outcome(ended.value.code, *capsys.readouterr())

    return call


@pytest.fixture(scope="session")
def real_data():
    folder = os.environ.get("FATBENCH_TEST_DATA")
    require(folder, "FATBENCH_TEST_DATA does not name a folder of real data (see docs/development.md)")
    return Path(folder)


@pytest.fixture(scope="session")
def reference(tmp_path_factory):
    """A copy of results/reference, in which the archives of runs are unpacked."""
    folder = shutil.copytree(ROOT / "results" / "reference", tmp_path_factory.mktemp("results") / "reference")
    for archive in folder.glob("*/runs.tar.gz"):
        # What `make reference` left there may be older than the archive.
        shutil.rmtree(archive.parent / "runs", ignore_errors=True)
        subprocess.run(["tar", "-xzf", archive], cwd=archive.parent, check=True)
    return folder


@pytest.fixture(scope="session")
def trained(tmp_path_factory):
    """Three rows that have learnt the digits, by name. Tests only read them."""
    settings = "train.epochs=6", "data.train_size=none", "eval.size=100", "eval.attacks=pgd10,pgd20"
    plan = tiny_plan(tmp_path_factory.mktemp("trained"), "no-at,n-fgsm,n-fgsm+qub-static", *settings)
    return {run.spec.row.name: run for run in finished(plan)}


@pytest.hookimpl(tryfirst=True)  # ahead of the selection by marker
def pytest_collection_modifyitems(items):
    for item in items:
        if "real_data" in item.fixturenames:
            item.add_marker("slow")
    # The cluster's tests are the longest. Left to the end, they would keep one worker busy while the other idles.
    items.sort(key=lambda item: item.path.parent.name != "slurm")
