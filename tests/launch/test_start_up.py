"""A command imports and repeats no more than it needs. `bench.speed --only commands` has the seconds."""

import subprocess
import sys
from collections import Counter

import pytest

from bench.core.hashing import code_digest
from bench.launch import counting, launcher
from bench.launch.slurm.profile import Profile
from bench.planning.planner import make_plan
from bench.plugins import code_hash
from bench.plugins.registry import load_methods
from tests.support import environment, tiny_plan, write

LATE_STATE = """
import torch
from methods import register
from methods.fgsm import FGSM

@register("late", qub=False)
class Late(FGSM):
    def prepare(self, setup):
        self.samples = setup.samples

    def perturb(self, step):
        self.losses = step.images.new_zeros(self.samples, {width})
        return super().perturb(step)
"""


@pytest.fixture
def counted(monkeypatch):
    """The method and the objective of each row that is run on meta tensors."""
    rows, count = [], counting._count_batch

    def recording(plan, spec):
        rows.append((spec.row.method, spec.row.objective))
        return count(plan, spec)

    monkeypatch.setattr(counting, "_counted", {})
    monkeypatch.setattr(counting, "_count_batch", recording)
    return rows


def test_a_worker_imports_only_what_its_run_needs():
    code = """
import sys
import bench.launch.job, bench.launch.local_worker
from bench.data.readers import read_digits
read_digits()
slow = {"sklearn", "pandas", "scipy", "matplotlib", "torchvision", "torch._dynamo", "bench.planning", "bench.reporting"}
assert not slow & sys.modules.keys(), slow & sys.modules.keys()
"""
    result = subprocess.run([sys.executable, "-c", code], env=environment(), capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


def test_a_dry_run_counts_only_what_it_prints_and_nothing_twice(counted, capsys):
    plan = make_plan("cifar10", "n-fgsm,fgsm-pgi,fgsm-pgi+qub-static", assignments=["model.name=tiny-cnn", "seeds=0,1"])
    launcher.dry_run([plan], launcher.Options())
    assert counted == [("fgsm-pgi", "plain")]
    assert "For the hours on a CPU" in capsys.readouterr().err
    launcher.dry_run([plan], launcher.Options("sbatch", Profile()))
    assert sorted(counted) == [("fgsm-pgi", "plain"), ("fgsm-pgi", "qub-static"), ("n-fgsm", "plain")]
    assert "GPU-hours" in capsys.readouterr().err


def test_no_row_has_state_that_the_short_cuts_miss(tmp_path):
    plan = tiny_plan(tmp_path, "single-step,!*decreasing")
    in_full = counting.count_rows(lambda *run: counting.count_batch(*run).state_bytes, plan, plan.specs)
    assert counting.count_rows(counting.state_bytes, plan, plan.specs) == in_full


def test_a_count_follows_the_code_the_settings_and_the_data(tmp_path):
    def late_state(width, *settings):
        plugin = write(tmp_path / "late.py", LATE_STATE.format(width=width))
        plan = tiny_plan(tmp_path, "late", *settings, plugins=[plugin])
        return counting.state_bytes(plan, plan.specs[0])

    def passes(row):
        plan = tiny_plan(tmp_path, row)
        return counting.count_batch(plan, plan.specs[0]).passes

    assert [late_state(1), late_state(2), late_state(2, "data.train_size=100")] == [256 * 4, 256 * 8, 100 * 8]
    assert passes("pgd-at@steps=3") - passes("pgd-at@steps=2") == 2


def test_a_file_that_many_methods_share_is_hashed_once(monkeypatch):
    methods = [entry.method for entry in load_methods().values()]
    texts, parse = Counter(), code_hash.parse
    monkeypatch.setattr(code_hash, "parse", lambda text: texts.update([text]) or parse(text))
    code_hash._as_hashed.cache_clear()
    code_hash._code_hash.cache_clear()
    for method in methods:
        code_hash.code_hash(method)
    assert set(texts.values()) == {1}


def test_an_edit_that_keeps_a_file_s_size_changes_its_digest(tmp_path):
    assert len({code_digest(write(tmp_path / "code.py", f"x = {value}")) for value in (1, 2)}) == 2
