"""On a real SLURM."""

import json
import os
import shutil
import sys
from pathlib import Path

import pytest

from bench.records.run_folder import find_runs
from tests.launch.slurm.cluster import private_cluster
from tests.support import (
    CRASHING_PLUGIN,
    GATED_PLUGIN,
    ROOT,
    TINY_FLAGS,
    command,
    fingerprint,
    finished,
    read_csv,
    tiny_plan,
    wait_until,
    write,
)
from tests.tools.test_tune import PLUGIN as TUNED_PLUGIN

PROFILE = 'device = "cpu"\ncpus_per_task = 1\nmem = "2G"\ntime = 30\n'
AWKWARD = 'it\'s a "$HOME" `dir` é #1'


pytestmark = pytest.mark.slow


@pytest.fixture
def accounted():
    with private_cluster(accounting=True) as running:
        yield running


def flags(tmp_path, grid, profile=PROFILE):
    return "--grid", grid, *TINY_FLAGS, "--cluster", write(tmp_path / "cluster.toml", profile)


def assert_as_local(results, local_plan):
    runs = {run.spec.id: run for run in find_runs(results)}
    for expected in finished(local_plan):
        assert fingerprint(runs[expected.spec.id]) == fingerprint(expected)


def test_a_grid_submitted_twice_at_once_with_a_row_that_crashes(cluster, tmp_path):
    plugin, results = write(tmp_path / AWKWARD / "crash.py", CRASHING_PLUGIN), tmp_path / AWKWARD / "results"
    arguments = *flags(tmp_path, "crash,n-fgsm,fgsm-uap+qub-static"), "--plugin", plugin, "--results", results
    cluster.run("scontrol", "update", "PartitionName=gpu", "State=DOWN")
    launches = [cluster.popen(*command("run", *arguments)) for _ in range(2)]
    said = [launch.communicate()[1] for launch in launches]
    assert [launch.returncode for launch in launches] == [0, 0], said
    assert sum("Nothing to submit" in text for text in said) == 1
    assert len(cluster.jobs()) == 3 + 3 + 1
    assert "3 queued" in cluster.bench("status", "--results", results).stdout

    plugin.write_text("an edit while the jobs wait")
    cluster.run("scontrol", "update", "PartitionName=gpu", "State=UP")
    cluster.wait_until_empty()
    assert_as_local(results, tiny_plan(tmp_path / "local", "n-fgsm,fgsm-uap+qub-static"))
    assert all(len(list(run.locks.glob("train.*"))) == 1 for run in find_runs(results))
    (table,) = results.glob("*/leaderboard.csv")
    assert [line["status"] for line in read_csv(table)] == ["done", "done", "failed"]
    shown = cluster.bench("status", "--results", results).stdout
    assert "KeyError: 'lost my keys'" in shown
    assert "Traceback" in Path(shown.partition("log: ")[2].strip()).read_text()


def test_warned_preempted_and_killed_runs_end_with_the_same_weights(cluster, tmp_path):
    gate = write(tmp_path / "gate", "")
    plugin = write(tmp_path / "gated.py", GATED_PLUGIN.format(gate=str(gate)))
    settings = "train.epochs=100", "select.every=50", "seeds=0,1"
    arguments = *flags(tmp_path, "gated"), "--plugin", plugin, "--save-every", 3, *(f"--set={s}" for s in settings)
    cluster.bench("run", *arguments)
    warned, _ = runs = find_runs(tmp_path / "results")
    (warned_job,), (killed_job,) = (run.submitted().train for run in runs)

    wait_until(lambda: all(run.resume_file.exists() for run in runs), "both runs to save")
    assert "epoch " in cluster.bench("status").stdout
    cluster.run("scancel", "--signal=USR2", warned_job)
    cluster.run("scancel", "--signal=KILL", killed_job)
    wait_until(lambda: (warned.locks / "train.2").exists(), "the requeue")
    progress = warned.progress().fraction
    wait_until(lambda: warned.progress().fraction > progress, "more training")
    assert f"job {killed_job} ended without a result" in cluster.bench("status").stdout

    cluster.run("srun", "--partition=urgent", "--cpus-per-task=8", "true")
    wait_until(lambda: (warned.locks / "train.2").read_text() == "released", "the preemption")
    gate.unlink()
    retried = cluster.bench("run", *arguments, "--wait")
    assert "1 task to train 1 run" in retried.stderr
    assert_as_local(tmp_path / "results", tiny_plan(tmp_path / "local", "gated", *settings, plugins=[plugin]))
    assert len(warned.training().slices) == 3
    assert warned.training().lost_seconds == 0


