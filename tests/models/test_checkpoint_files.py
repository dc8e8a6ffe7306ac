"""A file as people save it gives the weights that plain torch would load, or says what it is."""

import argparse
import collections
import functools
import gzip
import pickle
import warnings
import zipfile
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
from torch import nn
from torch.optim.swa_utils import AveragedModel

from bench.core.config import Model, Threat
from bench.core.errors import BadInput
from bench.evaluation.external.sanity_checks import refuse_if_undecided
from bench.models.checkpoints.loader import load_file
from bench.models.checkpoints.reference import CheckpointFile
from bench.models.zoo import build_model
from tests.support import write

GREY = (1, 8, 8)
FILE = Path("theirs.pth.tar")
IMAGES = torch.rand(4, *GREY, generator=torch.Generator().manual_seed(0))


def network(seed=0, name="digits-cnn", shape=GREY):
    torch.manual_seed(seed)
    model = build_model(Model(name=name), shape, 10)
    model(torch.rand(8, *shape))
    return model.eval()


def behind(prefix, model):
    return {prefix + name: tensor for name, tensor in model.state_dict().items()}


def opened(content=None, model="digits-cnn", **keys):
    if content is not None:
        torch.save(content, FILE)
    return load_file(CheckpointFile(file=FILE, model=model, **keys), GREY, 10)


def assert_computes(loaded, model):
    torch.testing.assert_close(loaded.model.eval()(IMAGES), model(IMAGES))


class Options(dict):
    pass


class AttributeDict(dict):
    pass


class Node:
    def __init__(self):
        self.parent = self


class Scaled(nn.Module):
    def __init__(self, mean=0.3, std=0.4, names=("mean", "std")):
        super().__init__()
        for name, value in zip(names, (mean, std), strict=True):
            self.register_buffer(name, torch.tensor([value]).view(1, 1, 1))

    def forward(self, x):
        mean, std = self.buffers()
        return (x - mean) / std


def with_optimiser(model):
    optimiser = torch.optim.Adam(model.parameters())
    model(IMAGES).sum().backward()
    optimiser.param_groups[0]["lr"] = 0
    optimiser.step()
    schedule = torch.optim.lr_scheduler.MultiStepLR(optimiser, [3])
    return model.state_dict() | {"optimiser": optimiser.state_dict(), "schedule": schedule, "epoch": 3}


def averaged(model):
    return {"swa": AveragedModel(model).state_dict()}


CLUTTER = {
    "args": argparse.Namespace(out=Path("runs/1"), device=torch.device("cpu"), steps=range(3), act=nn.ReLU),
    "numpy": [np.float32(1), np.int64(2), np.arange(3), np.random.RandomState(0).get_state(), np.array(["cat"])],
    "history": [collections.defaultdict(list, loss=[0.5]), collections.deque([1, 2]), AttributeDict(a=1), Options(a=1)],
    "others": [Node(), functools.partial(max, 1), np.random.default_rng(0), b"bytes", None, np.array([{}, 1])],
}
LAYOUTS = [
    lambda model: {"anything": {"deep": [None, (model.state_dict(), 3)]}},
    lambda model: behind("module.backbone._orig_mod.", model) | {"criterion.weight": torch.ones(10)},
    lambda model: {"twice": model.state_dict(), "again": behind("module.", model)},
    lambda model: {name: tensor.double().numpy() for name, tensor in model.state_dict().items()},
    lambda model: {name.replace(".", ".module."): tensor for name, tensor in model.state_dict().items()},
    lambda model: model.state_dict() | {"total_ops": torch.zeros(1), "best_acc": torch.tensor(0.5)},
    lambda model: {"state": model.state_dict(), **CLUTTER},
    lambda model: {"net": nn.DataParallel(model)},
    with_optimiser,
    averaged,
]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_weights_are_found_by_what_fits(layout):
    model = network()
    loaded = opened(layout(model))
    assert_computes(loaded, model)
    assert loaded.warnings == loaded.notes == []


