import http.server
import io
import shutil
import tarfile
import threading
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from sklearn.datasets import load_digits
from torchvision import datasets

from bench.core.errors import BadInput
from bench.data import dataset
from bench.data.sources import DataSource
from bench.planning.planner import make_plan
from tests.support import finished, tiny_plan, write

PIXELS = np.random.default_rng(0).integers(256, size=(24, 8, 8, 3), dtype=np.uint8)
LABELS = np.arange(24) % 4


def load(name, root="."):
    return DataSource.find(str(name), Path(root)).load()


def npz(path, pixels=PIXELS, labels=LABELS, **others):
    np.savez(path, **{"x_train": pixels, "y_train": labels, "x_test": pixels[:8], "y_test": labels[:8]} | others)
    return path


def folders(root, suffix="png"):
    for split, count in (("train", 24), ("test", 8)):
        for index in range(count):
            file = root / split / f"class{LABELS[index]}" / f"{index}.{suffix}"
            file.parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray(PIXELS[index]).save(file, "png")
    return root


@pytest.mark.parametrize(
    "form", [lambda x: x.transpose(0, 3, 1, 2), lambda x: x / 255, lambda x: x.astype("f4") / 255, np.int64]
)
def test_every_form_of_an_npz_is_the_same_data(tmp_path, form):
    assert load(npz(tmp_path / "other.npz", form(PIXELS))).info == load(npz(tmp_path / "plain.npz")).info


def test_images_keep_their_labels_and_grey_has_one_channel(tmp_path):
    pairs = {(image.tobytes(), label) for image, label in zip(PIXELS, LABELS, strict=True)}
    for source in (npz(tmp_path / "data.npz"), folders(tmp_path / "data")):
        train = load(source).train
        pixels = train.pixels.permute(0, 2, 3, 1).numpy()
        assert {(image.tobytes(), int(label)) for image, label in zip(pixels, train.labels, strict=True)} == pairs
    assert load(npz(tmp_path / "grey.npz", PIXELS[..., 0])).info.shape == (1, 8, 8)


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"pixels": (PIXELS / 255 - 0.5) / 0.25}, "already normalised"),
        ({"pixels": PIXELS.astype(float)}, "floats in"),
        ({"pixels": PIXELS * np.nan}, "floats in"),
        ({"labels": LABELS * 0}, "two or more classes"),
        ({"labels": LABELS - 1}, "out of range"),
        ({"y_test": LABELS[:8] + 3}, "out of the range"),
        ({"y_test": LABELS[:5]}, "one class number for each"),
        ({"x_test": PIXELS[:8, :4]}, "one size"),
        ({"pixels": PIXELS.reshape(24, -1)}, "NHWC"),
    ],
)
def test_a_bad_npz_is_named_with_its_cause(tmp_path, arrays, message):
    with pytest.raises(BadInput, match=f"bad.npz.*{message}"):
        load(npz(tmp_path / "bad.npz", **arrays))


def test_truncated_oversized_and_mixed_data(tmp_path, monkeypatch):
    file, root = npz(tmp_path / "data.npz"), folders(tmp_path / "data")
    with monkeypatch.context() as patch:
        patch.setattr(dataset, "MAX_BYTES", 1000)
        with pytest.raises(BadInput, match="over the limit"):
            load(npz(tmp_path / "floats.npz", PIXELS / 255))
        with pytest.raises(BadInput, match="too large to decode for a dry run"):
            DataSource.find(str(root), tmp_path).load(cache=False)
        assert load(file).train.is_on_disk
        mapped = load(file).info
    assert mapped == load(file).info
    image = root / "train" / "class1" / "5.png"
    for source, victim in ((file, file), (root, image)):
        victim.write_bytes(victim.read_bytes()[:100])
        with pytest.raises(BadInput, match=f"{victim.name} is truncated"):
            load(source)
    Image.new("RGB", (9, 8)).save(image)
    with pytest.raises(BadInput, match=r"5\.png is 9x8"):
        load(root)