def test_a_real_submit_limit_refuses_midway_and_the_same_command_does_the_rest(accounted, tmp_path):
    grid, settings = "no-at,n-fgsm,free-at", ("eval.shard=10",)
    accounted.run("scontrol", "update", "PartitionName=gpu", "State=DOWN")
    accounted.limit_submissions(5)
    wait_until(lambda: "MaxSubmitJobs=5" in accounted.run("scontrol", "show", "assoc_mgr").stdout, "the limit")
    refused = accounted.bench("run", *flags(tmp_path, grid), "--set", *settings, check=False)
    assert refused.returncode == 2
    assert "3 tasks to train 3 runs" in refused.stderr
    assert "the same command submits the rest" in refused.stderr

    accounted.bench("run", *flags(tmp_path, grid, PROFILE + "max_queued = 5"), "--set", *settings)
    assert len(accounted.jobs()) == 5
    accounted.run("scontrol", "update", "PartitionName=gpu", "State=UP")
    accounted.wait_until_empty()
    assert_as_local(tmp_path / "results", tiny_plan(tmp_path / "local", grid, *settings))

    settings += ("seeds=1",)
    packed = flags(tmp_path, grid, PROFILE + "max_queued = 5\nscoring_tasks = 2")
    said = accounted.bench("run", *packed, *(f"--set={setting}" for setting in settings), "--wait").stderr
    assert (said.count("1 task to train 3 runs"), said.count("1 task to score 3 runs")) == (1, 2)
    assert_as_local(tmp_path / "results", tiny_plan(tmp_path / "local", grid, *settings))


def test_the_emitted_script_the_ready_one_and_a_list_of_checkpoints(cluster, tmp_path):
    folder, grid = tmp_path / AWKWARD, "n-fgsm,elle-a"
    cluster.bench("run", *flags(tmp_path, grid, PROFILE + "max_queued = 3"), "--emit-sbatch", folder)
    cluster.run("sbatch", "--hold", folder / "array.sbatch")
    assert "2 queued" in cluster.bench("status").stdout
    cluster.run("scontrol", "release", ",".join(cluster.jobs()))

    cluster.environment["PATH"] = os.pathsep.join([str(Path(sys.executable).parent), cluster.environment["PATH"]])
    own = *flags(tmp_path, grid), "--results", "ready"
    cluster.run("sbatch", "--array=1", "--mem=2G", "--cpus-per-task=1", ROOT / "slurm" / "table1.sbatch", *own)
    (local,) = finished(tiny_plan(tmp_path / "local", "elle-a"))
    shutil.copy(local.weights_file("best"), folder / "external.safetensors")
    listed = write(folder / "list.toml", 'protocol = "digits"\nmodel = "digits-cnn"\n[[checkpoint]]\nfile = "."')
    cluster.bench("evaluate", listed, *TINY_FLAGS[2:], "--cluster", "cluster.toml", "--results", "listed")
    cluster.wait_until_empty()
    (external,) = find_runs(tmp_path / "listed")
    assert [external.score(m).robust for m in external.requested()] == [
        local.score(m).robust for m in local.requested()
    ]
    assert_as_local(tmp_path / "results", tiny_plan(tmp_path / "local", grid))
    assert_as_local(tmp_path / "ready", tiny_plan(tmp_path / "local", "elle-a"))
    for results, statuses in (("results", ["done", "done"]), ("ready", ["missing", "done"]), ("listed", ["done"])):
        (table,) = (tmp_path / results).glob("*/leaderboard.csv")
        assert [line["status"] for line in read_csv(table)] == statuses


def test_an_unusable_gpu_fails_at_once_and_cancel_spares_other_jobs(cluster, tmp_path):
    # Submitted from inside an allocation, whose variables must not leak.
    profile = PROFILE.replace('device = "cpu"', 'setup = ["export CUDA_VISIBLE_DEVICES="]')
    launch = command("run", *flags(tmp_path, "no-at", profile), "--launcher", "slurm", "--wait")
    failed = cluster.run("srun", "--mem-per-cpu=100M", *launch, check=False)
    assert failed.returncode == 1
    assert "cannot use one" in failed.stderr

    cluster.run("scontrol", "update", "PartitionName=gpu", "MaxTime=10")
    stuck = cluster.bench("run", *flags(tmp_path, "no-at"), "--wait", check=False)
    assert "can never start (PartitionTimeLimit)" in stuck.stderr

    cluster.run("scontrol", "update", "PartitionName=gpu", "State=DOWN", "MaxTime=60")
    other = cluster.run("sbatch", "--parsable", "--job-name=two\nlines|and a bar", "--wrap=true").stdout.strip()
    cluster.bench("run", *flags(tmp_path, "no-at,gat"))
    originals = set(cluster.jobs())
    shutil.copytree(tmp_path / "results", tmp_path / "backup")
    assert "Cancelled 0 jobs" in cluster.bench("status", "--results", "backup", "--cancel").stderr

    (tmp_path / "results").rename(tmp_path / "moved")
    again = cluster.bench("run", *flags(tmp_path, "no-at,gat"), "--results", "moved").stderr
    assert "was moved or copied" in again
    assert "2 tasks to train 2 runs" in again
    assert "2 stopped" in cluster.bench("status", "--results", "moved", "--cancel").stdout
    assert set(cluster.jobs()) == originals > {other}


