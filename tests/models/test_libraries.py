import runpy
import socket
from importlib.util import find_spec

import pytest
import torch
import torchvision

from bench import api
from bench.core.config import Model
from bench.core.errors import BadInput
from bench.models import zoo
from bench.models.zoo import build_model, check_model
from tests.support import finished, require, tiny_plan


@pytest.fixture(autouse=True)
def offline(monkeypatch):
    require(find_spec("timm"), "the timm extra is not installed")
    monkeypatch.setattr(socket, "getaddrinfo", None)


@pytest.mark.parametrize(
    "name", ["timm:resnet10t", "timm:vit_tiny_patch16_224.augreg_in21k", "torchvision:mobilenet_v3_small"]
)
def test_a_library_s_model_is_sized_to_the_data(name):
    for shape in ((1, 32, 32), (3, 48, 64)):
        model = build_model(Model(name=name), shape, 7)
        check_model(model, name, shape, 7)
        assert next(layer for layer in model.modules() if isinstance(layer, torch.nn.Conv2d)).in_channels == shape[0]


def test_torchvision_s_model_is_its_own():
    torch.manual_seed(0)
    theirs = torchvision.models.resnet18(num_classes=7)
    torch.manual_seed(0)
    ours = build_model(Model(name="torchvision:resnet18"), (3, 32, 32), 7)
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict())


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("timm:resnet188", "did you mean 'resnet18'"),
        ("timm:hf-hub:timm/resnet18.a1_in1k", "unknown timm model"),
        ("torchvision:fcn_resnet50", "unknown torchvision model"),
    ],
)
def test_only_the_library_s_own_classifiers_are_taken(name, message):
    with pytest.raises(BadInput, match=message):
        build_model(Model(name=name), (3, 32, 32), 10)


def test_without_timm_the_extra_is_named(monkeypatch):
    monkeypatch.setattr(zoo, "find_spec", lambda _: None)
    with pytest.raises(BadInput, match=r"\.\[timm\]"):
        build_model(Model(name="timm:resnet18"), (3, 32, 32), 10)


def test_it_trains_and_is_exported(cli):
    (run,) = finished(
        tiny_plan("results", "no-at", "model.name=timm:test_efficientnet", "train.epochs=1", "eval.attacks=sa")
    )
    assert cli("evaluate", run.path, "--attacks", "sa", "--size", 4, "--export", "out").status == 0
    images = torch.rand(2, 1, 8, 8)
    torch.testing.assert_close(runpy.run_path("out/model.py")["load_model"]()(images), api.load_model(run.path)(images))
    flags = "--model", "timm:test_efficientnet", "--dataset", "digits", "--attacks", "sa", "--size", 4, "--json"
    assert "at their own size" in cli("evaluate", "out/weights.pt", *flags).out
