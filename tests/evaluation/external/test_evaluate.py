import json
import random
import runpy
import shutil
import socket
from dataclasses import fields
from importlib.resources import files
from importlib.util import find_spec

import numpy as np
import pytest
import torch

from bench import api
from bench.core.seeding import seed_globals
from bench.data.sources import DataSource
from bench.launch import add_to
from bench.models.checkpoints.robustbench import import_robustbench
from bench.reporting.leaderboard.write import refresh
from tests.support import CPU, ROOT, finished, read_csv, require, tiny_plan

CROWN = ROOT / "docs" / "examples" / "crown_resnets.py"
STANDARDISED = "--mean", "0.4914,0.4822,0.4465", "--std", "0.2471,0.2435,0.2616"
TRADES = "mnist_trades_smallcnn.pt", "--model", "small-cnn", "--dataset", "mnist"
FAST = "mnist_fast_fgsm.pth", "--model", "fast-mnist", "--dataset", "mnist"
CERTIFIED = "mnist_convex_eps0.1.pth", "--model", "fast-mnist", "--dataset", "mnist", "--eps", "0.1"
EXAMPLE = files("pyautoattack") / "examples" / "model_test.pt"


@pytest.fixture
def evaluate(cli):
    def call(*arguments):
        status, out, err = cli("evaluate", *arguments, "--json")
        assert status == 0, err
        return json.loads(out)

    return call


@pytest.fixture
def public(evaluate, real_data):
    return lambda name, *arguments: evaluate(real_data / "checkpoints" / name, "--data", real_data, *arguments)


@pytest.fixture
def robustbench(monkeypatch):
    require(find_spec("robustbench"), "the robustbench extra is not installed")
    monkeypatch.setattr(socket, "getaddrinfo", None)  # so that nothing can be downloaded
    return import_robustbench()


@pytest.mark.parametrize(
    ("arguments", "published"),
    [
        (TRADES, 99.48),
        (FAST, 98.50),
        (CERTIFIED, 98.20),
        (("cifar10_resnet2b.pth", "--model", f"{CROWN}:resnet2b", *STANDARDISED), 69.25),
        (("cifar10_resnet4b.pth", "--model", f"{CROWN}:resnet4b", *STANDARDISED), 77.20),
    ],
)
def test_published_clean_accuracy(public, arguments, published):
    scores = public(*arguments, "--attacks", "sa")
    assert (scores["sa"], scores["images"]["sa"]) == (pytest.approx(published), 10_000)
    assert scores["alarms"] == []


def test_pgd_on_the_certified_model_is_the_published_one_and_above_the_certificate(public):
    scores = public(*CERTIFIED, "--attacks", "pgd20,fgsm")
    assert 94.2 <= scores["worst"] <= scores["pgd20"] == pytest.approx(95.9, abs=0.3)


def test_pyautoattack_s_example_resnet(evaluate, real_data):
    assert (
        evaluate(EXAMPLE, "--model", "resnet18", "--data", real_data, "--size", 1000, "--attacks", "sa")["sa"] == 93.7
    )


def test_a_run_scores_as_in_its_leaderboard(evaluate, trained):
    run = trained["n-fgsm"]
    recorded = {m.name: run.score(m).accuracy for m in run.requested()}
    for reference in (run.path, run.weights_file("best")):
        scores = evaluate(reference, "--size", 100, "--attacks", "pgd10,pgd20")
        assert {name: scores[name] for name in recorded} == recorded
    assert evaluate(run.path, "--checkpoint", "last", "--eps", "0.4", "--attacks", "pgd10")["pgd10"] < 10


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["absent.pt", "--dataset", "digits"], "there is no checkpoint"),
        (["."], "is not a run"),
        (["RUN", "--eps", "8"], '"8/255"'),
        (["RUN", "--attacks", "pdg20"], "did you mean 'pgd20'"),
        (["RUN", "--model", "resnet18"], "comes with its model"),
        (["RUN", "--add-to", "."], "has no leaderboard"),
        (["RUN", "--add-to", ".", "--size", "3"], "leave out --size"),
        (["robustbench:Standard", "--dataset", "digits"], "cifar10 or cifar100"),
    ],
)
def test_bad_input(cli, trained, arguments, message):
    status, out, err = cli("evaluate", *(trained["no-at"].path if word == "RUN" else word for word in arguments))
    assert (status, out) == (2, "")
    assert message in err


def test_an_external_row(cli, trained, tmp_path, monkeypatch):
    monkeypatch.setattr(add_to, "refresh", lambda folder, figures: refresh(folder, figures=False))
    table = shutil.copytree(trained["n-fgsm"].experiment_dir, tmp_path / "results" / "mine")
    torch.save(api.load_model(trained["n-fgsm"].path).state_dict(), tmp_path / "rival.pt")
    for _ in range(2):
        assert cli("evaluate", "rival.pt", "--model", "digits-cnn", "--add-to", table, "--title", "Rival").status == 0
    _, ours, _, rival = read_csv(table / "leaderboard.csv")
    assert (rival["title"], rival["train_seconds"], rival["status"]) == ("Rival", "", "done")
    assert [rival[key] for key in ("sa", "pgd10", "pgd20")] == [ours[key] for key in ("sa", "pgd10", "pgd20")]
    assert "4 done" in cli("status").out


