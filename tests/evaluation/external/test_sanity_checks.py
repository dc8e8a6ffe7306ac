"""Weights that load but are run wrongly get a warning, and those that are run rightly get none."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy, relu

from bench import api
from bench.core.config import Model
from bench.data.readers import read_digits
from bench.evaluation.external.choices import Choice
from bench.launch import add_to
from bench.models import resnets
from bench.models.zoo import PREACT_FORMS, build_model, unwrapped
from bench.reporting.leaderboard.write import refresh
from tests.support import CPU, ROOT, finished, read_csv, tiny_plan, write

DIGITS = read_digits()


def fitted(name, steps, change=lambda model: model, **standardisation):
    torch.manual_seed(0)
    model = change(build_model(Model(name=name, **standardisation), (1, 8, 8), 10))
    images, labels = DIGITS.train.floats(CPU)
    optimiser = torch.optim.Adam(model.parameters(), 0.01)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, steps)  # so that BatchNorm's statistics settle
    for batch in torch.randint(len(images), (steps, 64)):
        optimiser.zero_grad()
        cross_entropy(model(images[batch]), labels[batch]).backward()
        optimiser.step()
        schedule.step()
    return model.eval()


def accuracy(model):
    images, labels = DIGITS.test.floats(CPU)
    return 100 * (model(images).argmax(1) == labels).double().mean().item()


@pytest.fixture
def evaluate(cli):
    def call(*flags):
        status, out, err = cli("evaluate", "theirs.pt", "--dataset", "digits", "--attacks", "sa", "--json", *flags)
        assert status == 0, err
        return json.loads(out)

    return call


@pytest.fixture
def narrow(monkeypatch):
    """ResNets with few channels, which train in a moment, and leaderboards without their figures."""
    monkeypatch.setattr(resnets, "RESNET_WIDTHS", (8, 12, 16, 32))
    monkeypatch.setattr(add_to, "refresh", lambda table, figures: refresh(table, figures=False))


@pytest.mark.parametrize("name", PREACT_FORMS)
def test_each_form_is_the_function_that_its_name_says(name):
    model = build_model(Model(name=name), (1, 8, 8), 10)
    images = torch.rand(4, 1, 8, 8)
    x = model.conv1(images)
    for block in (*model.layer1, *model.layer2, *model.layer3, *model.layer4):
        active = relu(block.bn1(x))
        skipped = block.shortcut(x if "raw-shortcut" in name else active) if block.shortcut else x
        x = block.conv2(relu(block.bn2(block.conv1(active)))) + skipped
    x = x if "no-final-bn" in name else relu(model.bn(x))
    torch.testing.assert_close(model(images), model.linear(x.mean((2, 3))))


@pytest.mark.usefixtures("narrow")
def test_another_form_is_a_warning_in_the_leaderboard_until_it_is_chosen(evaluate, trained, tmp_path):
    raw = "preact-resnet18-raw-shortcut"
    model = fitted(raw, 50)
    torch.save(model.state_dict(), "theirs.pt")
    table = shutil.copytree(trained["n-fgsm"].experiment_dir, tmp_path / "results" / "mine")
    (warning,) = evaluate("--model", "preact-resnet18", "--add-to", table)["alarms"]
    assert f"% with --model {raw}" in warning
    assert raw in (table / "leaderboard.md").read_text()

    scores = evaluate("--model", raw)
    assert (scores["sa"], scores["alarms"]) == (pytest.approx(accuracy(model)), [])
    evaluate("--model", raw, "--add-to", table)
    assert "the authors' network" not in (table / "leaderboard.md").read_text()
    assert [row["title"] for row in read_csv(table / "leaderboard.csv")].count("theirs") == 1


def test_a_missing_standardisation_is_refused_and_a_wrong_one_that_is_given_is_a_warning(cli, evaluate):
    model = fitted("digits-cnn", 60, mean=0.5, std=0.5)
    torch.save(model.model.state_dict(), "theirs.pt")
    flags = "theirs.pt", "--model", "digits-cnn", "--dataset", "digits", "--size", 4
    for command in (["evaluate"], ["analyze", "transfer"]):
        status, out, err = cli(*command, *flags)
        assert (status, out, "with --mean 0.5 --std 0.5" in err) == (2, "", True)
        assert "--mean 0 --std 1 to insist on no standardisation" in err
    assert "--mean 0.5 --std 0.5" in evaluate("--model", "digits-cnn", "--mean", 0, "--std", 1)["alarms"][0]
    scores = evaluate("--model", "digits-cnn", "--mean", 0.5, "--std", 0.5)
    assert (scores["sa"], scores["alarms"]) == (pytest.approx(accuracy(model)), [])
    assert cli("analyze", "transfer", *flags, "--mean", 0, "--std", 1).status == 0
    assert "Warning for theirs" in Path("results/analysis/transfer.md").read_text()

    torch.save(fitted("digits-cnn", 60).state_dict(), "theirs.pt")
    assert "--mean 0 --std 1" in evaluate("--model", "digits-cnn", "--mean", 0.9, "--std", 0.3)["alarms"][0]


@pytest.mark.parametrize(
    ("stored", "warns"),
    [
        ({"test_acc": 0}, False),
        ({"test_acc": 1}, True),
        ({"test_acc": -1}, True),
        ({"test_acc": 0, "best_acc": 5}, False),
        ({"test_acc": 5, "best_acc": 0}, True),
        ({"best_acc": 1}, False),
        ({"best_acc": 5}, True),
        ({"best_acc": -40}, False),
    ],
)
def test_a_stored_accuracy_is_compared(evaluate, trained, stored, warns):
    model = api.load_model(trained["n-fgsm"].path)
    figures = {name: (accuracy(model) + offset) / 100 for name, offset in stored.items()}
    torch.save({"state_dict": model.state_dict()} | figures, "theirs.pt")
    alarms = evaluate("--model", "digits-cnn", "--size", 10)["alarms"]
    assert any(f"the file stores {next(iter(stored))} = " in warning for warning in alarms) == warns


def test_another_activation_is_a_warning(evaluate):
    def with_elu(model):
        return nn.Sequential(*(nn.ELU() if isinstance(layer, nn.ReLU) else layer for layer in model))

    torch.save(fitted("digits-cnn", 60, with_elu).state_dict(), "theirs.pt")
    assert "with ELU in place of ReLU" in evaluate("--model", "digits-cnn")["alarms"][0]


@pytest.mark.parametrize(("mislabelled", "kind"), [(0, "alarms"), (300, "notes")])
def test_a_gain_that_is_small_beside_the_mistakes_is_only_noted(cli, evaluate, mislabelled, kind):
    """The model tests for x > 0.94 and the truth is x > 0.97, which is 2x - 1 > 0.94. That mends 30 of 1,000."""
    pixels = np.linspace(0.0005, 0.9995, 1000)
    labels = pixels > 0.97
    labels[:mislabelled] = True
    np.savez("line.npz", x_train=pixels.reshape(-1, 1, 1), y_train=labels, x_test=np.zeros((2, 1, 1)), y_test=[0, 0])
    write(Path("net.py"), "from torch import nn\nmake = lambda: nn.Sequential(nn.Flatten(), nn.Linear(1, 2))")
    torch.save({"1.weight": torch.tensor([[-0.5], [0.5]]), "1.bias": torch.tensor([0, -0.94])}, "theirs.pt")
    flags = "--model", "net.py:make", "--dataset", "line.npz"
    assert cli("evaluate", "theirs.pt", *flags, "--attacks", "sa").status == (2 if kind == "alarms" else 0)
    scores = evaluate(*flags, "--mean", 0, "--std", 1)
    (finding,) = scores["alarms"] + scores["notes"]
    assert scores[kind] == [finding]
    assert f"{97 - mislabelled / 10}% as loaded, but {100 - mislabelled / 10}% with --mean 0.5 --std 0.5" in finding


def test_near_chance_only_an_external_file_is_asked_about_its_standardisation(cli, evaluate):
    (run,) = finished(tiny_plan("results", "no-at", "train.lr=1e-9", "train.epochs=1"))
    status, out, err = cli("evaluate", run.path, "--attacks", "sa", "--json")
    assert (status, json.loads(out)["sa"] < 25, "--mean" in out + err) == (0, True, False)
    torch.save(api.load_model(run.path).state_dict(), "theirs.pt")
    assert "--mean" in evaluate("--model", "digits-cnn")["alarms"][0]


def test_classes_in_another_order_are_a_warning(evaluate):
    weights = fitted("digits-cnn", 60).state_dict()
    for name in list(weights)[-2:]:
        weights[name] = weights[name][[0, 2, 1, *range(3, 10)]]
    torch.save(weights, "theirs.pt")
    assert "if output 1 is class 2, 2 is class 1" in evaluate("--model", "digits-cnn")["alarms"][-1]


def test_a_whole_network_with_other_layers_is_a_warning(evaluate):
    model = fitted("digits-cnn", 30)
    torch.save(model, "theirs.pt")
    assert not evaluate("--model", "digits-cnn")["alarms"]
    torch.save(nn.Sequential(*(nn.Tanh() if isinstance(layer, nn.ReLU) else layer for layer in model)), "theirs.pt")
    assert "with Tanh layers" in evaluate("--model", "digits-cnn")["alarms"][0]


def test_real_weights_for_blue_green_red_or_for_standardised_digits_are_a_warning(cli, real_data):
    def alarms(*flags):
        return json.loads(
            cli("evaluate", "theirs.pt", *flags, "--data", real_data, "--attacks", "sa", "--size", 10, "--json").out
        )["alarms"]

    weights = torch.load(real_data / "checkpoints" / "mnist_fast_fgsm.pth", "cpu")
    mnist = "--model", "fast-mnist", "--dataset", "mnist"
    # The same function of images in [-1, 1], but for the padding at their edges.
    weights["0.weight"] = weights["0.weight"] / 2
    weights["0.bias"] = weights["0.bias"] + weights["0.weight"].sum((1, 2, 3))
    torch.save(weights, "theirs.pt")
    assert "--mean 0.5 --std 0.5" in alarms(*mnist, "--mean", 0.1307, "--std", 0.3081)[0]

    weights = torch.load(next((real_data / "checkpoints").glob("*resnet2b*")), "cpu")["state_dict"]
    weights["conv1.weight"] = weights["conv1.weight"].flip(1)
    torch.save(weights, "theirs.pt")
    standardised = "--mean", "0.4914,0.4822,0.4465", "--std", "0.2471,0.2435,0.2616"
    assert "blue, green, red" in alarms("--model", f"{ROOT}/docs/examples/crown_resnets.py:resnet2b", *standardised)[0]


@pytest.mark.slow
def test_a_standardisation_that_only_robustness_shows_is_refused(cli, real_data):
    weights = torch.load(real_data / "checkpoints" / "mnist_trades_smallcnn.pt", "cpu")
    kernel, bias = list(weights)[:2]
    # The same function of standardised images: this layer has no padding.
    weights[bias] = weights[bias] + 0.1307 * weights[kernel].sum((1, 2, 3))
    weights[kernel] = weights[kernel] * 0.3081
    torch.save(weights, "theirs.pt")
    status, _, err = cli("evaluate", "theirs.pt", "--model", "small-cnn", "--dataset", "mnist", "--data", real_data)
    assert (status, "--mean 0.1307 --std 0.3081" in err) == (2, True)


@pytest.mark.parametrize("standardisation", [{}, {"mean": 0.5, "std": 0.5}])
def test_no_choice_is_tried_twice_on_the_same_images(cli, monkeypatch, standardisation):
    torch.save(unwrapped(fitted("digits-cnn", 30, **standardisation)).state_dict(), "theirs.pt")
    trials = []

    def recording(method):
        def trial(choice, images, *arguments):
            trials.append((method, choice.standardisation, choice.activation, images.hashes().tobytes()))
            return method(choice, images, *arguments)

        return trial

    for name in ("predictions", "robust"):
        monkeypatch.setattr(Choice, name, recording(getattr(Choice, name)))
    outcome = cli("evaluate", "theirs.pt", "--model", "digits-cnn", "--dataset", "digits", "--attacks", "sa")
    assert outcome.status == (2 if standardisation else 0)
    assert len(set(trials)) == len(trials) > 5