def test_the_doctor_as_one_job_on_a_node_without_its_gpu_and_in_a_full_partition(cluster, tmp_path):
    def doctor(profile):
        arguments = [word for word in flags(tmp_path, "n-fgsm", profile) if word != "--no-figures"]
        done = cluster.bench("doctor", *arguments, "--json", check=False)
        assert (done.returncode, len(cluster.jobs())) == (1, 0)
        return [finding for finding in json.loads(done.stdout)["findings"] if finding["outcome"] != "ok"]

    (failure,) = doctor(PROFILE.replace('device = "cpu"', 'setup = ["export CUDA_VISIBLE_DEVICES="]'))
    assert (failure["check"], "cannot use one" in failure["detail"]) == ("build", True)
    (failure,) = doctor(PROFILE + 'setup = ["exit 3"]')
    assert "without a report" in failure["detail"]
    cluster.run("scontrol", "update", "PartitionName=gpu", "MaxTime=10")
    (failure,) = doctor(PROFILE)
    assert failure["detail"].startswith("it can never start (Partition")


def test_a_sweep_is_one_array_that_can_be_paused_and_cancelled_for_one_experiment(cluster, tmp_path):
    arguments = *flags(tmp_path, "n-fgsm"), "--sweep", "threat.eps=0.1,0.3"
    paused = cluster.bench("run", *arguments, "--stop-after", 1, "--wait")
    assert (paused.stderr.count("Queued job"), "to score" in paused.stderr) == (2, False)
    assert paused.stdout.count("n-fgsm seed 0: paused after epoch 1; loss ") == 2
    cluster.wait_until_empty()
    assert cluster.bench("status").stdout.count("1 paused") == 2
    assert not any(run.is_trained() or run.score_files() for run in find_runs(tmp_path / "results"))

    cluster.run("scontrol", "update", "PartitionName=gpu", "State=DOWN")
    said = cluster.bench("run", *arguments).stderr
    assert (said.count("Queued job"), "2 tasks to train 2 runs" in said) == (3, True)
    assert cluster.bench("status").stdout.count("1 queued") == 2
    assert "Nothing to submit" in cluster.bench("run", *arguments).stderr

    shutil.copytree(tmp_path / "results", tmp_path / "copy")
    cluster.bench("status", "--results", "copy", "--cancel")
    assert len(cluster.jobs()) == 2 + 2 + 1
    first, _ = find_runs(tmp_path / "results")
    cluster.bench("status", "--results", first.experiment_dir, "--cancel")
    assert len(cluster.jobs()) == 1 + 1 + 1

    assert "1 task to train 1 run" in cluster.bench("run", *arguments).stderr
    cluster.run("scontrol", "update", "PartitionName=gpu", "State=UP")
    cluster.wait_until_empty()
    for eps in ("0.1", "0.3"):
        assert_as_local(tmp_path / "results", tiny_plan(tmp_path / "local", "n-fgsm", f"threat.eps={eps}"))
    assert [len(run.training().slices) for run in find_runs(tmp_path / "results")] == [2, 2]
    assert [read_csv(file)[0]["status"] for file in tmp_path.glob("results/*/leaderboard.csv")] == ["done", "done"]


def test_tuning_is_one_array_and_a_trial_that_dies_loses(cluster, tmp_path):
    plugin = write(tmp_path / "mine.py", TUNED_PLUGIN.format(search=', search={"breaks": (False, True)}'))
    arguments = *flags(tmp_path, "mine"), "--plugin", plugin, "--trials", 3, "--images", 8, "--out", "tuned.toml"
    arguments += "--set", "search.train.lr=0.01,0.04"
    submitted = cluster.bench("tune", *arguments).stderr
    assert "3 tasks to train 3 runs" in submitted
    assert "and then writes tuned.toml" in submitted
    assert len({job.partition("_")[0] for run in find_runs(Path("results")) for job in run.submitted().train}) == 1
    cluster.wait_until_empty()
    assert "2 done, 0 to do" in cluster.bench("tune", *arguments).stderr
    trials = read_csv("tuned-trials/trials.csv")
    assert [trial["status"] == "failed" for trial in trials] == [False, False, True]
    assert tiny_plan("results", "mine", "tuned=true", protocol="tuned.toml", plugins=[plugin]).specs[0].row.tuned
