"""What needs no cluster."""

import signal

import pytest

from bench.core import slurm_queue
from bench.core.errors import BadInput
from bench.launch.prepare import context_of, prepare
from bench.launch.slurm import array_job
from bench.launch.slurm.array_job import Manifest
from bench.launch.slurm.arrays import plan_arrays
from bench.launch.status import record_lost_jobs
from bench.records.progress import Submitted
from bench.training import stage
from bench.training.trainer import Trainer
from tests.support import fingerprint, finished, tiny_plan, write


@pytest.mark.parametrize(
    ("room", "max_size", "parts", "tasks"),
    [(199, 1001, 1, 186), (9, 1001, 1, 8), (199, 20, 1, 38), (199, 1001, 3, 188), (2, 1001, 4, 2)],
)
def test_any_grid_fits_the_limits(tmp_path, room, max_size, parts, tasks):
    work = prepare(tiny_plan(tmp_path, "table1", "seeds=0,1,2"), redo=False)
    training, *scoring = plan_arrays(work, room, max_size, parts)
    assert sum(len(array.groups) for array in (training, *scoring)) == tasks
    runs = [[task.run for task in group] for group in training.groups]
    assert sorted(run for group in runs for run in group) == sorted(task.run for task in work)
    for array in scoring:
        assert [[task.run for task in group] for group in array.groups] == runs


@pytest.fixture
def slices(tmp_path, monkeypatch):
    """Runs a job's time slices, as long as it asks for more. Returns the run and the requeue commands."""
    requeues = []
    monkeypatch.setattr(
        slurm_queue, "run_client", lambda *command: requeues.append(command) or "" if "requeue" in command else None
    )
    for name, value in (("SLURM_JOB_ID", "40"), ("SLURM_ARRAY_JOB_ID", "40"), ("SLURM_ARRAY_TASK_ID", "3")):
        monkeypatch.setenv(name, value)

    def run_job():
        plan = tiny_plan(tmp_path / "sliced")
        (task,) = prepare(plan, redo=False)
        manifest = Manifest(
            contexts={plan.experiment_dir: context_of(plan, 60)}, device="cpu", figures=False, groups=[[task]]
        )
        for restarts in range(30):
            monkeypatch.setattr(array_job, "_received", set())
            monkeypatch.setenv("SLURM_RESTART_COUNT", str(restarts))
            array_job.work(manifest, 0)
            if len(requeues) == restarts:
                break
        return task.folder, requeues

    return run_job


def test_a_run_that_needs_a_dozen_time_slices_gets_them(tmp_path, monkeypatch, slices):
    (calm,), advance = finished(tiny_plan(tmp_path)), Trainer.advance
    monkeypatch.setattr(Trainer, "advance", lambda self: advance(self) or array_job._received.add(signal.SIGUSR2))
    run, requeues = slices()
    assert requeues == [("scontrol", "requeue", "40_3")] * 12
    assert fingerprint(run) == fingerprint(calm)


def test_a_run_that_makes_no_progress_stops_being_requeued(monkeypatch, slices):
    monkeypatch.setattr(stage.TrainingStage, "_warm_up", lambda _: array_job._received.add(signal.SIGUSR2))
    run, requeues = slices()
    assert len(requeues) == 1
    assert "no progress" in run.failure().cause


def test_a_queued_run_with_old_code_is_not_passed_over(tmp_path, monkeypatch, capsys):
    plan = tiny_plan(tmp_path)
    (task,) = prepare(plan, redo=False)
    Submitted(train={"7_0": "log"}, code="older").write(task.folder.submitted_file)
    monkeypatch.setattr("bench.launch.status.live_jobs", lambda _, submitted: submitted.train)
    prepare(plan, redo=False)
    assert "the code of n-fgsm has changed" in capsys.readouterr().err
    with pytest.raises(BadInput, match="stop it before --redo"):
        prepare(plan, redo=True)


def test_a_lost_job_s_record_names_no_node(tmp_path, monkeypatch):
    (task,) = prepare(plan := tiny_plan(tmp_path), redo=False)
    write(
        plan.experiment_dir / "log", "slurmstepd: error: *** JOB 7 ON gpu07 CANCELLED AT 12:00 DUE TO NODE FAILURE ***"
    )
    Submitted(train={"7": "log"}).write(task.folder.submitted_file)
    monkeypatch.setattr(slurm_queue, "can_see", lambda _: True)
    monkeypatch.setattr(slurm_queue, "run_client", lambda *_: None)
    record_lost_jobs(plan.experiment_dir)
    assert task.folder.failure().cause == "job 7 ended without a result (NODE FAILURE)"
