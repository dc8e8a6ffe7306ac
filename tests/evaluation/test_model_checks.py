"""Models that would fool an attack."""

import numpy as np
import pytest
import torch
from pyautoattack import AutoAttack
from torch import nn
from torch.nn import functional

from bench import api
from bench.data.readers import read_digits
from bench.evaluation.external.scores import score_model
from bench.evaluation.model_checks import ModelProperties, inspect_model
from bench.records.columns import title_for_scores
from bench.records.scores import Measurement
from tests.support import CPU


class Before(nn.Module):
    def __init__(self, model, change):
        super().__init__()
        self.change = change
        self.model = model

    def forward(self, images):
        return self.model(self.change(images))


class Noise(nn.Module):
    def forward(self, images):
        return images + 0.25 * torch.randn_like(images)


def through_numpy(images):
    return torch.from_numpy(images.numpy().round(1))


@pytest.fixture
def model(trained):
    return api.load_model(trained["n-fgsm"].path)


def evaluate(model, *attacks, size=60):
    return api.evaluate(model, dataset="digits", eps=0.2, attacks=attacks, size=size)


@pytest.mark.parametrize(
    ("change", "field", "cause"),
    [
        (Noise(), "random", "in change, a Noise"),
        (lambda x: functional.dropout(x, 0.1), "random", "before model"),
        (lambda x: x.flip(3) if np.random.rand() < 0.5 else x, "random", "before model"),
        (nn.BatchNorm2d(1, track_running_stats=False), "mixes_images", "a BatchNorm2d"),
        (lambda x: x / x.max(), "mixes_images", "before model"),
        (lambda x: (x > 0.5).float(), "without_gradient", "not differentiable in the code that runs before model"),
        (through_numpy, "without_gradient", "numpy"),
        (lambda x: (x * 4).round() / 4, "zero_gradient", "it calls round"),
    ],
)
def test_each_property_is_found_with_its_cause_and_no_other(model, change, field, cause):
    images = 0.4 * read_digits().test[:8].floats(CPU)[0] + 0.2
    images[:, :, 0, 0] = 0.55
    found = inspect_model(Before(model, change), images / 2 if field == "mixes_images" else images)
    assert cause in getattr(found, field)
    assert found == ModelProperties(**{field: getattr(found, field)})


def test_an_ordinary_model_has_none(model):
    assert (
        inspect_model(Before(model, nn.Dropout(0.5)).train(), read_digits().test[:1].floats(CPU)[0])
        == ModelProperties()
    )


def test_a_generator_that_cannot_be_seeded_is_named(model):
    noisy = Before(model, lambda x: x + np.random.default_rng().random())
    assert "may not repeat" in inspect_model(noisy, torch.rand(2, 1, 8, 8)).warnings[1]


def test_a_random_model_is_attacked_with_averaged_gradients_and_scores_the_same_twice(model, monkeypatch):
    noisy = Before(model, Noise())
    first = evaluate(noisy, "pgd10", size=200)
    torch.rand(1)
    assert evaluate(noisy, "pgd10", size=200) == first
    assert "the model is random" in first["alarms"][0]
    monkeypatch.setattr("bench.evaluation.scorer.DRAWS", 2)
    assert evaluate(noisy, "pgd10", size=200)["pgd10"] > first["pgd10"]


def test_a_random_model_gets_autoattack_s_own_version_under_a_heading_of_its_own(model, monkeypatch):
    ran = []

    def note(ensemble, images, labels, **_):
        ran.append((ensemble.version, ensemble.apgd.eot_iter, *ensemble.attacks_to_run))
        return images, labels

    monkeypatch.setattr(AutoAttack, "run_standard_evaluation", note)
    measurement = Measurement(name="aa", eps=0.2, size=20, shard=20)
    scores = score_model(Before(model, Noise()), read_digits(), [measurement], {})
    assert ran == [("rand", 20, "apgd-ce"), ("rand", 20, "apgd-dlr")]
    assert title_for_scores("aa", [scores["aa"]], scores) == "AA-rand"


def test_without_a_gradient_only_square_runs(model):
    thresholded = Before(model, lambda x: (x > 0.5).float())
    with pytest.raises(api.BadInput, match=r"PGD10 needs a gradient.*--attacks square"):
        evaluate(thresholded, "pgd10")
    found = api.evaluate(Before(model, through_numpy), dataset="digits", eps=0.6, attacks=["square"], size=8)
    assert (found["sa"] > 50, found["square"]) == (True, 0)
    assert "gives no gradient" in found["alarms"][0]
