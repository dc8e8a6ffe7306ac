"""Which jobs a folder takes for its own, with canned answers in place of SLURM."""

import json
import shutil

import pytest

from bench.core import slurm_queue
from bench.launch.prepare import prepare
from bench.launch.slurm.ownership import folder_key, job_name, origins
from bench.launch.status import has_live_job, record_lost_jobs, run_state
from bench.records.locks import Lock, held_locks
from bench.records.progress import Submitted
from bench.records.run_folder import find_runs
from tests.support import tiny_plan


class Slurm:
    def __init__(self):
        self.queued = {}
        self.ended = {}
        self.calls = []

    def add(self, job, name, submitted=100, restarts=0):
        self.queued[job] = (job, "PENDING", restarts, "None", name, submitted)
        slurm_queue.clear_cache()

    def asked(self, program):
        return [arguments for name, *arguments in self.calls if name == program]

    def ask(self, *command):
        self.calls.append(command)
        if command[0] in ("squeue", "sacct"):
            rows = self.queued if command[0] == "squeue" else self.ended
            return "".join("".join(f"{field}{slurm_queue.SEPARATOR}" for field in row) + "\n" for row in rows.values())
        if "config" in command:
            return "ClusterName = here\n"
        return ""


@pytest.fixture
def slurm(monkeypatch):
    fake = Slurm()
    monkeypatch.setattr(slurm_queue, "run_client", fake.ask)
    monkeypatch.setattr(slurm_queue, "is_configured", lambda: True)
    return fake


@pytest.fixture
def runs(tmp_path):
    return [task.folder for task in prepare(tiny_plan(tmp_path / "results", "no-at,n-fgsm"), redo=False)]


def record(run, job):
    Submitted(train={job: ""}, score={job: ""}, folder=folder_key(run.experiment_dir), origins=origins([job])).write(
        run.submitted_file
    )


@pytest.mark.parametrize("ready_script", [False, True])
def test_a_copy_has_no_jobs(slurm, runs, cli, tmp_path, ready_script):
    slurm.add("7_0", "my table" if ready_script else job_name(runs[0].experiment_dir, "train"))
    record(runs[0], "7_0")
    shutil.copytree("results", "backup")
    assert "queued" not in cli("status", "--results", "backup").out
    assert "Cancelled 0 jobs" in cli("status", "--results", "backup", "--cancel").err
    assert slurm.asked("scancel") == []
    assert "1 queued" in cli("status").out
    assert "Cancelled 1 job" in cli("status", "--cancel").err
    assert slurm.asked("scancel") == [["7"]]


def test_a_copy_does_not_take_the_original_s_emitted_array(slurm, runs, tmp_path):
    name = f"{job_name(runs[0].experiment_dir, 'array')}-stamp"
    Submitted(emitted=(name, 0), folder=folder_key(runs[0].experiment_dir)).write(runs[0].submitted_file)
    slurm.add("7_0", name)
    copy = shutil.copytree(tmp_path / "results", tmp_path / "backup")
    assert has_live_job(runs[0])
    assert not any(map(has_live_job, find_runs(copy)))


def test_a_moved_folder_says_so_after_its_jobs_have_died(slurm, runs, cli, tmp_path):
    record(runs[0], "7")
    (tmp_path / "results").rename("moved")
    assert "moved or copied from: launch again" in cli("status", "--results", "moved").out


@pytest.mark.parametrize("name", ["my-other-work", "fatbench-train-0123abcd", "my table", "two\nlines|and a bar"])
def test_another_job_with_the_same_id_is_left_alone(slurm, runs, cli, name):
    slurm.add("36", "my table")
    record(runs[0], "36")
    slurm.add("36", name, submitted=200)
    assert slurm_queue.jobs()["36"].name == name
    assert not has_live_job(runs[0])
    assert cli("status", "--cancel").status == 0
    assert slurm.asked("scancel") == []


def test_the_user_s_array_is_still_known_after_a_requeue(slurm, runs):
    slurm.add("36_0", "my table")
    record(runs[0], "36_0")
    slurm.add("36_0", "my table", submitted=200, restarts=1)
    assert has_live_job(runs[0])


def test_one_call_of_sacct_explains_all_lost_jobs_but_not_those_of_others(slurm, runs, cli):
    for run, job, name in zip(
        runs, ("7", "8"), (job_name(runs[0].experiment_dir, "train"), "other\nwork"), strict=True
    ):
        record(run, job)
        slurm.ended[job] = (job, "OUT_OF_MEMORY", "0:125", name)
    shown = cli("status").out
    assert "job 7 ended without a result (OUT_OF_MEMORY, exit code 0:125)" in shown
    assert "job 8 ended without a result (cancelled or killed)" in shown
    assert len(slurm.asked("sacct")) == 1
    record_lost_jobs(runs[0].experiment_dir)
    assert len(slurm.asked("sacct")) == 2
    assert "OUT_OF_MEMORY" in run_state(runs[0]).detail


def test_cancel_goes_on_past_a_torn_record(slurm, runs, cli):
    slurm.add("7_1", "my table")
    record(runs[1], "7_1")
    runs[0].submitted_file.write_text('{"format": 1, "tra')
    outcome = cli("status", "--cancel")
    assert outcome.status == 0
    assert (
        f"warning: {runs[0].submitted_file.relative_to(runs[0].experiment_dir.parent.parent)} is damaged" in outcome.err
    )
    assert slurm.asked("scancel") == [["7"]]


@pytest.mark.parametrize(
    ("cluster", "listed_name", "is_held"),
    [("here", None, False), ("here", "mine", False), ("here", "other work", True), ("there", None, True)],
)
def test_only_a_lock_s_own_job_proves_it_dead(slurm, tmp_path, monkeypatch, cluster, listed_name, is_held):
    with monkeypatch.context() as job:
        job.setenv("SLURM_JOB_ID", "7")
        job.setenv("SLURM_JOB_NAME", "mine")
        job.setenv("SLURM_CLUSTER_NAME", cluster)
        Lock.take(tmp_path, "train")
    file = tmp_path / "train.1"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"machine": "elsewhere"}))
    if listed_name:
        slurm.add("7", listed_name)
    assert bool(held_locks(tmp_path)) == is_held
