from itertools import islice

import foolbox
import pytest
import torch
from pyautoattack import AutoAttack
from scipy import stats
from torch import nn

from bench import api
from bench.core.errors import BadInput
from bench.data.readers import read_digits
from bench.evaluation.attacks.autoattack import SCREENING, STANDARD, Ensemble
from bench.evaluation.attacks.dispatch import find_attack
from bench.evaluation.attacks.pgd import ascend, pgd, random_starts
from bench.evaluation.measure import NAN_LOGITS, ZERO_GRADIENTS
from bench.evaluation.target import Target
from bench.records.scores import Measurement
from methods.core.threat import LinfBall
from tests.support import CPU, robust_examples, write

EPS = 0.2
BALL = LinfBall(EPS)


@pytest.fixture
def scene(trained):
    return api.load_model(trained["n-fgsm"].path), *read_digits().test[:60].floats(CPU)


def attack_named(name, eps=EPS):
    if name in ("aa", "apgd"):
        return Ensemble(STANDARD if name == "aa" else SCREENING)
    return find_attack(Measurement(name=name, eps=eps, size=1, shard=1, pgd_step=0.25), {})


def test_pgd_agrees_with_foolbox_image_for_image(scene):
    model, images, labels = scene
    model, images = model.double(), images.double()
    start = (images + torch.empty_like(images).uniform_(-EPS, EPS)).clamp(0, 1)

    class FromStart(foolbox.attacks.LinfPGD):
        def get_random_start(self, x0, epsilon):
            return type(x0)(start)

    _, theirs, fooled = FromStart(rel_stepsize=0.25, steps=20)(
        foolbox.PyTorchModel(model, (0, 1), "cpu"), images, labels, epsilons=EPS
    )
    target = Target(model, images)
    ours = ascend(target, images, labels, BALL, start, 20, 0.25)
    torch.testing.assert_close(ours, theirs)
    assert (target.judge(ours) != labels).equal(fooled)
    assert 5 < fooled.sum() < 55


def test_bim_is_foolbox_s_basic_iterative_attack(scene):
    model, images, labels = scene
    model, images = model.double(), images.double()
    attack = foolbox.attacks.LinfBasicIterativeAttack(rel_stepsize=0.25, steps=7)
    _, theirs, _ = attack(foolbox.PyTorchModel(model, (0, 1), "cpu"), images, labels, epsilons=EPS)
    torch.testing.assert_close(attack_named("bim7")(Target(model, images), images, labels, BALL, 0), theirs)


def test_restarts_only_ever_break_more(scene):
    model, images, labels = scene
    target = Target(model, images)
    once, often = (
        target.judge(pgd(target, images, labels, BALL, 0, steps=2, restarts=restarts, step=0.5)) == labels
        for restarts in (1, 20)
    )
    assert (often <= once).all()
    assert often.sum() < once.sum()


@pytest.mark.slow
def test_aa_is_the_stock_ensemble(scene):
    model, images, labels = scene
    images, labels = images[:16], labels[:16]
    stock = AutoAttack(model, norm="Linf", eps=EPS, seed=0, version="standard", device="cpu")
    _, predictions = stock.run_standard_evaluation(images, labels, batch_size=16)
    ours = robust_examples(attack_named("aa"), Target(model, images), images, labels, BALL, 0)
    assert ours.equal(predictions == labels)
    assert ours.any()


@pytest.mark.parametrize(
    ("name", "classes", "exact"),
    [("fgsm", 2, True), ("pgd10", 2, True), ("mi-fgsm", 2, True), ("deepfool", 2, True), ("cw", 2, False),
     ("aa", 4, True), ("apgd", 200, True)],
)  # fmt: skip
def test_attacks_against_a_linear_model_s_exact_robustness(name, classes, exact):
    torch.manual_seed(0)
    model, images, eps = nn.Sequential(nn.Flatten(), nn.Linear(16, classes)), 0.3 + 0.4 * torch.rand(40, 1, 4, 4), 0.02
    with torch.no_grad():
        model[1].bias.copy_(-0.5 * model[1].weight.sum(1))
        logits, weight = model(images), model[1].weight
    labels = logits.argmax(1)
    reach = eps * (weight[labels, None] - weight).abs().sum(2)
    truth = (logits.gather(1, labels[:, None]) - logits >= reach).all(1)
    if classes == 200:
        eps, truth = eps / 4, (logits.gather(1, labels[:, None]) - logits >= reach / 4).all(1)

    found = robust_examples(attack_named(name, eps), Target(model, images), images, labels, LinfBall(eps), 0)
    assert 0 < truth.sum() < 40
    assert (found >= truth).all()
    assert found.equal(truth) if exact else found.sum() < 40


