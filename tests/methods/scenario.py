"""The tiny float64 runs of tests/golden, rebuilt from whatever files are there."""

import json
import math
from pathlib import Path

import numpy as np
import torch
from torch import nn

from bench.core.config import Train
from bench.plugins.registry import load_methods
from bench.training.loader import Batch
from bench.training.trainer import Trainer

FILES = {
    file.stem: json.loads(file.read_text()) for file in sorted((Path(__file__).parents[1] / "golden").glob("*.json"))
}
# Our names for the files' settings, where they differ: in any method, and then in single ones.
NAMES = {"alpha": "step_size", "lambda": "weight", "attack_lambda": "attack_weight", "noise_factor": "noise"}
AAER = {"lambda1": "weight", "lambda2": "drop_weight", "lambda3": "variation_weight"}
AWP = {"gamma": "awp_size", "warmup": "awp_warmup"}
OWN_NAMES = {
    "atas": {"c": "gradient_scale", "beta": "decay"},
    "elle-a": {"lambda_max": "max_weight"},
    "fgsm-ckpt": {"c": "checkpoints"},
    "fgsm-uap": {"rho": "pattern_size"},
    "n-aaer": AAER,
    "pgd-at-awp": AWP,
    "rs-aaer": AAER,
    "sora": {"tau": "tolerance", "beta": "rate", "v0": "initial_linearity"},
    "trades-awp": AWP,
}


class Network(nn.Module):
    def __init__(self, weights):
        super().__init__()
        first, channels = weights["conv1.weight"].shape[:2]
        classes, second = weights["fc.weight"].shape
        self.conv1, self.bn1 = nn.Conv2d(channels, first, 3, 2, 1, bias=False), nn.BatchNorm2d(first)
        self.conv2, self.bn2 = nn.Conv2d(first, second, 3, 2, 1, bias=False), nn.BatchNorm2d(second)
        self.fc = nn.Linear(second, classes)
        self.double().load_state_dict(weights, strict=False)

    def forward(self, x):
        return self.fc(self.bn2(self.conv2(self.bn1(self.conv1(x)).relu())).relu().mean((2, 3)))


class InOrder:
    def __init__(self, scenario):
        self.samples, self.size = scenario["n"], scenario["batch_size"]
        pixels = np.random.RandomState(scenario["image_seed"]).random_sample((self.samples, *scenario["image_shape"]))
        labels = np.random.RandomState(scenario["label_seed"]).random_sample(self.samples)
        self.images = torch.tensor(1.2 * pixels - 0.1).clamp(0, 1)
        self.labels = torch.tensor(scenario["classes"] * labels).long()

    def __len__(self):
        return math.ceil(self.samples / self.size)

    def get(self, epoch, index):
        indices = torch.arange(self.samples).split(self.size)[index]
        rows, columns = (torch.arange(side).repeat(len(indices), 1) for side in self.images.shape[2:])
        return Batch(self.images[indices], self.labels[indices], indices, rows, columns)


class CountedNoise:
    def __init__(self, seed):
        self.seed, self.requests = seed, 0

    def next_stream(self):
        self.requests += 1
        return np.random.RandomState(self.seed + self.requests - 1)

    def rand(self, shape):
        return torch.tensor(self.next_stream().random_sample(tuple(shape)))

    def randn(self, shape):
        return torch.tensor(self.next_stream().standard_normal(tuple(shape)))


def initial_weights(scenario):
    return {
        entry["name"]: torch.tensor(
            entry["mean"] + entry["std"] * np.random.RandomState(seed).standard_normal(entry["shape"])
        )
        for seed, entry in enumerate(scenario["init"], scenario["init_seed"])
    }


def entry_of(file, row):
    """A row is named for its method, perhaps with a suffix such as -l2. traces.json holds Table 1's versions."""
    registry = load_methods()
    name = row.partition("+")[0]
    if file == "traces":
        return registry.get(f"{name}@variant=table1", registry[name])
    return registry[name if name in registry else name.rpartition("-")[0]]


def settings_of(name, hyper, scenario):
    """Every setting in the file is passed on, so one that a method lacks is an error."""
    settings, names = {}, NAMES | OWN_NAMES.get(name, {})
    for key, value in hyper.items():
        if key.endswith("_255"):
            key, value = key.removesuffix("_255"), value / scenario["eps_255"]
        if key == "agree":
            key, value = "dissent", hyper["samples"] - value
        if key != "l2_eps":
            settings[names.get(key, key)] = value
    return settings


def traced_trainer(file, row, objective=None, method=None, **recipe):
    """The trainer of a trace, or of its scenario with another objective, method or recipe."""
    scenario, hyper, entry = FILES[file]["scenario"], FILES[file]["rows"][row]["hyper"], entry_of(file, row)
    weights = initial_weights(scenario)
    method = method or entry.method(**settings_of(entry.name, hyper, scenario))
    shared = {key: scenario[key] for key in ("epochs", "batch_size", "lr", "momentum", "weight_decay")}
    shared["epochs"] -= shared["epochs"] % method.replays  # the traces have whole passes over the data
    norm, eps = ("l2", hyper["l2_eps"]) if "l2_eps" in hyper else ("linf", scenario["eps_255"] / 255)
    assert norm in entry.norms
    trainer = Trainer(
        Network(weights),
        method,
        InOrder(scenario),
        CountedNoise(scenario["noise_seed"]),
        objective=objective or row.partition("+")[2] or "plain",
        train=Train(**{"milestones": (), "crop_padding": 0, "flip": False} | shared | recipe),
        eps=eps,
        norm=norm,
        classes=scenario["classes"],
    )
    if hasattr(method, "head"):
        names = {"0.weight": "H1.weight", "0.bias": "H1.bias", "2.weight": "H2.weight", "2.bias": "H2.bias"}
        method.head.load_state_dict({ours: weights[theirs] for ours, theirs in names.items()})
    return trainer


def trained(trainer):
    for _ in range(trainer.length):
        trainer.advance()
    return trainer