def test_the_format_is_known_by_content():
    model = network()
    torch.save(
        {"state": model.state_dict(), **CLUTTER, "args": argparse.Namespace()},
        FILE,
        _use_new_zipfile_serialization=False,
    )
    assert_computes(opened(), model)
    safetensors.torch.save_file(model.state_dict(), FILE)
    assert_computes(opened(), model)


def test_the_model_may_wrap_the_network_that_was_saved():
    source = "from torch import nn\nmake = lambda: nn.Sequential(nn.Flatten(), nn.Sequential(nn.Linear(64, 10)))"
    inner = nn.Sequential(nn.Linear(64, 10))
    loaded = opened(inner.state_dict(), f"{write(Path('net.py'), source)}:make")
    assert_computes(loaded, nn.Sequential(nn.Flatten(), inner))


class Touches:
    def __reduce__(self):
        return exec, ("open('touched', 'w').close()",)


def test_pickled_code_is_never_run():
    model = network()
    assert_computes(opened({"net": model.state_dict(), "hook": Touches()}), model)
    with pytest.raises(BadInput, match="pickled code is never run"):
        opened(Touches())
    FILE.write_bytes(pickle.dumps(Touches(), 2))
    with pytest.raises(BadInput, match="pickled code is never run"):
        opened()
    assert not Path("touched").exists()


def test_different_copies_are_all_named_and_a_flag_chooses():
    raw, average = network(0), network(1)
    content = {"last": raw.state_dict(), "ema": AveragedModel(average).state_dict()}
    with pytest.raises(BadInput, match=r"\(last, ema.module\): choose one with --weights"):
        opened(content)
    for choice, model in (("last", raw), ("ema", average)):
        assert_computes(opened(weights=choice), model)
    with pytest.raises(BadInput, match="did you mean 'last'"):
        opened(weights="lats")


@pytest.mark.parametrize(
    "kept",
    [
        lambda model: model.state_dict(),
        lambda model: dict(model.named_parameters()),
        lambda model: {"decay": 0.9, "shadow_params": list(model.parameters())},
        lambda model: model,
    ],
)
def test_an_average_beside_the_usual_key_needs_a_choice(kept):
    raw, average = network(), network()
    for weight in average.parameters():
        weight.data *= 1.5
    loaded = opened({"ema": kept(average), "state_dict": raw.state_dict()})
    assert_computes(loaded, raw)
    with pytest.raises(BadInput, match=r"(\(|, )ema.*choose one with --weights"):
        refuse_if_undecided(loaded, None, "digits", Threat())
    chosen = opened(weights="ema")
    assert_computes(chosen, average)
    assert chosen.warnings == chosen.undecided == []


def test_an_average_that_cannot_be_read_needs_a_choice():
    model = network()
    flat = nn.utils.parameters_to_vector(model.parameters())
    assert "--weights model" in opened({"model": model.state_dict(), "model_ema": {"flat": flat}}).undecided[0]
    chosen = opened(weights="model")
    assert (chosen.undecided, "include model_ema.flat," in chosen.warnings[0]) == ([], True)


def test_lazy_layers_take_their_weights():
    source = "from torch import nn\nmake = lambda: nn.Sequential(nn.Flatten(), nn.LazyLinear(10))"
    model = nn.Sequential(nn.Flatten(), nn.Linear(64, 10))
    assert_computes(opened(model.state_dict(), f"{write(Path('net.py'), source)}:make"), model)


def test_a_layer_that_the_model_lacks_is_never_passed_over():
    model = network()
    with pytest.raises(BadInput, match="has the extra temperature"):
        opened(behind("net.", model) | {"net.temperature": torch.tensor(2.0)})
    (warning,) = opened(nn.Sequential(nn.Conv2d(1, 1, 1), model).state_dict()).warnings
    assert "0.weight, 0.bias, which the model does not use" in warning