def test_stray_files_and_upper_case_change_nothing(tmp_path):
    messy = folders(tmp_path / "messy", "PNG")
    for stray in ("train/.DS_Store", "train/class0/Thumbs.db", "test/class1/._1.PNG", "train/.ipynb_checkpoints/a.png"):
        (messy / stray).parent.mkdir(exist_ok=True)
        (messy / stray).write_text("junk")
    assert load(messy).info == load(folders(tmp_path / "clean")).info


@pytest.mark.parametrize("suffix", [".gif", ".tga", ".pnm", ".webp"])
def test_other_formats_are_the_same_data(tmp_path, capsys, suffix):
    mixed = folders(tmp_path / "mixed")
    for file in sorted(mixed.glob("*/*/*.png"))[::2]:
        Image.open(file).save(file.with_suffix(suffix), lossless=True)
        file.unlink()
    assert load(mixed).info == load(folders(tmp_path / "clean")).info
    assert capsys.readouterr().err == ""


@pytest.mark.parametrize(
    ("name", "reason"),
    [
        ("test/class1/9.HEIC", "the extension .heic"),
        ("train/class4/9", "no extension"),
        ("train/9.png", "has no label"),
        ("train/class1/.9.png", "hidden"),
        ("val/class1/9.png", "neither trained on nor scored"),
    ],
)
def test_no_file_that_may_be_an_image_is_left_out_in_silence(tmp_path, capsys, name, reason):
    root = folders(tmp_path / "data")
    for file in (name, "train/class0/Thumbs.db", "train/labels.csv", "test/class1/._1.png"):
        write(root / file, "")
    (note,) = load(root).notes
    assert (name in note, reason in note, note in capsys.readouterr().err) == (True, True, True)


def test_a_linked_folder_and_a_folder_of_unread_files_are_named(tmp_path):
    root = folders(tmp_path / "data")
    (root / "train" / "class0" / "more").symlink_to(root / "test" / "class0")
    assert "train/class0/more: links" in load(root).notes[0]
    with pytest.raises(BadInput, match=r"two or more classes.* and 31 more: files with the extension \.dcm"):
        load(folders(tmp_path / "scans", "dcm"))


def test_images_are_decoded_once_until_one_changes(tmp_path, monkeypatch):
    root = folders(tmp_path / "data")
    facts = load(root).info
    with monkeypatch.context() as patch:
        patch.setattr(Image, "open", None)
        assert load(root).info == facts
    Image.new("RGB", (8, 8)).save(root / "train" / "class1" / "5.png")
    assert load(root).info != facts


def test_held_out_images_are_never_trained_on(tmp_path):
    plan = make_plan("digits", "no-at")
    digits, recipe = plan.source.load(), plan.specs[0].recipe
    parts = digits.training_images(recipe), digits.split("val", recipe), digits.split("test", recipe)
    assert [len(part) for part in parts] == [1287, 150, 360]
    assert len({image.numpy().tobytes() for part in parts for image in part.pixels}) == 1797


def test_aa_below_four_classes_is_refused_before_training(tmp_path):
    file = npz(tmp_path / "three.npz", labels=LABELS % 3)
    with pytest.raises(BadInput, match="at least 4 classes"):
        make_plan("cifar10", "no-at", assignments=[f"data.name={file}"])


@pytest.fixture
def server(tmp_path, monkeypatch):
    """A loopback server in place of CIFAR-10's home. It lists the requests that it gets."""
    requests, served = [], tmp_path / "served"
    served.mkdir()

    class Handler(http.server.SimpleHTTPRequestHandler):
        def log_request(self, *_):
            requests.append(self.command)

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), partial(Handler, directory=served)) as running:
        threading.Thread(target=running.serve_forever, daemon=True).start()
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setattr(datasets.CIFAR10, "url", f"http://127.0.0.1:{running.server_port}/cifar.tar.gz")
        monkeypatch.setattr(datasets.CIFAR10, "tgz_md5", None)
        yield served, requests
        running.shutdown()


