"""Resized folders, the cache, SVHN and corrupted images."""

import hashlib
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import scipy.io
import scipy.stats
import torch
from PIL import Image
from torchvision import datasets, transforms

from bench import api
from bench.core.errors import BadInput
from bench.core.worker_context import Stopped
from bench.data import cache, readers
from bench.data.dataset import Dataset, Images
from bench.data.sources import DataSource, load_matching
from bench.planning.planner import make_plan
from bench.records.columns import CORRUPTION_KINDS
from bench.reporting.leaderboard.intervals import over_versions
from tests.data.test_data import LABELS, PIXELS, folders, load, server  # noqa: F401
from tests.support import fingerprint, finished, tiny_plan, work_here


def mixed_sizes(root):
    random = np.random.default_rng(0)
    for split, count in (("train", 40), ("val", 8)):
        for index in range(count):
            file = root / split / f"class{index % 4}" / f"{index}.png"
            file.parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray(random.integers(256, size=(*random.integers(9, 60, 2), 3), dtype=np.uint8)).save(file)
    return root


def resized_plan(results, grid, *settings):
    own = "data.name=photos", "data.resize=14", "select.size=4", "train.batch_size=8", "model.name=digits-cnn"
    return tiny_plan(results, grid, *own, "data.classes=none", "eval.search=fp32", *settings, protocol="imagenet100")


def test_a_folder_keeps_the_fingerprint_that_it_had_in_memory(tmp_path):
    def in_files_order(count):
        order = sorted(range(count), key=lambda index: (LABELS[index], str(index)))
        return Images.from_arrays(PIXELS[order], LABELS[order])

    expected = Dataset(in_files_order(24), in_files_order(8), 4).shuffled()
    root = folders(tmp_path / "data")
    assert load(root).info == load(root).info == expected.info


def test_test_images_are_torchvision_s_resize_and_centre_crop(tmp_path):
    root = mixed_sizes(tmp_path / "photos")
    usual = transforms.Compose([transforms.Resize(16), transforms.CenterCrop(14), transforms.PILToTensor()])
    theirs = {(image.numpy().tobytes(), label) for image, label in datasets.ImageFolder(root / "val", usual)}
    test = DataSource.find("photos", tmp_path, 14).load().test
    assert {(image.numpy().tobytes(), int(y)) for image, y in zip(test.pixels, test.labels, strict=True)} == theirs


def test_a_file_that_moves_to_another_class_is_not_served_from_the_cache(tmp_path):
    root = folders(tmp_path / "data")
    before = load(root).info
    (root / "train/class0/8.png").rename(root / "train/class1/8.png")
    assert load(root).info != before


def test_a_damaged_cache_is_made_again_and_a_dry_run_leaves_none(tmp_path):
    root = folders(tmp_path / "data")
    facts = DataSource.find("data", tmp_path).load(cache=False).info
    assert not (root / cache.FOLDER).exists()
    assert load(root).info == facts
    (file,) = root.glob(f"{cache.FOLDER}/*.pixels")
    whole = file.read_bytes()
    file.write_bytes(whole[:-30])
    assert load(root).info == facts
    assert file.stat().st_size == len(whole)


def test_a_folder_that_cannot_be_written_is_cached_with_the_user(tmp_path):
    root = folders(tmp_path / "data")
    (root / cache.FOLDER).write_text("in the way")
    facts = load(root).info
    assert list(tmp_path.glob("cache/fatbench/images-*/*.pixels"))
    shutil.rmtree(root / "train")
    assert load_matching(DataSource("./data", root), facts).info == facts


def test_a_resized_run_resumes_to_the_same_bits(cli, tmp_path):
    mixed_sizes(tmp_path / "photos")
    (whole,) = finished(resized_plan("whole", "fgsm-pgi", "train.cutout=3"))
    plan = resized_plan("stopped", "fgsm-pgi", "train.cutout=3")
    calls = iter(range(10**6))
    with pytest.raises(Stopped):
        work_here(plan, stop=lambda: next(calls) > 2)
    assert plan.folder(plan.specs[0]).resume_file.exists()
    assert fingerprint(finished(plan)[0]) == fingerprint(whole)
    scores = api.evaluate(api.load_model(whole.path), dataset="photos", resize=14, eps="4/255", attacks=["sa"])
    assert scores["sa"] == whole.score(plan.measurements[0]).accuracy
    assert json.loads(cli("evaluate", whole.path, "--attacks", "sa", "--json").out)["sa"] == scores["sa"]


@pytest.mark.parametrize(
    ("grid", "setting", "message"),
    [
        ("atas", "seeds=0", "step.crops"),
        ("n-fgsm@train.crop_padding=2", "seeds=0", "no effect with data.resize"),
        ("n-fgsm", "data.resize=none", "set data.resize"),
        ("n-fgsm", "data.name=cifar10", "is for folders"),
        ("n-fgsm", "train.cutout=15", "larger than the images"),
    ],
)
def test_what_cannot_be_done_with_mixed_sizes_is_refused(tmp_path, grid, setting, message):
    mixed_sizes(tmp_path / "photos")
    with pytest.raises(BadInput, match=message):
        resized_plan("results", grid, setting)


