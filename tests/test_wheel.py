import os
import shutil
import subprocess
import sys

import pytest

import methods
from bench import api
from tests.support import ROOT, TINY_FLAGS, environment, read_csv


@pytest.mark.slow
def test_the_main_job_runs_from_a_built_wheel(tmp_path):
    source, installed = tmp_path / "source", tmp_path / "installed"
    for package in ("bench", "methods", "tests"):
        shutil.copytree(ROOT / package, source / package)
    for file in ("setup.cfg", "pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / file, source)
    subprocess.run(
        [sys.executable, "-m", "build", "--wheel", "--no-isolation", source], check=True, capture_output=True
    )
    install = ["install", "--no-deps", "--no-index", "--no-compile", "--target", installed, *source.glob("dist/*.whl")]
    subprocess.run([sys.executable, "-m", "pip", *install], check=True, capture_output=True)
    assert (installed / "bench/reporting/paper/fatbench.bib").is_file()
    assert {path.name for path in installed.iterdir() if path.suffix != ".dist-info"} == {"bench", "methods", "bin"}

    def python(*arguments):
        options = {"env": environment(installed), "capture_output": True, "text": True, "check": True}
        return subprocess.run([sys.executable, *arguments], **options).stdout

    assert python("-c", "import bench; print(bench.__file__)").startswith(str(installed) + os.sep)
    python(installed / "bin" / "fatbench", "run", "--grid", "n-fgsm", *TINY_FLAGS)
    assert read_csv(next(tmp_path.glob("results/*/leaderboard.csv")))[0]["status"] == "done"
    python("-m", "bench.run", "--grid", "all", *TINY_FLAGS, "--emit-sbatch", "jobs")
    assert "#SBATCH --array=0-72" in (tmp_path / "jobs" / "array.sbatch").read_text()
    assert list(tmp_path.glob("jobs/code-*/bench/protocols/table1.csv"))


def test_the_public_api_is_what_was_released():
    released = ["BadInput", "evaluate", "histories", "leaderboards", "load_model", "run", "runs"]
    assert api.__all__ == sorted([*released, "attack", "classes", "dataset"])
    assert methods.__all__ == ["AWP", "Method", "Mode", "Noise", "Setup", "Step", "register", "to_pixel_range"]
