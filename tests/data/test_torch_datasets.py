"""A torch Dataset in place of a data set's name."""

from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from sklearn.datasets import load_digits
from torch.utils.data import ConcatDataset, Dataset, IterableDataset, Subset, TensorDataset
from torchvision import transforms
from torchvision.datasets import ImageFolder

from bench import api
from bench.core.errors import BadInput
from bench.data.npz import read_npz
from bench.data.torch_datasets import read_images, store
from bench.launch import launcher
from tests.support import in_this_process

PIXELS = np.random.default_rng(0).integers(256, size=(12, 6, 5, 3), dtype=np.uint8)
TO_TENSOR = transforms.ToTensor()


class Pictures(Dataset):
    def __init__(self, *steps, label=lambda index: index % 3):
        self.transform = transforms.Compose(steps)
        self.label = label

    def __len__(self):
        return len(PIXELS)

    def __getitem__(self, index):
        return self.transform(Image.fromarray(PIXELS[index])), self.label(index)


class Dicts(Pictures):
    def __getitem__(self, index):
        return dict(zip(("image", "label"), super().__getitem__(index), strict=True))


class Stream(IterableDataset):
    def __iter__(self):
        return iter(Pictures())


def test_the_same_images_are_stored_once_however_they_are_given(tmp_path):
    forms = [(), [TO_TENSOR], [transforms.PILToTensor()], [np.array], [TO_TENSOR, torch.Tensor.double]]
    (file,) = {
        store(Pictures(*steps), Pictures(*steps, label=lambda i: torch.tensor([i % 3])), tmp_path) for steps in forms
    }
    assert list(tmp_path.iterdir()) == [file]
    with np.load(file) as arrays:
        assert np.array_equal(arrays["x_train"], PIXELS)
        assert arrays["y_test"].tolist() == [0, 1, 2] * 4
    assert store(Pictures(), Pictures(label=lambda index: 0), tmp_path) != file


def test_floats_between_the_levels_of_a_byte_are_kept(tmp_path):
    images = torch.cat([torch.zeros(1, 1, 4, 4), torch.rand(5, 1, 4, 4)])
    source = TensorDataset(images, torch.arange(6) % 2)
    assert read_images(source, "it").pixels.equal(images)
    assert read_npz(store(source, source, tmp_path)).test.pixels.equal(api.dataset(source).images)


@pytest.mark.parametrize(
    ("source", "words"),
    [
        (Pictures(TO_TENSOR, transforms.Normalize(0.5, 0.25)), "standardised.*Remove Normalize"),
        (Pictures(transforms.PILToTensor(), torch.Tensor.float), "runs from .* to 248"),
        (Pictures(TO_TENSOR, lambda image: image / 255), "is black"),
        (Pictures(TO_TENSOR, lambda image: image * torch.nan), "nan"),
        (Pictures(transforms.PILToTensor(), torch.Tensor.long), "holds int64"),
        (Pictures(transforms.RandomHorizontalFlip(0.05)), "randomly augmented.*train.flip"),
        (ConcatDataset([*[Pictures()] * 40, Pictures(transforms.RandomCrop((6, 5), 2))]), "randomly augmented"),
        (ConcatDataset([Pictures(), Pictures(transforms.CenterCrop(4))]), r"item 12 is \(4, 4, 3\).*Resize"),
        (ConcatDataset([Pictures(), Pictures(transforms.Grayscale())]), "one colour mode"),
        (Pictures(lambda image: image.convert("RGBA")), "mode RGBA"),
        (Pictures(TO_TENSOR, torch.flatten), r"shaped \(90,\)"),
        (Pictures(str), "is a str"),
        (Pictures(label=lambda index: "cat"), "one class number"),
        (Pictures(label=lambda index: -1), "one class number"),
        (Pictures(label=lambda index: torch.tensor([0, 1])), "one class number"),
        (Dicts(), r"is a dict.*\(image, label\)"),
        (Stream(), "cannot be read by index"),
        (Subset(Pictures(), []), "is empty"),
        (Subset(Pictures(), range(10**9)), "over the limit.*folder of images"),
    ],
)
def test_a_dataset_that_would_give_wrong_numbers_is_refused(source, words):
    torch.manual_seed(0)
    with pytest.raises(BadInput, match=words):
        api.dataset(source)


def test_two_sets_that_do_not_belong_together_are_refused_and_nothing_is_written(tmp_path):
    named, renamed = Pictures(), Pictures()
    named.classes, renamed.classes = ["a", "b", "c"], ["b", "c", "d"]
    for dataset, words in [
        ((Pictures(), Pictures(transforms.CenterCrop(4))), "give both one transform"),
        ((Pictures(label=lambda index: 2 * (index % 2)), Pictures()), "no training image has the label 1"),
        ((named, renamed), "other `classes`"),
        (Pictures(), r"\(train, test\)"),
        ([Pictures()] * 3, r"list of 3.*\(train, test\)"),
    ]:
        with pytest.raises(BadInput, match=words):
            api.run("no-at", protocol="digits", dataset=dataset)
    with pytest.raises(BadInput, match="leave one of them out"):
        api.run("no-at", protocol="digits", dataset=(named, named), settings={"data.name": "digits"})
    assert not list(tmp_path.iterdir())


def test_class_names_come_with_the_labels_unless_those_are_transformed(tmp_path):
    for index, pixels in enumerate(PIXELS):
        folder = tmp_path / "photos" / ("ant", "bee")[index % 2]
        folder.mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(folder / f"{index}.png")
    photos = ImageFolder("photos")
    assert api.dataset(store(photos, Subset(photos, [0]), tmp_path)).class_names == ("ant", "bee")
    with pytest.raises(BadInput, match="no names show which outputs"):
        api.evaluate(torch.nn.Flatten(), dataset=photos, eps=0.1, attacks=[])
    assert api.dataset(ImageFolder("photos", target_transform=lambda label: 1 - label)).class_names == ("0", "1")


def test_training_on_datasets_and_scoring_one_agree(monkeypatch, cli):
    monkeypatch.setattr(launcher, "run_locally", in_this_process)
    digits = load_digits()
    whole = TensorDataset(torch.tensor(digits.images / 16), torch.tensor(digits.target))
    train, test = Subset(whole, range(600)), Subset(whole, range(600, 700))
    arguments = {
        "protocol": "digits",
        "dataset": (train, test),
        "settings": {"train.epochs": 4, "eval.attacks": "pgd5"},
    }
    board = api.run("no-at", **arguments)
    assert api.run("no-at", **arguments).equals(board)
    (run,) = api.runs().run
    assert len(list(Path("data").iterdir())) == 1

    model = api.load_model(run)
    scores = api.evaluate(model, dataset=test, eps=0.2, attacks=["pgd5"])
    assert (scores["sa"], scores["pgd5"]) == (board.sa["no-at"], board.pgd5["no-at"])
    assert cli("evaluate", run, "--attacks", "sa").status == 0

    images, labels = whole[600:700]
    right = model(images[:, None].float()).argmax(1) == labels
    assert scores["sa"] == int(right.sum()) > 50
    some = (labels == 3) | (labels == 5)
    scores = api.evaluate(model, dataset=TensorDataset(images[some], labels[some]), eps=0.2, attacks=[])
    assert scores["sa"] == pytest.approx(100 * right[some].double().mean().item())