@pytest.mark.parametrize("names", [("mean", "std"), ("mu", "sigma"), ("new_mean", "new_std")])
def test_a_stored_normaliser_is_applied(names):
    whole = nn.Sequential(Scaled(names=names), network())
    loaded = opened({"model": behind("module.", whole) | behind("module.attacker.", whole)})
    assert_computes(loaded, whole)
    assert (loaded.warnings, "--mean 0.3 --std 0.4" in loaded.notes[0]) == ([], True)
    assert "give --mean 0.3 --std 0.4" in opened(mean=0.5, std=0.5).warnings[0]
    assert opened(mean=0, std=1).warnings == opened(mean=0.3, std=0.4).warnings == []


def test_a_normaliser_for_bytes_is_scaled():
    whole = nn.Sequential(Scaled(76.5, 102.0), network())
    assert_computes(opened(whole.state_dict()), lambda images: whole(255 * images))


def test_a_standardisation_among_the_settings_is_refused_until_it_is_given():
    content = {"net": network().state_dict(), "args": argparse.Namespace(mean=[0.3], std=[0.4])}
    assert "(args.mean): give --mean 0.3 --std 0.4" in opened(content).undecided[0]
    given = opened(mean=0.3, std=0.4)
    assert given.warnings == given.undecided == []


def test_only_accuracies_that_may_be_clean_and_of_unseen_images_are_read():
    figures = {"test_acc": np.float64(0.9), "best_prec1": torch.tensor(91.0), "stats": {"val_accuracy": 92}}
    others = {"test_robust_acc": 0.5, "pgd_acc": 40, "train_acc": 99, "top5": 99, "accum_steps": 2, "acc5": 99}
    others |= {"early_stop": 10, "acc_steps": 1, "log_acc": True}
    found = opened({"net": network().state_dict()} | figures | others).accuracies
    assert found == {"test_acc": 90, "best_prec1": 91, "stats.val_accuracy": 92}


def test_colour_weights_get_grey_images_three_times():
    model = network(shape=(3, 8, 8))
    mean, std = torch.tensor([[0.1, 0.2, 0.3], [0.5, 0.6, 0.7]])[..., None, None]
    loaded = opened(model.state_dict())
    assert_computes(loaded, lambda images: model(images.repeat(1, 3, 1, 1)))
    assert "grey" in loaded.notes[0]
    loaded = opened(mean="0.1,0.2,0.3", std="0.5,0.6,0.7")
    assert_computes(loaded, lambda images: model((images.repeat(1, 3, 1, 1) - mean) / std))


def test_a_mismatch_names_the_models_that_would_fit():
    with pytest.raises(BadInput, match=r"does not fit.* fit --model fast-mnist\."):
        opened(network(name="fast-mnist").state_dict())


def zipped():
    with zipfile.ZipFile(FILE, "w") as archive:
        archive.writestr("release/model.pt", "")


def scripted():
    with warnings.catch_warnings(action="ignore"):
        torch.jit.trace(network(), IMAGES).save(str(FILE))


def cut_short():
    torch.save(network().state_dict(), FILE)
    FILE.write_bytes(FILE.read_bytes()[:5000])


@pytest.mark.parametrize(
    ("make", "verdict"),
    [
        (lambda: FILE.write_text(""), "is empty"),
        (lambda: FILE.write_text("\n<!doctype html><title>Virus scan warning</title>"), "a web page"),
        (lambda: FILE.write_text("version https://git-lfs.github.com/spec/v1\nsize 44\n"), "git lfs pull"),
        (lambda: FILE.write_text('{"error": "not found"}'), "is text"),
        (lambda: FILE.write_bytes(gzip.compress(b"weights")), "unpack it"),
        (lambda: torch.save({"epoch": 3}, FILE), "holds no weights"),
        (zipped, "unpack it"),
        (scripted, "TorchScript"),
        (cut_short, "truncated"),
    ],
)
def test_what_is_no_checkpoint_is_called_what_it_is(make, verdict):
    make()
    with pytest.raises(BadInput, match=verdict):
        opened()