def test_offline_the_message_says_which_file_goes_where(cli, tmp_path, server):
    status, _, err = cli("run", "--grid", "no-at", "--protocol", "cifar10")
    assert status == 2
    assert datasets.CIFAR10.url in err
    assert str(tmp_path / "data" / "cifar-10-python.tar.gz") in err
    assert not (tmp_path / "results").exists()


def test_missing_data_is_downloaded_once(cli, server, real_data):
    served, requests = server
    with tarfile.open(served / "cifar.tar.gz", "w:gz", compresslevel=0) as archive:
        archive.add(real_data / "cifar-10-batches-py", "cifar-10-batches-py")
    for downloads in (True, False):
        requests.clear()
        assert cli("run", "--grid", "no-at", "--protocol", "cifar10", "--fetch").status == 0
        assert bool(requests) == downloads

    batch = Path("data/cifar-10-batches-py/data_batch_3")
    batch.write_bytes(batch.read_bytes()[:1000])
    assert "data_batch_3 is truncated" in cli("run", "--grid", "no-at", "--protocol", "cifar10").err


@pytest.mark.parametrize(("name", "folder"), [("mnist", "MNIST"), ("tiny-imagenet", "tiny-imagenet-200")])
def test_data_may_name_the_root_or_the_folder(real_data, name, folder):
    assert DataSource.find(name, real_data) == DataSource.find(name, real_data / folder)
    assert DataSource.find(name, real_data).is_present


def test_both_layouts_of_tiny_imagenet_are_the_same_data(tmp_path, real_data):
    root = shutil.copytree(real_data / "tiny-imagenet-200", tmp_path / "tiny-imagenet-200")
    original = load("tiny-imagenet", tmp_path)
    classes = sorted(folder.name for folder in (root / "train").iterdir())
    known = {
        (image.numpy().tobytes(), int(y)) for image, y in zip(original.test.pixels, original.test.labels, strict=True)
    }
    for line in (root / "val" / "val_annotations.txt").read_text().splitlines():
        name, folder = line.split()[:2]
        (root / "val" / folder).mkdir(exist_ok=True)
        file = (root / "val" / "images" / name).rename(root / "val" / folder / name)
        pixels = np.array(Image.open(io.BytesIO(file.read_bytes())).convert("RGB"))
        assert (torch.from_numpy(pixels).permute(2, 0, 1).numpy().tobytes(), classes.index(folder)) in known
    assert load("tiny-imagenet", tmp_path).info == original.info
    assert (original.info.shape, original.classes) == ((3, 64, 64), 200)


@pytest.mark.parametrize(
    ("protocol", "name"), [("cifar100", "cifar100-sample.npz"), ("tiny-imagenet", "tiny-imagenet")]
)
def test_a_tiny_grid_on_real_samples(tmp_path, real_data, protocol, name):
    settings = f"data.name={name}", "model.name=tiny-cnn", "seeds=0", "train.epochs=2"
    for run in finished(
        tiny_plan(tmp_path, "fgsm-uap,n-fgsm+qub-static", *settings, protocol=protocol, data=real_data)
    ):
        first, last = run.training().history
        assert last.loss < first.loss
        assert run.spec.data.classes in (100, 200)


def test_the_digits_are_those_that_scikit_learn_loads():
    theirs = load_digits()
    order = np.random.RandomState(0).permutation(len(theirs.target))
    ours = load("digits")
    pixels = torch.cat([ours.train.pixels, ours.test.pixels])
    assert np.array_equal(pixels[:, 0], np.rint(theirs.images[order] * 255 / 16))
    assert np.array_equal(torch.cat([ours.train.labels, ours.test.labels]), theirs.target[order])
