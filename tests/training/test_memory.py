"""The peak of GPU memory in a run's record."""

import pytest

from tests.support import CUDA, finished, tiny_plan, write

MIB = 2**20
PLUGIN = f"""
import torch
from methods import register
from methods.fgsm import FGSM

@register("hungry")
class Hungry(FGSM):
    kept: int = 0
    passing: int = 0

    def prepare(self, setup):
        self.store = setup.zeros(self.kept * {MIB} // 4)

    def perturb(self, step):
        if step.epoch == 0:
            torch.empty(self.passing * {MIB}, dtype=torch.uint8, device=step.images.device)
        return super().perturb(step)
"""


@pytest.mark.cuda
def test_the_peak_has_a_method_s_own_memory_and_nothing_of_earlier_runs(tmp_path):
    plugins = [write(tmp_path / "hungry.py", PLUGIN)]

    def peak(row):
        (run,) = finished(tiny_plan("results", row, "eval.attacks=none", plugins=plugins), device=CUDA)
        return run.training().peak_bytes / MIB

    passing, kept, plain = map(peak, ["hungry@passing=200", "hungry@kept=16", "hungry"])
    assert kept - plain == pytest.approx(16, abs=1)
    assert 0 < passing - 200 <= plain + 1


def test_a_cpu_records_no_peak():
    (run,) = finished(tiny_plan("results", "no-at", "eval.attacks=none"))
    assert run.training().peak_bytes is None
