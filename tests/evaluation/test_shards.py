import pytest

from bench import api
from bench.core.worker_context import Stopped, WorkerContext
from bench.evaluation import stage
from bench.launch.job import run_task
from bench.launch.prepare import context_of, prepare
from bench.models.weights import copy_weights, save_weights
from tests.support import CPU, fingerprint, finished, tiny_plan, work_here

SHARDED = "eval.shard=10", "eval.attacks=pgd3-2,pgd2"


@pytest.fixture
def measured(monkeypatch):
    """The shards that have been measured, in order."""
    shards = []
    take = stage.score_shard

    def noted(scorer, measurement, index):
        outcome = take(scorer, measurement, index)
        shards.append((measurement.name, index))
        return outcome

    monkeypatch.setattr(stage, "score_shard", noted)
    return shards


def test_scoring_resumes_at_its_shard_with_cheap_attacks_first(tmp_path, measured):
    plan = tiny_plan(tmp_path, "n-fgsm", *SHARDED)
    with pytest.raises(Stopped):
        work_here(plan, stop=lambda: len(measured) == 10)
    (run,) = finished(plan)
    assert measured == [(name, index) for name in ("sa", "pgd2", "pgd3-2") for index in range(4)]
    assert fingerprint(run) == fingerprint(finished(tiny_plan(tmp_path / "uninterrupted", "n-fgsm", *SHARDED))[0])
    assert not list(run.path.glob("shards/*"))


def test_shards_spread_over_workers_give_the_same_result(tmp_path, measured):
    plan, place = tiny_plan(tmp_path, "n-fgsm", *SHARDED), WorkerContext(CPU, 1)
    (task,) = prepare(plan, redo=False)
    for part in (2, 0, 1):
        assert not run_task(task.model_copy(update={"part": part, "parts": 3}), context_of(plan, 60), place, print)
    assert len(measured) == len(set(measured)) == 12
    assert fingerprint(task.folder) == fingerprint(finished(tiny_plan(tmp_path / "whole", "n-fgsm", *SHARDED))[0])


def test_adding_an_attack_a_seed_or_a_row_redoes_nothing(tmp_path, measured):
    (run,) = finished(tiny_plan(tmp_path))
    trained_at = run.training_file.stat().st_mtime_ns
    measured.clear()
    finished(tiny_plan(tmp_path, "n-fgsm", "eval.attacks=pgd10,fgsm"))
    assert measured == [("fgsm", 0)]
    assert len(work_here(tiny_plan(tmp_path, "n-fgsm,no-at", "seeds=0,1"))) == 3
    assert run.training_file.stat().st_mtime_ns == trained_at


@pytest.mark.parametrize(("checkpoint", "split"), [("best", "test"), ("last", "test"), ("last", "val")])
def test_a_score_is_of_the_checkpoint_and_the_images_that_it_names(tmp_path, checkpoint, split):
    plan = tiny_plan(tmp_path, "no-at", f"eval.checkpoint={checkpoint}", f"eval.split={split}", "eval.attacks=sa")
    (task,) = prepare(plan, redo=False)
    run = task.folder
    assert not run_task(
        task.model_copy(update={"stages": ["train"]}), context_of(plan, 60), WorkerContext(CPU, 1), print
    )
    save_weights(copy_weights(plan.network()), run.weights_file("best"))  # untrained, and so unlike the last
    finished(plan)
    digits = plan.source.load()
    images, labels = (digits.test[:40] if split == "test" else digits.train[-32:]).floats(CPU)
    right = api.load_model(run.path, checkpoint)(images).argmax(1) == labels
    assert [bit == "1" for bit in run.score(plan.measurements[0]).correct] == right.tolist()
