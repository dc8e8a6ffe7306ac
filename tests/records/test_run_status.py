import pytest

from bench.records.history import Epoch
from bench.records.run_status import run_status
from bench.records.scores import Measurement, Score
from bench.records.specs import Row, Training

HEALTHY = [Epoch(epoch=1, loss=1, lr=1, train_seconds=1, fgsm=60, robust=50)]
FALLEN = [*HEALTHY, Epoch(epoch=2, loss=1, lr=1, train_seconds=2, fgsm=90, robust=0)]


def row(steps=1):
    return Row(name="mine", title="Mine", method="mine", objective="plain", order=(0, 0), steps=steps)


def score(name, robust, size=100, **more):
    measurement = Measurement(name=name, eps=0.3, size=size, shard=size, pgd_step=0.25 if "pgd" in name else None)
    return Score(measurement=measurement, correct="1" * size, robust=("1" * robust).ljust(size, "0"), **more)


def status(row, history, scores, train_eps=0.3, best_epoch=2):
    return run_status(row, Training.model_construct(history=history, best_epoch=best_epoch), None, scores, train_eps)


def scores(**robust):
    return {name: score(name, count) for name, count in robust.items()}


@pytest.mark.parametrize(
    ("robust", "expected"),
    [
        ({"fgsm": 95, "pgd20": 90, "aa": 88}, set()),
        ({"fgsm": 95, "pgd20": 70, "aa": 55}, set()),
        ({"fgsm": 95, "pgd20": 70, "aa": 54}, {"masked"}),
        ({"fgsm": 95, "pgd10": 80, "pgd50": 60, "aa": 54}, set()),
        ({"pgd20": 70, "square": 30}, {"masked"}),
        ({"pgd2": 90, "aa": 54}, set()),
        ({"fgsm": 89, "pgd20": 5, "aa": 0}, {"overfit"}),
        ({"fgsm": 98, "pgd20": 98, "aa": 4}, {"masked", "overfit"}),
        ({"fgsm": 20, "pgd20": 1, "aa": 0}, set()),
        ({}, set()),
    ],
)
def test_the_scored_checkpoint_is_judged_by_its_worst_case(robust, expected):
    assert status(row(), HEALTHY, scores(**robust)) == expected


def test_fgsm_need_not_be_a_column():
    assert status(row(), HEALTHY, {"pgd20": score("pgd20", 0, after_fgsm="1" * 100)}) == {"overfit"}


def test_a_good_earlier_checkpoint_does_not_hide_that_the_run_overfit():
    assert status(row(), FALLEN, scores(fgsm=60, aa=50)) == {"overfit"}
    assert status(row(), FALLEN, scores(fgsm=60, aa=50), best_epoch=1) == {"overfit after best epoch"}


def test_without_an_attack_in_training_nothing_is_overfit():
    assert status(row(steps=0), FALLEN, scores(fgsm=40, aa=0)) == set()


def test_falling_at_a_larger_eps_is_not_overfitting():
    fallen = scores(fgsm=80, aa=0)
    assert [status(row(), HEALTHY, fallen, train_eps=eps) for eps in (0.2, 0.3)] == [set(), {"overfit"}]


def test_columns_are_compared_on_the_images_that_they_share():
    assert status(row(), HEALTHY, {"pgd20": score("pgd20", 400, size=500), "aa": score("aa", 95)}) == set()


def test_a_network_that_predicts_one_class_gets_that_word_alone():
    dead = {"sa": score("sa", 10, predicted=[100], labelled=[10] * 10)}
    assert status(row(), FALLEN, dead) == {"failed to train"}
