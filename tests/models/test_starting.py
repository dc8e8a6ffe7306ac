"""`model.weights`, from a file and from a library."""

import runpy
import shutil
import socket
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
import torchvision

from bench import api
from bench.core.config import Model
from bench.core.errors import BadInput
from bench.models.weights import new_model, starting_file
from bench.models.zoo import build_model
from bench.planning.plan_warnings import print_plan_warnings
from bench.planning.planner import with_data
from bench.records.differences import differences, shared_settings
from tests.data.test_data import server  # noqa: F401
from tests.support import TINY_FLAGS, finished, require, tiny_plan, work_here


def saved(path, seed=0, classes=10, wrap=lambda state: state, name="digits-cnn"):
    torch.manual_seed(seed)
    state = build_model(Model(name=name), (1, 8, 8), classes).state_dict()
    Path(path).parent.mkdir(exist_ok=True)
    torch.save(wrap(dict(state)), path)
    return state


def plan_from(file, *settings):
    return tiny_plan("results", "no-at", f"model.weights={file}", "train.epochs=1", *settings)


def test_training_starts_from_the_file_with_a_new_head_and_its_standardisation(tmp_path, capsys):
    state = saved("start.pt", classes=3, wrap=lambda state: {"net": state, "mean": [0.5], "std": [0.25]})
    plan = plan_from(tmp_path / "start.pt", "train.lr=1e-12")
    print_plan_warnings(plan)
    assert "no head for 10 classes, so 9.weight, 9.bias start afresh" in capsys.readouterr().err
    (run,) = finished(plan)
    assert str(tmp_path) not in run.spec_file.read_text()
    for model in (new_model(run), plan.network(), api.load_model(run.path)):
        torch.testing.assert_close(model.model[0].weight, state["0.weight"])
        assert (model.mean.item(), model.std.item()) == (0.5, 0.25)


def test_weights_are_known_by_content():
    state = saved("a/best.pt")
    safetensors.torch.save_file({f"module.{name}": tensor for name, tensor in state.items()}, "same.safetensors")
    saved("b/best.pt", seed=1)
    first, same, other = map(plan_from, ["a/best.pt", "same.safetensors", "b/best.pt"])
    assert first.experiment_dir == same.experiment_dir != other.experiment_dir
    words = differences([shared_settings(plan.specs[0]) for plan in (first, other)])
    assert words[0] != words[1]
    assert "of the starting weights" in words[0]
    saved("b/best.pt", seed=2)
    assert "has changed since this run was launched" in work_here(other)[0]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"name": "fast-mnist"}, "does not fit the model"),
        ({"wrap": lambda state: state | {"0.weight": state["0.weight"] * torch.nan}}, "NaN in 0.weight"),
        ({"wrap": lambda state: {"net": state, "ema": state | {"9.bias": state["9.bias"] + 1}}}, "several sets"),
    ],
)
def test_a_file_that_is_not_one_set_of_the_model_s_weights_is_refused(options, message):
    saved("start.pt", **options)
    with pytest.raises(BadInput, match=message):
        plan_from("start.pt")


def test_only_a_library_has_pretrained_weights():
    with pytest.raises(BadInput, match="is for timm:NAME and torchvision:NAME"):
        plan_from("pretrained")


def test_pretrained_weights_are_fetched_once_and_needed_by_training_alone(cli, monkeypatch, tmp_path, server):  # noqa: F811
    served, requests = server
    name = "shufflenet_v2_x0_5"
    theirs = torchvision.models.get_model(name)
    published = torchvision.models.get_model_weights(name).DEFAULT
    monkeypatch.setattr(published.value, "url", torchvision.datasets.CIFAR10.url.replace("cifar.tar.gz", "net.pth"))
    monkeypatch.setenv("TORCH_HOME", str(tmp_path / "torch"))
    settings = [f"model.name=torchvision:{name}", "model.weights=pretrained", "train.epochs=1", "eval.attacks=sa"]
    launch = ["run", "--grid", "no-at", *TINY_FLAGS, *(word for setting in settings for word in ("--set", setting))]
    assert cli(*launch, "--dry-run").status == 0
    assert (requests, Path("results").exists()) == ([], False)
    assert "could not be downloaded" in cli(*launch, "--fetch").err
    torch.save(theirs.state_dict(), served / "net.pth")
    assert "fc.weight, fc.bias start afresh" in cli(*launch, "--fetch").err

    requests.clear()
    shutil.rmtree(tmp_path / "torch")
    (run,) = finished(tiny_plan("results", "no-at", *settings))
    start = new_model(run)
    assert start.model.conv1[0].weight.equal(theirs.conv1[0].weight)
    assert start.mean.flatten().tolist() == pytest.approx([0.485, 0.456, 0.406])

    shutil.rmtree("results/.pretrained")
    starting_file(run).unlink()
    assert cli("evaluate", run.path, "--attacks", "fgsm", "--size", 4, "--export", "out").status == 0
    images = torch.rand(2, 1, 8, 8)
    torch.testing.assert_close(runpy.run_path("out/model.py")["load_model"]()(images), api.load_model(run.path)(images))
    assert requests == []


def test_a_pretrained_vit_is_what_timm_makes_of_it_for_these_images(monkeypatch):
    require(find_spec("timm"), "the timm extra is not installed")
    import timm

    monkeypatch.setattr(socket, "getaddrinfo", None)
    torch.save(timm.create_model("test_vit").state_dict(), "published.pth")
    monkeypatch.setattr("huggingface_hub.hf_hub_download", lambda *_: "published.pth")
    pixels = np.zeros((200, 32, 32, 3), np.uint8)
    np.savez("data.npz", x_train=pixels, y_train=np.arange(200) % 4, x_test=pixels, y_test=np.arange(200) % 4)
    ours = with_data(lambda: plan_from("pretrained", "model.name=timm:test_vit", "data.name=data.npz")).network()
    from_file = partial(timm.create_model, pretrained=True, pretrained_cfg_overlay={"file": "published.pth"})
    theirs = from_file("test_vit", img_size=32, num_classes=4)
    theirs.head = ours.model.head
    images = torch.rand(2, 3, 32, 32)
    standardise = torchvision.transforms.Normalize(theirs.pretrained_cfg["mean"], theirs.pretrained_cfg["std"])
    torch.testing.assert_close(ours.eval()(images), theirs.eval()(standardise(images)))
