"""Copies of test and held-out images, and test labels that are numbered apart from the training labels."""

import json
import shutil

import numpy as np
import pytest
import torch

from bench.core.errors import BadInput
from bench.core.migrate import FORMER_SETTINGS
from bench.data.dataset import Dataset, Images
from bench.data.readers import read_digits
from bench.data.sources import DataSource
from bench.planning.inputs import numbering_warning
from bench.planning.new_runs import DefaultsChanged, check_new_runs
from tests.data.test_large import mixed_sizes, resized_plan
from tests.support import finished, tiny_plan

PIXELS = np.random.default_rng(0).integers(256, size=(60, 8, 8), dtype=np.uint8)


def plan_for(train, test, *settings):
    np.savez("own.npz", x_train=PIXELS[train], y_train=train % 4, x_test=PIXELS[test], y_test=test % 4)
    return tiny_plan("results", "no-at", "data.name=own.npz", "select.size=10", *settings)


def check(plan):
    check_new_runs([plan], new_defaults=False)


def contents(images):
    return [image.numpy().tobytes() for image in images.pixels]


@pytest.mark.parametrize(
    ("train", "settings", "message"),
    [
        (np.r_[:43], ["select.split=test"], "3 of the 20 test images are also in the training images"),
        (np.r_[:40, :40, :40], [], "10 of the 10 held-out images are also in the training images"),
    ],
)
def test_copies_stop_a_launch_until_they_are_dropped(train, settings, message):
    with pytest.raises(BadInput, match=f"{message}.*data.drop_copies=true"):
        check(plan_for(train, np.r_[40:60], *settings))
    plan = plan_for(train, np.r_[40:60], *settings, "data.drop_copies=true")
    check(plan)
    data = plan.source.load()
    assert sorted(contents(data.train)) == sorted(image.tobytes() for image in PIXELS[:40])
    assert len(data.test) == 20


def test_a_run_that_has_begun_goes_on_without_a_look_at_the_images(monkeypatch):
    finished(plan_for(np.r_[:50], np.r_[40:60]))
    with pytest.raises(BadInput, match="also in"):
        check(plan_for(np.r_[:50], np.r_[40:60], "seeds=0,1"))
    monkeypatch.setattr(Images, "hashes", None)
    check(plan_for(np.r_[:50], np.r_[40:60]))


def test_copies_are_found_and_dropped_under_resize(cli, tmp_path):
    root = mixed_sizes(tmp_path / "photos")
    shutil.copy(root / "val/class0/0.png", root / "train/class1/other.png")
    test = DataSource.find("photos", tmp_path, 14).load().test
    new = np.random.default_rng(1).integers(256, size=(6, 3, 14, 14), dtype=np.uint8)
    np.savez("extra.npz", x=np.concatenate([test.pixels.numpy(), new]), y=np.arange(14) % 4)
    settings = "data.extra=extra.npz", "data.extra_share=0.5"
    with pytest.raises(BadInput, match=r"1 of the 8 test images is also in the .* 8 of the 8 test .* data\.extra"):
        check(resized_plan("results", "no-at", *settings))
    plan = resized_plan("results", "no-at", *settings, "data.drop_copies=true")
    check(plan)
    (run,) = finished(plan)
    assert (run.spec.data.train_images, run.spec.extra.images) == (40, 6)
    assert cli("evaluate", run.path, "--attacks", "sa").status == 0


def test_bytes_are_found_among_floats():
    pixels = torch.arange(256, dtype=torch.uint8).view(4, 1, 8, 8)
    assert (Images(pixels, torch.zeros(4)).hashes() == Images(pixels / 255, torch.zeros(4)).hashes()).all()


def test_public_data_runs_with_its_duplicates(monkeypatch):
    digits = read_digits()
    monkeypatch.setattr("bench.data.readers.read_digits", lambda: Dataset(digits.train, digits.train[:50], 10))
    assert tiny_plan("results", "no-at").leak is None


def test_test_labels_that_are_numbered_apart_get_a_warning():
    digits = read_digits()
    swapped = Images(digits.test.pixels, torch.tensor([0, 1, 2, 3, 4, 5, 6, 7, 9, 8])[digits.test.labels])
    darker = Images(digits.test.pixels // 2, digits.test.labels)
    assert "2 classes" in numbering_warning(Dataset(digits.train, swapped, 10))
    assert numbering_warning(digits) is numbering_warning(Dataset(digits.train, darker, 10)) is None


def test_runs_of_the_earlier_imagenet100_recipe_are_not_trained_anew(tmp_path):
    mixed_sizes(tmp_path / "photos")
    former = ["threat.eps=4/255", "train.milestones=0.7,0.85"]
    former += [f"{key}={FORMER_SETTINGS['imagenet100'][key]}" for key in ("model.mean", "model.std")]
    (run,) = finished(resized_plan("results", "no-at", *former))
    run.spec_file.write_text(json.dumps(json.loads(run.spec_file.read_text()) | {"first_format": 2}))
    with pytest.raises(DefaultsChanged) as refusal:
        check(resized_plan("results", "no-at"))
    again = resized_plan("results", "no-at", *(f"{key}={value}" for key, value in refusal.value.settings.items()))
    assert again.specs[0].id == run.spec.id
