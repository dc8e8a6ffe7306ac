"""The arguments of `bench.api`, and its sweeps."""

import inspect

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from bench import api
from bench.core.errors import BadInput
from bench.launch import launcher
from tests.support import TINY, in_this_process

FUNCTIONS = [getattr(api, name) for name in api.__all__ if name != "BadInput"]
REQUIRED = {"grid": "fgsm", "protocol": "digits", "run": "run", "source": "digits", "dataset": "digits", "eps": 0.1}
SETTINGS = dict(setting.split("=") for setting in TINY) | {"train.epochs": 1}


@pytest.mark.parametrize("function", FUNCTIONS, ids=lambda function: function.__name__)
def test_any_other_object_is_refused_for_every_argument(function, tmp_path):
    parameters = inspect.signature(function).parameters
    usable = REQUIRED | {"model": nn.Flatten()}
    required = {
        name: usable[name] for name, each in parameters.items() if name in usable and each.default is each.empty
    }
    for name, parameter in parameters.items():
        for value in (object(), [object()], {"key": object()}, nn.Flatten, torch.tensor(1), b"bytes"):
            with pytest.raises(BadInput, match=rf"^({name}|key) was given .*, but takes "):
                function(value) if parameter.kind is parameter.VAR_POSITIONAL else function(**required | {name: value})
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"sweep": {"train.lr": 0.1}}, "train.lr was given a Python float, but takes a list of values"),
        ({"sweep": {"train.lr": "0.1,0.2"}}, "takes a list of values"),
        ({"sweep": {"train.lr": []}}, "has no values"),
        ({"workers": 0}, "from 1 to"),
        ({"workers": True}, "a whole number"),
        ({"dataset": [DataLoader(TensorDataset(torch.zeros(1)))] * 2}, r"its Dataset in \.dataset"),
    ],
)
def test_a_launch_that_cannot_be_meant_is_refused(arguments, words):
    with pytest.raises(BadInput, match=words):
        api.run("fgsm", protocol="digits", **arguments)


def test_a_sweep_returns_every_combination_with_its_values(monkeypatch):
    asked = []
    monkeypatch.setattr(launcher, "run_locally", lambda *given: asked.append(given[3]) or in_this_process(*given))
    sweep = {
        "methods.trades.beta": np.array([1, 6]),
        "threat.eps": [0.1, "51/255"],
        "eval.checkpoint": ["best", "last"],
    }
    board = api.run("no-at,trades", protocol="digits", seeds=range(1), sweep=sweep, settings=SETTINGS, workers=3)
    assert (asked, len(board), board.table.nunique()) == ([3], 12, 4)
    assert board.loc["no-at", "methods.trades.beta"].isna().all()
    runs = api.runs().query("method == 'trades'").set_index(["methods.trades.beta", "threat.eps"])
    found = board.dropna(subset="methods.trades.beta").set_index(list(sweep)).pgd10
    expected = {
        (*values, checkpoint): run[f"pgd10{ending}"]
        for values, run in runs.iterrows()
        for checkpoint, ending in (("best", ""), ("last", "_last"))
    }
    assert found.to_dict() == expected
    assert len(expected) == 8


def test_a_swept_value_may_be_a_list(monkeypatch):
    monkeypatch.setattr(launcher, "run_locally", in_this_process)
    settings = SETTINGS | {"train.schedule": "step"}
    board = api.run("no-at", protocol="digits", sweep={"train.milestones": [[0.5], (0.5, 0.75)]}, settings=settings)
    assert sorted(board["train.milestones"]) == [(0.5,), (0.5, 0.75)]