def test_a_zoo_model_is_scored_from_robustbench_s_cache(cli, evaluate, robustbench, real_data, tmp_path):
    name, flags = "Addepalli2022Efficient_RN18", ("--data", real_data, "--size", 200, "--attacks", "sa")
    file = tmp_path / "models" / "cifar10" / "Linf" / f"{name}.pt"
    file.parent.mkdir(parents=True)
    shutil.copyfile(EXAMPLE, file)
    images, labels = DataSource.find("cifar10", real_data).load().test[:200].floats(CPU)
    expected = robustbench.utils.clean_accuracy(robustbench.load_model(name), images, labels)
    assert evaluate(f"robustbench:{name}", *flags)["sa"] == pytest.approx(100 * expected)
    assert expected > 0.9

    file.write_text("<html>Quota exceeded</html>")
    assert "quota page" in cli("evaluate", f"robustbench:{name}", *flags).err
    assert f"did you mean '{name}'" in cli("evaluate", f"robustbench:{name[:-1]}", *flags).err


@pytest.mark.parametrize("model", [["model.mean=0.3", "model.std=0.4"], ["model.name=wrn-10-1"]])
def test_an_export_stands_alone_and_robustbench_agrees(evaluate, robustbench, tmp_path, model):
    plan = tiny_plan(tmp_path, "no-at", *model)
    scores = evaluate(finished(plan)[0].path, "--attacks", "sa", "--export", "out")
    assert "bench" not in (tmp_path / "out" / "model.py").read_text()
    exported = runpy.run_path(str(tmp_path / "out" / "model.py"))["load_model"]()
    theirs = robustbench.utils.clean_accuracy(exported, *plan.source.load().test.floats(CPU))
    entry = json.loads((tmp_path / "out" / "entry.json").read_text())
    assert 100 * theirs == pytest.approx(scores["sa"])
    assert entry["clean_acc"] == f"{100 * theirs:.2f}"
    assert entry.keys() <= {field.name for field in fields(robustbench.utils.ModelInfo)}


def test_a_run_on_colour_scores_grey_images_as_three_equal_channels(evaluate):
    digits = DataSource.find("digits", ROOT).load().test
    labels = digits.labels.numpy()
    for name, channels in (("grey", 1), ("colour", 3)):
        pixels = digits.pixels.repeat(1, channels, 1, 1).numpy()
        np.savez(name, x_train=pixels, y_train=labels, x_test=pixels, y_test=labels)
    (run,) = finished(tiny_plan("results", "no-at", "data.name=colour.npz"))
    grey, colour = (evaluate(run.path, "--dataset", f"{name}.npz", "--attacks", "sa") for name in ("grey", "colour"))
    assert grey["sa"] == colour["sa"] > 30
    assert ("three equal channels" in grey["notes"][0], colour["notes"]) == (True, [])


def test_a_run_keeps_the_pgd_step_of_its_leaderboard(evaluate):
    for eps in (0.2, 0.1):
        (run,) = finished(tiny_plan("results", "no-at", "eval.pgd_step=0.03", f"eval.eps={eps}"))
    for flags in ([], ["--eps", 0.1]):
        assert evaluate(run.path, "--attacks", "pgd10", "--size", 4, *flags)["pgd_step"] == pytest.approx(0.03)


def test_a_file_of_weights_has_no_other_checkpoint(cli, trained):
    flags = shutil.copy(trained["no-at"].weights_file("best"), "mine.safetensors"), "--model", "digits-cnn"
    for command in (["evaluate"], ["analyze", "eigenvalue"]):
        status, _, err = cli(*command, *flags, "--dataset", "digits", "--checkpoint", "last")
        assert (status, "--checkpoint chooses" in err) == (2, True)


def test_the_api_leaves_the_caller_s_generators_and_model_as_they_were(trained):
    def draws(with_calls):
        seed_globals(5)
        if with_calls:
            model = api.load_model(trained["no-at"].path).train()
            api.evaluate(model, dataset="digits", eps=0.3, attacks=["pgd2", "apgd", "fgsm"], size=8)
            assert model.training
            assert all(weight.requires_grad and weight.grad is None for weight in model.parameters())
        return random.random(), np.random.rand(), torch.rand(1).item()

    assert draws(True) == draws(False)


def test_a_misspelt_checkpoint_is_named(trained):
    with pytest.raises(api.BadInput, match="did you mean 'last'"):
        api.load_model(trained["no-at"].path, "lats")
