import eagerpy
import foolbox
import pytest
import torch
from foolbox.attacks.carlini_wagner import best_other_classes

from bench import api
from bench.data.readers import read_digits
from bench.evaluation.attacks.dispatch import find_attack
from bench.evaluation.attacks.pgd import random_starts
from bench.evaluation.target import Target
from bench.records.columns import column_title
from bench.records.score_warnings import score_warnings
from bench.records.scores import Measurement, Score
from methods.core.threat import LinfBall
from tests.support import CPU, write

EPS = 0.2
BALL = LinfBall(EPS)


def test_cw_is_foolbox_s_pgd_on_the_margin_of_its_carlini_wagner(trained):
    model = api.load_model(trained["n-fgsm"].path).double()
    images, labels = read_digits().test[:60].floats(CPU)
    images = images.double()
    start = next(random_starts(images, BALL, 7)).clamp(0, 1)

    class OnMargin(foolbox.attacks.LinfPGD):
        def get_random_start(self, x0, epsilon):
            return type(x0)(start)

        def get_loss_fn(self, model, labels):
            def loss(inputs):
                logits = model(inputs)
                rows = eagerpy.arange(labels, len(labels))
                return (logits[rows, best_other_classes(logits, labels)] - logits[rows, labels]).sum()

            return loss

    _, theirs, _ = OnMargin(rel_stepsize=0.25, steps=20)(
        foolbox.PyTorchModel(model, (0, 1), "cpu"), images, labels, epsilons=EPS
    )
    target = Target(model, images)
    correct = target.judge(images) == labels
    found = {
        name: find_attack(Measurement(name=name, eps=EPS, size=1, shard=1, pgd_step=0.25), {})(
            target, images, labels, BALL, 7
        )
        for name in ("cw20", "pgd20")
    }
    torch.testing.assert_close(found["cw20"][correct], theirs[correct])
    assert not found["cw20"].equal(found["pgd20"])


def test_the_two_kinds_of_cw_have_headings_of_their_own():
    assert [column_title(name) for name in ("cw20", "cw50-10", "cw")] == ["CW20", "CW50-10", "Clipped L2 C&W"]


def test_a_weak_attack_gives_a_warning_even_where_fgsm_was_not_asked_for(trained, tmp_path):
    weak = write(tmp_path / "weak.py", "def idle(model, images, labels, eps):\n    return images\n")
    model = api.load_model(trained["n-fgsm"].path)
    found = api.evaluate(model, dataset="digits", eps=EPS, attacks=["pgd20", "cw20-2", f"{weak}:idle"], size=100)
    assert found["alarms"] == [
        "weak.py:idle is clearly weaker than FGSM on the same images, so it overstates robustness"
    ]
    assert found["cw20_2"] <= found["pgd20"] + 2


@pytest.mark.parametrize(
    ("size", "after_cw", "after_fgsm", "is_raised"),
    [
        (64, 45, 28, True),
        (64, 31, 28, False),
        (10000, 5100, 5000, False),
        (10000, 5300, 5000, True),
        (64, 9, 28, False),
    ],
)
def test_stored_scores_are_held_against_their_fgsm_column(size, after_cw, after_fgsm, is_raised):
    def score(name, robust):
        measurement = Measurement(name=name, eps=EPS, size=size, shard=size)
        return Score(measurement=measurement, correct="1" * size, robust=("1" * robust).ljust(size, "0"))

    assert bool(score_warnings({"cw": score("cw", after_cw), "fgsm": score("fgsm", after_fgsm)})) == is_raised