def test_svhn_is_downloaded_once_and_its_tens_are_zeros(tmp_path, monkeypatch, server):  # noqa: F811
    served, requests = server
    assert make_plan("cifar10", "no-at", assignments=["data.name=svhn"]).specs[0].data.train_images == 73_257
    pixels = np.random.default_rng(0).integers(256, size=(10, 32, 32, 3), dtype=np.uint8)
    for split in ("train", "test"):
        file = served / f"{split}_32x32.mat"
        scipy.io.savemat(file, {"X": pixels.transpose(1, 2, 3, 0), "y": np.arange(1, 11)[:, None]})
        url = datasets.CIFAR10.url.replace("cifar.tar.gz", file.name)
        md5 = hashlib.md5(file.read_bytes()).hexdigest()
        monkeypatch.setitem(datasets.SVHN.split_list, split, [url, file.name, md5])
    source = DataSource.find("svhn", tmp_path / "data")
    for downloads in (True, False):
        requests.clear()
        source.fetch()
        assert bool(requests) == downloads
    train = source.load().train
    assert train.labels.tolist() == [*range(1, 10), 0]
    assert (train.pixels.permute(0, 2, 3, 1).numpy() == pixels).all()
    assert load("svhn", served).info == source.load().info  # torchvision's own layout
    (source.path / "test_32x32.mat").write_bytes(b"cut")
    with pytest.raises(BadInput, match=r"test_32x32\.mat is truncated"):
        source.load()


def test_a_user_s_own_folder_called_svhn_stays_theirs(tmp_path):
    folders(tmp_path / "data" / "svhn")
    assert DataSource.find("svhn", tmp_path / "data").name == "./svhn"


@pytest.fixture
def corrupted(tmp_path, monkeypatch):
    """The digits stand in for CIFAR-10. Returns each corruption's pixels."""
    digits = readers.read_digits()
    test = digits.test[:20]
    monkeypatch.setattr(readers.Cifar, "read", lambda *_: Dataset(digits.train, test[:], 10))
    (tmp_path / "data/cifar-10-batches-py").mkdir(parents=True)
    folder = tmp_path / "data/CIFAR-10-C"
    folder.mkdir()
    np.save(folder / "labels.npy", np.tile(test.labels.numpy(), 5).astype(np.uint8))
    clean = np.tile(test.pixels.permute(0, 2, 3, 1).numpy(), (5, 1, 1, 1))
    random = np.random.default_rng(0)
    for kind in (*CORRUPTION_KINDS, "speckle_noise"):
        noise = random.normal(size=clean.shape) * np.repeat(np.arange(5) * 60, 20)[:, None, None, None]
        np.save(folder / kind, (clean + noise).clip(0, 255).astype(np.uint8))
    return folder


def test_corrupted_accuracy_is_the_mean_over_the_published_files_and_no_attack(corrupted):
    settings = "data.name=cifar10", "eval.attacks=pgd10,CIFAR-10-C", "eval.size=12", "eval.shard=50"
    (run,) = finished(tiny_plan("results", "no-at", *settings))
    model, labels = api.load_model(run.path), torch.from_numpy(np.load(corrupted / "labels.npy"))
    right = []
    for kind in CORRUPTION_KINDS:
        images = torch.from_numpy(np.load(corrupted / f"{kind}.npy")).permute(0, 3, 1, 2) / 255
        right.append((model(images).argmax(1) == labels).view(5, 20)[:, :12])
    expected = 100 * torch.stack(right).double().mean().item()
    assert api.runs("results").cifar10_c[0] == pytest.approx(expected)
    scores = api.evaluate(model, dataset="cifar10", eps=0.01, attacks=["cifar10-c"], size=12)
    assert (scores["cifar10_c"], scores["worst"]) == (pytest.approx(expected), None)


@pytest.mark.parametrize(
    ("damage", "settings", "message"),
    [
        (shutil.rmtree, (), "fetch CIFAR-10-C.tar"),
        (lambda folder: (folder / "fog.npy").write_bytes(b"\x93NUMPY"), (), "fog.npy is missing or truncated"),
        (lambda folder: np.save(folder / "labels.npy", np.zeros(100)), (), "the test images' labels"),
        (Path, ("data.name=digits",), "this is other data"),
        (Path, ("eval.split=val",), "made from the test images"),
    ],
)
def test_wrong_corruptions_are_refused_before_training(corrupted, damage, settings, message):
    damage(corrupted)
    with pytest.raises(BadInput, match=message):
        tiny_plan("results", "no-at", "data.name=cifar10", "eval.attacks=cifar10-c", *settings)


def test_an_interval_counts_all_versions_of_an_image_as_one():
    interval = over_versions("0" * 75 * 4, "1" * 75 * 3 + "0" * 75)
    expected = scipy.stats.ttest_1samp([100, 100, 100, 0], 0).confidence_interval()
    assert (interval.pairs, interval.low, interval.high) == pytest.approx((4, *expected))
