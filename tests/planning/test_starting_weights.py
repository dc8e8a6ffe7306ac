"""A trained model is loaded and exported without the weights that it started from."""

import runpy
from pathlib import Path

import pytest
import torch

from bench import api
from tests.support import finished, tiny_plan, write

FINE_TUNED = """
import torch
from torch import nn

def make({parameter}):
    model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.Flatten(), nn.Linear(144, 10))
    if {condition}:
        model.load_state_dict(torch.load("init.pth"))
    return model
"""


def fine_tuned(parameter, condition):
    """A colour model on the grey digits, so that the export needs its wrapper too."""
    names = runpy.run_path(write(Path("net.py"), FINE_TUNED.format(parameter="", condition=False)))
    start = names["make"]().state_dict()
    torch.save(start, "init.pth")
    write(Path("net.py"), FINE_TUNED.format(parameter=parameter, condition=condition))
    (run,) = finished(tiny_plan("results", "no-at", "model.name=net.py:make", "train.lr=1e-9", "train.epochs=1"))
    model = api.load_model(run.path)
    torch.testing.assert_close(model.model[0].weight, start["0.weight"])
    return run, model


def assert_exported(model):
    exported = runpy.run_path("out/model.py")["load_model"]().eval()
    for size in (1, 7):
        images = torch.rand(size, 1, 8, 8, requires_grad=True)
        logits = [each(images) for each in (exported, model)]
        torch.testing.assert_close(*logits)
        torch.testing.assert_close(*(torch.autograd.grad(each.sum(), images) for each in logits))


def test_a_factory_that_takes_the_argument_needs_them_only_to_train(cli):
    run, model = fine_tuned("starting_weights", "starting_weights")
    Path("init.pth").unlink()
    torch.testing.assert_close(api.load_model(run.path).state_dict(), model.state_dict())
    assert cli("evaluate", run.path, "--attacks", "sa", "--export", "out").status == 0
    assert not Path("out/network.pt2").exists()
    assert_exported(model)


def test_a_factory_that_always_loads_them_is_exported_as_a_trace(cli):
    run, model = fine_tuned("", True)
    assert cli("evaluate", run.path, "--attacks", "sa", "--export", "out").status == 0
    Path("init.pth").unlink()
    assert_exported(model)
    assert b".py" not in Path("out/network.pt2").read_bytes()
    with pytest.raises(api.BadInput, match=r"init\.pth.*starting_weights"):
        api.load_model(run.path)
