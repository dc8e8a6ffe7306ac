"""Starting weights, extra images and resizing, where they meet other keys."""

import numpy as np
import pytest
import torch

from bench.core.config import Model
from bench.core.errors import BadInput
from bench.models.weights import copy_weights, load_partial
from bench.models.zoo import build_model
from bench.planning.new_runs import check_new_runs
from bench.planning.protocol import load_protocol
from bench.tools.speed.samples import on_few_images
from tests.support import tiny_plan, write


def test_pretrained_weights_keep_their_standardisation_under_a_packaged_protocol(tmp_path):
    assert load_protocol("cifar10-fast").settings.model.mean
    assert not load_protocol("cifar10-fast", ["model.weights=pretrained"]).settings.model.mean
    own = write(tmp_path / "own.toml", 'extends = "cifar10-fast"\nmodel = { mean = 0.4, std = 0.2 }')
    assert load_protocol(own, ["model.weights=pretrained"]).settings.model.mean == (0.4,)


def test_overriding_a_stored_standardisation_gets_a_warning(cli):
    weights = build_model(Model(name="digits-cnn"), (1, 8, 8), 10).state_dict()
    torch.save({"state_dict": weights, "mean": [0.5], "std": [0.5]}, "start.pt")
    settings = "model.weights=start.pt", "model.mean=0.1", "model.std=0.3"
    flags = [word for setting in settings for word in ("--set", setting)]
    assert "--mean 0.5 --std 0.5" in cli("run", "--protocol", "digits", "--grid", "fgsm", "--dry-run", *flags).err


@pytest.fixture
def pixels():
    images = np.random.default_rng(0).integers(256, size=(400, 8, 8, 1), dtype=np.uint8)
    np.savez("own.npz", x_train=images[:60], y_train=np.arange(60) % 4, x_test=images[60:80], y_test=np.arange(20) % 4)
    return images


def with_extra(images):
    np.savez("extra.npz", x=images, y=np.arange(len(images)) % 4)
    return tiny_plan("results", "fgsm", "data.name=own.npz", "data.extra=extra.npz", "data.extra_share=0.5")


@pytest.mark.parametrize(("first", "message"), [(77, "3 of .* test images"), (0, "32 of .* held-out images")])
def test_extra_images_may_not_be_those_that_are_scored(pixels, first, message):
    with pytest.raises(BadInput, match=message):
        check_new_runs([with_extra(pixels[first : first + 60])], new_defaults=False)


def test_a_check_on_few_images_takes_few_extra_ones(pixels):
    plan = with_extra(pixels[80:])
    assert len(on_few_images(plan.specs[0], plan.source.load(), 8)[1].extra) == 8


def test_a_network_that_asks_for_its_layers_versions_loads():
    model = build_model(Model(name="torchvision:mnasnet0_5"), (3, 32, 32), 10)
    weights = {name: torch.ones_like(tensor) for name, tensor in copy_weights(model).items()}
    load_partial(model, weights)
    assert all(weight.eq(1).all() for weight in model.parameters())
