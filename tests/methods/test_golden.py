"""All 31 rows, through the real loop, against traces from the papers' authors' code (see tests/golden/README.md)."""

import json
import math
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

from bench.plan.grid import registered_rows
from bench.plugins.registry import load_methods
from bench.schema.published import table1
from bench.schema.settings import Train
from bench.training.batches import Batch
from bench.training.trainer import Trainer

TRACES = json.loads((Path(__file__).parents[1] / "golden" / "traces.json").read_text())
SCENARIO = TRACES["scenario"]
# Where the traces depart from the methods' defaults.
SETTINGS = {"free-at": {"replays": 2}, "fgsm-pgi": {"reset_period": 3}}
WEIGHTS = {"fgsm-pgi+qub-static": {"weight": 12.5}, "fgsm-uap+qub-static": {"weight": 15}}


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv1, self.bn1 = nn.Conv2d(3, 4, 3, 2, 1, bias=False), nn.BatchNorm2d(4)
        self.conv2, self.bn2 = nn.Conv2d(4, 8, 3, 2, 1, bias=False), nn.BatchNorm2d(8)
        self.fc = nn.Linear(8, 10)

    def forward(self, x):
        return self.fc(self.bn2(self.conv2(self.bn1(self.conv1(x)).relu())).relu().mean((2, 3)))


class InOrder:
    samples = SCENARIO["n"]

    def __init__(self):
        pixels = np.random.RandomState(SCENARIO["image_seed"]).random_sample((self.samples, 3, 8, 8))
        labels = np.random.RandomState(SCENARIO["label_seed"]).random_sample(self.samples)
        self.images, self.labels = torch.tensor(1.2 * pixels - 0.1).clamp(0, 1), torch.tensor(10 * labels).long()

    def __len__(self):
        return math.ceil(self.samples / SCENARIO["batch_size"])

    def get(self, epoch, index):
        indices = torch.arange(self.samples).split(SCENARIO["batch_size"])[index]
        return Batch(self.images[indices], self.labels[indices], indices)


class CountedNoise:
    requests = 0

    def next_stream(self):
        self.requests += 1
        return np.random.RandomState(SCENARIO["noise_seed"] + self.requests - 1)

    def rand(self, shape):
        return torch.tensor(self.next_stream().random_sample(tuple(shape)))

    def randn(self, shape):
        return torch.tensor(self.next_stream().standard_normal(tuple(shape)))


def initial_weights():
    return {
        entry["name"]: torch.tensor(
            entry["mean"] + entry["std"] * np.random.RandomState(seed).standard_normal(entry["shape"])
        )
        for seed, entry in enumerate(SCENARIO["init"], SCENARIO["init_seed"])
    }


def test_the_traces_cover_table_1():
    assert set(TRACES["rows"]) == set(table1())
    assert len(table1()) == 31


@pytest.mark.parametrize("row", TRACES["rows"])
def test_row_reproduces_its_trace(row):
    choice, trace, weights = registered_rows(load_methods())[row], TRACES["rows"][row], initial_weights()
    method = choice.entry.method(**SETTINGS.get(choice.entry.name, {}), **WEIGHTS.get(row, {}))
    model, noise = Network().double(), CountedNoise()
    model.load_state_dict(weights, strict=False)
    recipe = Train(milestones=(), **{key: SCENARIO[key] for key in ("epochs", "lr", "momentum", "weight_decay")})
    eps = SCENARIO["eps_255"] / 255
    trainer = Trainer(model, method, InOrder(), noise, objective=choice.objective, train=recipe, eps=eps, classes=10)
    if hasattr(method, "head"):
        names = {"0.weight": "H1.weight", "0.bias": "H1.bias", "2.weight": "H2.weight", "2.bias": "H2.bias"}
        method.head.load_state_dict({ours: weights[theirs] for ours, theirs in names.items()})

    for _ in range(trainer.length):
        trainer.advance()

    np.testing.assert_allclose(trainer.drain()[0], trace["losses"], rtol=1e-6, atol=1e-8)
    assert model.state_dict().keys() == trace["final"].keys()
    for name, tensor in model.state_dict().items():
        np.testing.assert_allclose(tensor.flatten(), trace["final"][name], rtol=1e-6, atol=1e-8, err_msg=name)
    assert noise.requests == trace["noise_requests"]
