"""A run in two processes on one machine."""

import psutil
import pytest
import torch

from bench.core.errors import BadInput
from bench.launch import local
from tests.support import ROOT, fingerprint, finished, tiny_plan, work_here, write

# It has state for each image. While the file exists, rank 1 dies in the second epoch.
DYING_PLUGIN = """
import os, signal, sys
from methods import register
from methods.fgsm_pgi import FGSMPGI

@register("dying", qub=False)
class Dying(FGSMPGI):
    def loss(self, step):
        if (step.epoch, step.batch_index) == (1, 2) and "follower" in sys.argv[0] and os.path.exists({trigger!r}):
            os.kill(os.getpid(), signal.SIGKILL)
        return super().loss(step)
"""


@pytest.mark.slow
def test_a_follower_s_death_loses_only_what_was_not_saved(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    trigger = tmp_path / "trigger"
    plugins = [write(tmp_path / "dying.py", DYING_PLUGIN.format(trigger=str(trigger)))]
    settings = "train.processes=2", "model.name=small-cnn", "train.crop_padding=1"  # with dropout
    before = set(psutil.Process().children())
    (undisturbed,) = finished(tiny_plan(tmp_path / "undisturbed", "dying", *settings, plugins=plugins))
    assert undisturbed.training().slices[0].conditions.endswith("1 thread, 2 processes")

    plan = tiny_plan(tmp_path / "interrupted", "dying", *settings, plugins=plugins)
    trigger.touch()
    (cause,) = work_here(plan, save_every=0)
    assert "process 2 of the run died with exit status -9" in cause
    torch.distributed.destroy_process_group()  # a launcher would go on in a new process
    trigger.unlink()
    (interrupted,) = finished(plan)
    assert fingerprint(interrupted) == fingerprint(undisturbed)
    assert len(interrupted.training().slices) == 2
    assert set(psutil.Process().children()) <= before


def test_each_worker_gets_cores_or_gpus_for_all_its_processes(tmp_path, monkeypatch):
    plan = tiny_plan(tmp_path, "table1", "train.processes=2", "train.threads=none")
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    monkeypatch.setattr(local, "usable_cores", lambda: 8)
    assert local.share_machine([plan], 31, 2, processes=2) == [local.Slot(2, 2)] * 2

    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 5)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3,4,5,6,7")
    assert local.share_machine([plan], 31, None, processes=2) == [local.Slot(2, 1, "3,4"), local.Slot(2, 1, "5,6")]
    with pytest.raises(BadInput, match="6 processes need a GPU each, and torch sees 5"):
        local.share_machine([plan], 31, None, processes=6)
