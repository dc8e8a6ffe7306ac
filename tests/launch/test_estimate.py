import pytest

from bench.launch.estimate import BF16_RATE, FP32_RATE, TF32_RATE, count_run, estimate
from bench.launch.prepare import missing_work
from bench.planning.planner import make_plan

RESNET18_FLOPS = 2 * 555.4e6  # the usual count of its multiply-adds on CIFAR-10


def estimated(tmp_path, row, *settings):
    plan = make_plan("cifar10", row, assignments=["seeds=0", *settings], results=tmp_path)
    return estimate(plan, missing_work(plan, redo=False), 1), count_run(plan, plan.specs[0])


@pytest.mark.parametrize(("row", "reduced", "exact"), [("n-fgsm", 5, 0), ("elle-a", 5, 9), ("free-at", 3, 0)])
def test_passes_in_fp32_are_charged_at_its_rate(tmp_path, row, reduced, exact):
    found, counts = estimated(tmp_path, row)
    seconds = 100 * 49_000 * (reduced / BF16_RATE + exact / FP32_RATE) + counts.validation_passes / TF32_RATE
    assert found.training_hours == pytest.approx(RESNET18_FLOPS * seconds / 3600, rel=1e-3)


def test_scoring_is_charged_at_the_rate_of_its_search(tmp_path):
    usual, strict = (estimated(tmp_path, "no-at", *settings)[0] for settings in ([], ["eval.search=fp32"]))
    assert strict.scoring_hours / usual.scoring_hours == pytest.approx(TF32_RATE / FP32_RATE)