@pytest.mark.parametrize(
    ("result", "message"),
    [
        (lambda x: (x + 0.3).clamp(0, 1), "beyond eps"),
        (lambda x: (x + EPS + 1e-5).clamp(0, 1), "beyond eps"),
        (lambda x: x - 0.1, r"outside \[0, 1\]"),
        (lambda x: x * torch.nan, "not finite"),
        (lambda x: x[:1], "shaped as"),
        (lambda x: (x, x), "one tensor"),
        (lambda x: x.mul_(0), "beyond eps"),
    ],
)
def test_attacks_are_not_trusted(scene, result, message):
    model, images, labels = scene
    with pytest.raises(BadInput, match=message):
        robust_examples(lambda _, x, *__: result(x), Target(model, images), images, labels, BALL, 0)


def test_an_image_that_is_wrong_when_clean_is_never_robust(scene):
    model, images, _ = scene
    target = Target(model, images)
    wrong = target(images).topk(2).indices[:, 1]
    wrong[0] = target.judge(images)[0]

    def helpful(target, x, y, ball, _):
        return (x - ball.eps * target.loss_gradient(x, y).sign()).clamp(0, 1)

    assert (target.judge(helpful(target, images, wrong, BALL, 0)) == wrong).sum() > 1
    assert robust_examples(helpful, target, images, wrong, BALL, 0).tolist() == [True] + [False] * 59


def test_fooling_only_the_search_network_is_no_success_and_no_escape(scene):
    model, images, labels = scene
    honest, misled = Target(model, images), Target(model, images)
    misled.network = nn.Sequential(nn.Flatten(), nn.Linear(64, 10))
    nn.init.zeros_(misled.network[1].weight)
    misled.network[1].bias.data = torch.eye(10)[0]
    others = labels != 0
    expected, found = (
        robust_examples(attack_named("fgsm"), t, images[others], labels[others], BALL, 0) for t in (honest, misled)
    )
    assert found.equal(expected)


@pytest.mark.parametrize("name", ["pgd20", "apgd"])
def test_neither_memory_nor_fast_search_moves_the_score(scene, name):
    model, images, labels = scene
    roomy, cramped, fast = Target(model, images), Target(model, images), Target(model, images, "fast")
    cramped.call_size, cramped.graph_size = 25, 25
    expected, split, searched = (
        robust_examples(attack_named(name), t, images, labels, BALL, 0) for t in (roomy, cramped, fast)
    )
    assert split.equal(expected)
    assert (searched != expected).sum() <= 1
    assert not fast(images).equal(roomy(images))


def test_a_model_that_calls_view_is_scored(scene):
    class Viewing(nn.Module):
        def __init__(self):
            super().__init__()
            self.conv, self.out = nn.Conv2d(1, 4, 3), nn.Linear(144, 10)

        def forward(self, x):
            return self.out(self.conv(x).view(len(x), -1))

    torch.manual_seed(0)
    scores = api.evaluate(Viewing(), dataset="digits", eps=0.5, attacks=["pgd10"], size=50)
    assert scores["pgd10"] == 0 < scores["sa"]


@pytest.mark.parametrize(
    ("change", "warning"),
    [
        (lambda model, x: model(x) * torch.nan, NAN_LOGITS),
        (lambda model, x: model(x.mul(16).round() / 16), ZERO_GRADIENTS),
        (lambda model, x: model(x) + 1000 * torch.eye(10)[3], "predicts one class"),
    ],
)
def test_warnings(scene, change, warning):
    class Broken(nn.Module):
        def forward(self, x):
            return change(scene[0], x)

    scores = api.evaluate(Broken(), dataset="digits", eps=EPS, attacks=["pgd10"], size=50)
    assert any(warning in text for text in scores["alarms"])
    assert (scores["sa"] == 0) == (warning == NAN_LOGITS)


def test_a_user_s_attack_and_the_worst_case(scene, tmp_path):
    source = "def darken(model, images, labels, eps):\n    return (images - eps).clamp(0, 1)\n"
    attack = f"{write(tmp_path / 'mine.py', source)}:darken"
    model, images, labels = scene
    scores = api.evaluate(model, dataset="digits", eps=EPS, attacks=[attack, "fgsm"], size=60)
    survive = (model(images).argmax(1) == labels) & (model((images - EPS).clamp(0, 1)).argmax(1) == labels)
    assert scores["mine_py_darken"] == pytest.approx(100 * survive.float().mean().item())
    assert scores["worst"] <= scores["fgsm"] < scores["mine_py_darken"]


def test_pgd_starts_are_uniform_in_the_ball():
    first, second = islice(random_starts(torch.full((100, 1, 8, 8), 0.5), BALL, 0), 2)
    assert stats.kstest((first - 0.5).flatten(), stats.uniform(-EPS, 2 * EPS).cdf).pvalue > 0.01
    assert not first.equal(second)


def test_an_image_that_a_fickle_model_gets_right_only_later_is_not_robust(scene):
    model, images, labels = scene
    target = Target(model, images)
    verdicts = iter([labels.where(torch.arange(60) < 5, -1), labels])
    target.judge = lambda _: next(verdicts)
    assert robust_examples(lambda _, x, *__: x, target, images, labels, BALL, 0).sum() == 5
