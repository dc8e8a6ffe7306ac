"""A run in two tasks of one job."""

import psutil
import pytest

from bench.core.errors import BadInput
from bench.launch.prepare import missing_work
from bench.launch.slurm.job_script import with_tasks
from bench.launch.slurm.profile import Profile
from bench.launch.slurm.submit import preview
from bench.records.run_folder import find_runs
from tests.support import GATED_PLUGIN, ROOT, TINY_FLAGS, fingerprint, finished, tiny_plan, wait_until, write

PROFILE = 'device = "cpu"\ncpus_per_task = 1\nmem = "2G"\ntime = 30\n'
LOOKING_PLUGIN = """
import os
from methods import Method, register

@register("looking", qub=False)
class Looking(Method):
    def perturb(self, step):
        if rank := os.environ.get("SLURM_PROCID"):
            with open(f"{folder}/gpus-{{rank}}", "w") as file:
                file.write(os.environ["CUDA_VISIBLE_DEVICES"])
        return step.images
"""


@pytest.mark.parametrize(
    ("profile", "expected"),
    [
        ({}, {"nodes": 1, "ntasks": 4, "gres": "gpu:4", "mem": "64G", "cpus-per-task": 4}),
        ({"gres": "gpu:a100,tmp:5", "extra": {"nodes": 2}}, {"gres": "gpu:a100:2,tmp:5", "ntasks-per-node": 2}),
        ({"gpus_per_node": "a100:1", "mem_per_cpu": "2G"}, {"gpus-per-node": "a100:4", "mem-per-cpu": "2G"}),
        ({"extra": {"gpus": 1, "nodes": 4}}, {"gpus": "4", "mem": "16G"}),
        ({"mem": "0", "extra": {"gpus-per-task": 1}}, {"gpus-per-node": "4", "mem": "0"}),
    ],
)
def test_a_profile_s_requests_are_for_each_process(profile, expected):
    assert with_tasks(Profile(**profile).options(), 4).items() >= expected.items()


def test_only_a_split_job_loses_the_options_that_bind_gpus():
    options = Profile(extra={"gpus-per-task": "a100:1", "gpu-bind": "closest", "nodes": 2}).options()
    assert with_tasks(options, 1) == options
    assert {key: value for key, value in with_tasks(options, 4).items() if "gpu" in key} == {"gpus-per-node": "a100:2"}


def test_only_training_takes_several_tasks_and_nodes(tmp_path):
    tasks = missing_work(tiny_plan(tmp_path, "fgsm", "train.processes=4"), redo=False)
    training, *others = preview(tmp_path, tasks, Profile(extra={"nodes": 2})).split("sbatch ")[1:]
    assert "--nodes=2 --ntasks=4 " in training
    assert ["--nodes=1 --ntasks=1 " in job for job in others] == [True, True]
    with pytest.raises(BadInput, match="evenly over 3 nodes"):
        preview(tmp_path, tasks, Profile(extra={"nodes": 3}))


@pytest.mark.slow
@pytest.mark.parametrize("emitted", [False, True])
def test_each_task_sees_the_job_s_gpus_and_no_others_under_gpus_per_task(cluster, tmp_path, emitted):
    cluster.run("sbatch", "--gres=gpu:2", "--output=/dev/null", "--wrap=sleep 600")
    wait_until(lambda: cluster.jobs("--states=RUNNING"), "another job to take two GPUs")
    plugin = write(tmp_path / "looking.py", LOOKING_PLUGIN.format(folder=str(tmp_path)))
    profile = write(tmp_path / "cluster.toml", PROFILE + "[extra]\ngpus-per-task = 1\n")
    flags = "--grid", "looking", "--plugin", plugin, *TINY_FLAGS, "--set=train.processes=2", "--cluster", profile
    cluster.bench("run", *flags, *["--emit-sbatch", tmp_path / "jobs"] * emitted)
    if emitted:
        cluster.run("sbatch", tmp_path / "jobs" / "array.sbatch")
    (run,) = find_runs(tmp_path / "results")
    wait_until(lambda: run.is_trained() or run.failure(), "the training")
    cluster.clear()
    assert run.is_trained()
    assert [(tmp_path / f"gpus-{rank}").read_text() for rank in (0, 1)] == ["2,3", "2,3"]


@pytest.mark.slow
def test_a_killed_task_is_reported_by_its_number(cluster, tmp_path):
    gate = write(tmp_path / "gate", "")
    plugin = write(tmp_path / "gated.py", GATED_PLUGIN.format(gate=str(gate)))
    flags = "--grid", "gated", "--plugin", plugin, *TINY_FLAGS, "--set=train.processes=2", "--set=train.epochs=200"
    cluster.bench("run", *flags, "--cluster", write(tmp_path / "cluster.toml", PROFILE))
    (run,) = find_runs(tmp_path / "results")
    wait_until(lambda: run.progress() and run.progress().fraction, "the first epoch")
    (follower,) = (
        process
        for process in psutil.process_iter(["cmdline"])
        if "bench.launch.distributed.follower" in (words := process.info["cmdline"] or [])
        and str(tmp_path) in " ".join(words)
    )
    follower.parent().kill()
    cause = wait_until(run.failure, "the failure").cause
    cluster.clear()
    assert "process 2 of the run died, since the task that had started it was killed" in cause


@pytest.mark.slow
def test_a_two_task_run_is_requeued_and_ends_with_an_undisturbed_run_s_weights(cluster, tmp_path, monkeypatch):
    gate = write(tmp_path / "gate", "")
    plugin = write(tmp_path / "gated.py", GATED_PLUGIN.format(gate=str(gate)))
    settings = "train.processes=2", "train.epochs=20", "select.every=10"
    flags = "--grid", "gated", "--plugin", plugin, *TINY_FLAGS, *(f"--set={setting}" for setting in settings)
    cluster.bench("run", *flags, "--cluster", write(tmp_path / "cluster.toml", PROFILE))
    (run,) = find_runs(tmp_path / "results")
    (job,) = run.submitted().train
    wait_until(lambda: run.progress() and run.progress().fraction > 1 / 20, "the second epoch")
    assert "NumTasks=2" in cluster.run("scontrol", "show", "job", job).stdout
    cluster.run("scancel", "--signal=USR2", job)
    wait_until(run.resume_file.exists, "the save")
    gate.unlink()
    cluster.wait_until_empty()
    assert [part.ways for part in run.training().slices] == [["2 processes"]] * 2
    assert run.training().lost_seconds == 0
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    (calm,) = finished(tiny_plan(tmp_path / "local", "gated", *settings, plugins=[plugin]))
    assert fingerprint(run) == fingerprint(calm)
