"""Each class of the data gets the right output of the network, or the checkpoint is refused."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn

from bench import api
from bench.core.errors import BadInput
from bench.models.classes import outputs_of_classes
from tests.support import read_csv, write

ANIMALS = ["cat", "dog", "emu", "fox"]
MODEL = "from torch import nn\nmake = lambda num_classes: nn.Sequential(nn.Flatten(), nn.Linear(4, num_classes))"
# Output i is pixel i, so an image's class is its brightest pixel.
WEIGHTS = {"1.weight": torch.eye(4), "1.bias": torch.zeros(4)}


def folder(brightest, count=2):
    """Write val/NAME/ with an image for each of its brightest pixels, `count` times."""
    for name, pixels in brightest.items():
        Path("own/val", name).mkdir(parents=True)
        for number, pixel in enumerate(pixels * count):
            image = np.eye(4, dtype=np.uint8)[pixel].reshape(2, 2) * (255 - number)
            Image.fromarray(image).save(f"own/val/{name}/{number}.png")


@pytest.fixture
def evaluate(cli):
    def call(content, *flags, model=MODEL):
        torch.save(content, "theirs.pt")
        write(Path("net.py"), model)
        flags = "--model", "net.py:make", "--dataset", "own", "--attacks", "sa", "--json", *flags
        status, out, err = cli("evaluate", "theirs.pt", *flags)
        return err if status == 2 else json.loads(out)

    return call


@pytest.mark.parametrize(
    "stored",
    [
        {"class_to_idx": {"cat": 2, "dog": 0, "emu": 3, "fox": 1}, "classes": ANIMALS},
        {"meta": {"CLASSES": ("Dog", "red fox, fox", "cat", "emu")}},
        {"config": {"id2label": {"2": "cat", "0": "dog", "3": "emu", "1": "fox"}}},
    ],
)
def test_stored_names_order_the_outputs(evaluate, stored):
    folder({"cat": [2], "dog": [0], "emu": [3], "fox": [1]})
    assert evaluate({"model": WEIGHTS, "acc": "high"} | stored)["sa"] == 100


def test_the_other_outputs_compete_for_predictions_and_in_attacks(evaluate):
    folder({"1": [1, 1, 1, 0], "3": [3]})
    # Only output 0 is near enough to be reached within eps.
    flags = "--attacks", "aa", "--eps", 0.2, "--mean", 0, "--std", 1
    scores = evaluate(WEIGHTS | {"1.bias": torch.tensor([0.9, 0, 0, 0])}, *flags)
    assert (scores["sa"], scores["aa"]) == (80, 0)
    assert "2 of its 4 outputs" in scores["notes"][0]


def test_classes_without_telling_names_need_the_flag(evaluate):
    folder({"0": [2], "1": [0]})
    assert "--outputs" in evaluate(WEIGHTS)
    assert evaluate(WEIGHTS, "--outputs", "2,0")["sa"] == 100


@pytest.mark.parametrize(
    ("outputs", "names", "stored", "given"),
    [
        (4, ["1", "2"], [], []),
        (4, ["1", "7"], [], []),
        (4, ["cat", "yak"], ANIMALS, []),
        (3, ["cat", "crane"], ["crane", "cat", "crane"], []),
        (2, ["cat", "yak"], ["dog", "cat"], []),
        (3, ["0", "2"], ["0", "10", "11"], []),
        (4, ["cat", "dog"], [], [1, 1]),
        (4, ["cat", "dog"], [], [1, 4]),
        (4, ["cat", "dog"], [], [-1, 0]),
        (1000, ["n01440764", "n00000000"], [], []),
        (1000, ["n01440764", "n01443537"], [f"flower {number}" for number in range(1000)], []),
    ],
)
def test_no_mapping_is_guessed(outputs, names, stored, given):
    with pytest.raises(BadInput, match="--outputs"):
        outputs_of_classes(outputs, len(names), names, stored, given)


def test_wordnet_ids_have_imagenets_outputs():
    assert outputs_of_classes(1000, 3, ["n01443537", "n02123045", "n15075141"], [], [])[0] == [1, 281, 999]


def test_the_order_is_checked_on_the_scored_images_and_its_flag_mends_it(evaluate):
    folder({"a": [0], "b": [2], "c": [3]}, count=40)
    warning = evaluate(WEIGHTS, "--outputs", "0,3,2")["alarms"][-1]
    assert warning.endswith("--outputs 0,2,3")


def test_one_logit_is_a_binary_classifier(evaluate):
    folder({"healthy": [0], "ill": [1, 1, 0]})
    weights = {"1.weight": torch.tensor([[-1.0, 1, 0, 0]]), "1.bias": torch.zeros(1)}
    scores = evaluate(weights, "--attacks", "pgd10", "--eps", 0.6)
    assert (scores["sa"], scores["pgd10"]) == (75, 0)
    assert "the class ill" in scores["notes"][0]
    assert evaluate(weights | {"classes": ["ill", "healthy"]})["sa"] == 25
    layers = "from torch import nn\nmake = lambda: nn.Sequential(nn.Flatten(), nn.Linear(4, 1), {}nn.Flatten(0))"
    assert evaluate(weights, model=layers.format(""))["sa"] == 75
    assert "sigmoid" in evaluate(weights, model=layers.format("nn.Sigmoid(), "))


def test_the_api_follows_the_same_rules():
    folder({"1": [1], "3": [3, 3, 0]})
    assert api.evaluate(nn.Flatten(), dataset="own", eps=0.1, attacks=[])["sa"] == 75
    assert api.evaluate(nn.Flatten(), dataset="own", eps=0.1, attacks=[], outputs=[1, 0])["sa"] == 50


@pytest.mark.slow
def test_a_lists_worker_orders_the_outputs_as_the_launch_did(cli):
    folder({"dog": [0], "fox": [1]}, count=20)
    for name, pixel in (("dog", 0), ("fox", 1)):
        Path("own/train", name).mkdir(parents=True)
        for level in range(100, 120):
            Image.fromarray(np.eye(4, dtype=np.uint8)[pixel].reshape(2, 2) * level).save(
                f"own/train/{name}/{level}.png"
            )
    torch.save({"model": WEIGHTS, "classes": ["dog", "cat", "fox", "emu"]}, "theirs.pt")
    write(Path("net.py"), MODEL)
    write(
        Path("list.toml"),
        'protocol = "digits"\nmodel = "net.py:make"\n'
        'set = { data.name = "own", model.name = "net.py:make", select.size = 4, eval.attacks = ["fgsm"] }\n'
        '[[checkpoint]]\nfile = "theirs.pt"\n[[checkpoint]]\nfile = "theirs.pt"\ntitle = "given"\noutputs = [0, 1]',
    )
    status, _, err = cli("evaluate", "list.toml", "--launcher", "local", "--workers", 1, "--no-figures")
    assert status == 0, err
    (table,) = Path("results").glob("*/leaderboard.csv")
    assert {row["title"]: float(row["sa"]) for row in read_csv(table)} == {"theirs": 50, "given": 100}
