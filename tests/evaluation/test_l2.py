import json

import foolbox
import pytest
import torch
from pyautoattack import AutoAttack
from torch import nn

from bench import api
from bench.core.errors import BadInput
from bench.data.readers import read_digits
from bench.evaluation.attacks.autoattack import SCREENING, Ensemble
from bench.evaluation.attacks.dispatch import find_attack
from bench.evaluation.attacks.pgd import ascend, random_starts
from bench.evaluation.target import Target
from bench.records.scores import Measurement
from methods.core.threat import L2Ball
from tests.support import CPU, TINY_FLAGS, finished, read_csv, robust_examples, tiny_plan

BALL = L2Ball(0.8)
L2 = "threat.norm=l2", "threat.eps=1.0"


@pytest.fixture
def scene(trained):
    return api.load_model(trained["n-fgsm"].path), *read_digits().test[:40].floats(CPU)


def test_pgd_agrees_with_foolbox_image_for_image(scene):
    model, images, labels = scene
    model, images = model.double(), images.double()
    start = BALL.project(next(random_starts(images, BALL, 0)), images)

    class FromStart(foolbox.attacks.L2PGD):
        def get_random_start(self, x0, epsilon):
            return type(x0)(start)

    _, theirs, fooled = FromStart(rel_stepsize=0.25, steps=20)(
        foolbox.PyTorchModel(model, (0, 1), "cpu"), images, labels, epsilons=BALL.eps
    )
    torch.testing.assert_close(
        ascend(Target(model, images), images, labels, BALL, start, 20, 0.25), theirs, atol=1e-5, rtol=0
    )
    assert 3 < fooled.sum() < 37


def test_apgd_leaves_the_images_that_stock_autoattack_does(scene):
    model, images, labels = scene
    stock = AutoAttack(model, norm="L2", eps=BALL.eps, seed=0, version="standard", device="cpu")
    stock.attacks_to_run = list(SCREENING)
    theirs = model(stock.run_standard_evaluation(images, labels, batch_size=40)[0]).argmax(1) == labels
    assert robust_examples(Ensemble(SCREENING), Target(model, images), images, labels, BALL, 0).equal(theirs)


@pytest.mark.parametrize("name", ["pgd20", "cw20", "bim10", "fgsm", "mi-fgsm", "deepfool"])
def test_a_linear_model_is_robust_where_its_boundary_is_further_than_eps(name):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Flatten(), nn.Linear(64, 2, bias=False))
    model[1].weight.data -= model[1].weight.data.mean(1, keepdim=True)
    images = 0.5 + 0.1 * torch.randn(200, 1, 8, 8).clamp(-3, 3)
    logits = model(images).detach()
    distances = (logits[:, 0] - logits[:, 1]).abs() / (model[1].weight[0] - model[1].weight[1]).norm().item()
    attack = find_attack(Measurement(name=name, norm="l2", eps=0.08, size=1, shard=1, pgd_step=0.25), {})
    robust = robust_examples(attack, Target(model, images), images, logits.argmax(1), L2Ball(0.08), 0)
    assert robust[distances > 0.0801].all()
    assert not robust[distances < 0.076].any()


def test_an_image_outside_the_ball_is_refused_though_no_pixel_moves_far(scene):
    model, images, labels = scene
    with pytest.raises(BadInput, match="moved an image"):
        robust_examples(lambda _, x, *__: (x + 0.2).clamp(0, 1), Target(model, images), images, labels, BALL, 0)


def test_the_norm_reaches_training_validation_the_tables_and_evaluate(cli, tmp_path):
    settings = "select.split=test", "select.size=40", "select.rule=last", "train.epochs=6", "data.train_size=512"
    (run,) = finished(tiny_plan("results", "pgd-at", "threat.norm=l2", "threat.eps=0.5", *settings))
    (twin,) = finished(tiny_plan("results", "pgd-at", "threat.eps=0.5", *settings))
    score = run.score(run.requested()[1])
    assert run.training().history[-1].robust == score.accuracy > twin.training().history[-1].clean + 20
    assert "at L2 eps 0.5 (" in cli("report", "--no-figures").out
    assert read_csv(run.experiment_dir / "leaderboard.csv")[0]["threat.norm"] == "l2"
    again = json.loads(cli("evaluate", run.path, "--attacks", "pgd10", "--size", 40, "--json").out)
    assert (again["norm"], again["eps"], again["pgd10"]) == ("l2", 0.5, score.accuracy)
    assert "L-infinity eps 0.2" in cli("evaluate", run.path, "--attacks", "sa", "--norm", "linf").out


def test_a_method_for_another_norm_is_left_out_of_all_and_refused_by_name(cli, tmp_path):
    methods = {spec.row.method for spec in tiny_plan(tmp_path, "all", *L2).specs}
    assert ({"no-at", "pgd-at", "trades"} <= methods, "n-fgsm" in methods) == (True, False)
    status, _, err = cli("run", "--grid", "n-fgsm", *TINY_FLAGS, *(f"--set={setting}" for setting in L2))
    assert (status, "n-fgsm is not defined for threat.norm=l2: choose from " in err) == (2, True)
