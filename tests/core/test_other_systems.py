"""What should work on macOS and Windows does so with POSIX's modules and calls hidden. Neither system is run."""

import os
import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest

from bench.tools.doctor import timing
from bench.tools.speed import loading
from tests.support import CPU, ROOT, TINY_FLAGS, environment, read_csv

IMPORT_ALL = """
import importlib, pkgutil
import bench, methods

for package in bench, methods:
    for module in pkgutil.walk_packages(package.__path__, package.__name__ + "."):
        if module.name != "bench.__main__":
            importlib.import_module(module.name)
            print(module.name)
"""


@pytest.fixture
def python(tmp_path):
    """Runs Python with POSIX hidden, from the processes that it starts too."""
    (tmp_path / "site").mkdir()
    shutil.copy(Path(__file__).with_name("without_posix.py"), tmp_path / "site" / "sitecustomize.py")

    def run(*arguments):
        variables = environment(f"{tmp_path / 'site'}{os.pathsep}{ROOT}")
        return subprocess.run([sys.executable, *arguments], env=variables, capture_output=True, text=True)

    return run


@pytest.mark.parametrize("code", ["import resource", "import os; os.getuid", "import signal; signal.SIGUSR2"])
def test_posix_is_hidden(python, code):
    assert python("-c", code).returncode == 0
    assert python("-c", f"__package__ = 'bench'; {code}").returncode == 1


def test_every_module_can_be_imported(python):
    outcome = python("-c", IMPORT_ALL)
    assert outcome.returncode == 0, outcome.stderr
    assert {"bench.doctor", "methods.n_fgsm"} < set(outcome.stdout.split())


@pytest.mark.slow
def test_a_local_run_its_status_and_its_report(python):
    commands = [("bench.run", "--grid", "n-fgsm", *TINY_FLAGS), ("bench.status",), ("bench.report", "--no-figures")]
    for command in commands:
        outcome = python("-m", *command)
        assert outcome.returncode == 0, outcome.stderr
    assert read_csv(next(Path("results").glob("*/leaderboard.csv")))[0]["status"] == "done"


def test_the_doctor_asks_psutil_for_the_peak_memory_on_windows(monkeypatch):
    monkeypatch.setitem(sys.modules, "resource", None)
    monkeypatch.setattr(timing, "sys", SimpleNamespace(platform="win32"))
    monkeypatch.setattr(psutil.Process, "memory_info", lambda _: SimpleNamespace(rss=100, peak_wset=300))
    assert timing._peak_bytes(CPU) == 300


def test_the_loader_s_benchmark_is_refused_outside_linux(cli, monkeypatch):
    monkeypatch.setattr(loading, "sys", SimpleNamespace(platform="darwin"))
    status, _, err = cli("speed", "--only", "loading")
    assert (status, "only Linux" in err) == (2, True)
