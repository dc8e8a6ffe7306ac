"""How a split run ends, with a `destroy_process_group` that blocks as NCCL's does. Rank 0 is this process."""

import signal
import subprocess
import sys

import psutil
import pytest
from torch import distributed

from bench.core import distributed as process_groups
from bench.core import slurm_queue
from bench.launch.distributed import rank_zero
from bench.launch.prepare import context_of, prepare
from bench.launch.slurm import array_job
from bench.launch.slurm.array_job import Manifest
from bench.training.stage import TrainingStage
from tests.support import ROOT, environment, tiny_plan, write

# Every process imports it. A rank's destroy waits for the other's, and the follower's then takes a while longer.
PLUGIN = """
import os, signal, sys, time
from pathlib import Path
import torch
from methods import Method, register

folder = Path({folder!r})
role = "follower" if "follower" in sys.argv[0] else "leader"
destroy = torch.distributed.distributed_c10d.destroy_process_group

def blocking_destroy():
    (folder / f"closing-{{role}}").touch()
    for _ in range(600):
        if (folder / "test-over").exists():
            return
        if len(list(folder.glob("closing-*"))) == 2 and not (folder / "never").exists():
            break
        time.sleep(0.1)
    else:
        (folder / "hung").touch()
    time.sleep(role == "follower")
    destroy()
    (folder / f"closed-{{role}}").touch()

torch.distributed.destroy_process_group = blocking_destroy

@register("ending", qub=False)
class Ending(Method):
    def perturb(self, step):
        if step.epoch == 1:
            {event}
        return step.images
"""
WARNING = 'role == "leader" and sys.modules["bench.launch.slurm.array_job"]._received.add(signal.SIGUSR2)'


class Job:
    """A SLURM job that trains a split run, and then scores it or trains an ordinary one."""

    def __init__(self, folder, monkeypatch):
        self.folder = folder
        self.requeues = 0
        monkeypatch.setattr(slurm_queue, "run_client", self._ask)

    def _ask(self, *command):
        if "requeue" in command:
            self.requeues += 1
            return ""
        return None

    def start(self, event="pass", grid="ending"):
        plugin = write(self.folder / "ending.py", PLUGIN.format(folder=str(self.folder), event=event))
        settings = "methods.ending.train.processes=2", "train.epochs=2"
        plan = tiny_plan(self.folder / "results", grid, *settings, plugins=[plugin])
        tasks = sorted(prepare(plan, redo=False), key=lambda task: -task.processes)
        self.runs = [task.folder for task in tasks]
        contexts = {plan.experiment_dir: context_of(plan, 60)}
        self.manifest = Manifest(contexts=contexts, device="cpu", figures=False, groups=[tasks])
        return array_job.work(self.manifest, 0)

    def restart(self, monkeypatch):
        close_what_is_left()
        monkeypatch.setenv("SLURM_RESTART_COUNT", "1")
        return array_job.work(self.manifest, 0)

    def marks(self):
        return {path.name for pattern in ("closed-*", "hung") for path in self.folder.glob(pattern)}


def close_what_is_left():
    """Do what the end of the process would."""
    if distributed.is_initialized():
        distributed.distributed_c10d.destroy_process_group()


@pytest.fixture
def split_job(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    monkeypatch.setenv("SLURM_JOB_ID", "40")
    monkeypatch.setattr(array_job, "_received", set())
    monkeypatch.setattr(distributed, "destroy_process_group", distributed.destroy_process_group)  # to restore it
    before = set(psutil.Process().children())
    yield Job(tmp_path, monkeypatch)
    (tmp_path / "test-over").touch()
    close_what_is_left()
    assert set(psutil.Process().children()) <= before


@pytest.fixture
def short_deadline(monkeypatch):
    monkeypatch.setattr(process_groups, "CLOSE_SECONDS", 0.5)
    monkeypatch.setattr(rank_zero, "CLOSE_SECONDS", 0.5)


@pytest.mark.parametrize(("event", "status", "requeues"), [("pass", 0, 0), (WARNING, array_job.INTERRUPTED, 1)])
@pytest.mark.slow
def test_all_ranks_finish_closing_after_a_success_or_a_stop(split_job, event, status, requeues):
    assert (split_job.start(event), split_job.requeues) == (status, requeues)
    assert split_job.marks() == {"closed-leader", "closed-follower"}


@pytest.mark.parametrize("fate", [signal.SIGKILL, signal.SIGSTOP])
@pytest.mark.slow
def test_a_follower_lost_after_the_save_does_not_lose_the_requeue(split_job, monkeypatch, short_deadline, fate):
    save = TrainingStage._save

    def save_and_kill(stage):
        save(stage)
        (follower,) = (
            child for child in psutil.Process().children() if "bench.launch.distributed.follower" in child.cmdline()
        )
        follower.send_signal(fate)

    monkeypatch.setattr(TrainingStage, "_save", save_and_kill)
    assert (split_job.start(WARNING), split_job.requeues) == (array_job.INTERRUPTED, 1)
    assert not split_job.runs[0].failure()
    assert not split_job.marks()


@pytest.mark.slow
def test_a_close_that_never_ends_moves_the_scoring_to_a_new_process(split_job, monkeypatch, short_deadline):
    (split_job.folder / "never").touch()
    assert (split_job.start(), split_job.requeues) == (array_job.INTERRUPTED, 1)
    (run,) = split_job.runs
    assert run.is_trained()
    assert not run.score_files()
    assert split_job.restart(monkeypatch) == 0
    assert run.score_files()
    assert not split_job.marks()


@pytest.mark.parametrize(
    ("event", "cause"),
    [
        ('assert role == "leader", "lost"', "FollowerFailed: process 2 of the run failed: AssertionError: lost"),
        # The follower fails too, which must not hide the leader's own error.
        ("raise torch.OutOfMemoryError(role)", "OutOfMemoryError: leader"),
        # As when a whole node is lost, nobody is left to say why.
        ('role == "follower" and os._exit(0)', "FollowerFailed: another process of the run died or stopped answering"),
    ],
)
@pytest.mark.slow
def test_an_error_is_recorded_and_the_next_run_gets_a_new_process(split_job, monkeypatch, event, cause):
    assert (split_job.start(event, "ending,fgsm"), split_job.requeues) == (array_job.INTERRUPTED, 1)
    failed, following = split_job.runs
    assert failed.failure().cause == cause
    assert not list(split_job.folder.glob("closing-*"))
    assert not following.progress()
    assert split_job.restart(monkeypatch) == 1
    assert following.score_files()


def test_a_cancelled_job_is_never_requeued(split_job):
    array_job._received.add(signal.SIGTERM)
    assert (array_job._requeue(), split_job.requeues) == (array_job.INTERRUPTED, 0)


def test_a_job_with_an_open_group_skips_python_s_own_exit(tmp_path):
    script = f"""
import atexit, os
from torch import distributed
from bench.launch.slurm import array_job as job

atexit.register(os._exit, 5)
os.environ["GLOO_SOCKET_IFNAME"] = "lo"
job.work = lambda *_: distributed.init_process_group("gloo", store=distributed.HashStore(), rank=0, world_size=1) or 0
job.run_group({str(tmp_path / "manifest.json")!r}, 0)
"""
    Manifest(contexts={}, device="cpu", figures=False, groups=[]).write(tmp_path / "manifest.json")
    assert subprocess.run([sys.executable, "-c", script], env=environment(), check=False).returncode == 0
