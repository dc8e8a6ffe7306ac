"""Cards that the installed build of torch cannot use, played by mocks."""

import pytest
import torch

from bench.core.config import Model
from bench.core.device import _say_once, card_problem, default_device, open_device
from bench.core.errors import BadInput
from bench.core.precision import emulation_warning, resolve_precision, resolve_search
from bench.models.zoo import build_model
from tests.support import TINY_FLAGS

CUDA_13 = ["sm_75", "sm_80", "sm_86", "sm_90", "sm_100", "sm_120"]
CUDA = torch.device("cuda")


@pytest.fixture(autouse=True)
def nothing_said_yet():
    _say_once.cache_clear()


@pytest.fixture
def card(monkeypatch):
    def insert(capability, built_for=CUDA_13, starts=True):
        monkeypatch.setattr(torch.cuda, "is_available", lambda: starts)
        monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
        monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: built_for)
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
        monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: "Tesla V100")
        monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda including_emulation: capability >= (8, 0))

    return insert


@pytest.mark.parametrize(
    ("capability", "built_for", "fits"),
    [
        ((7, 0), CUDA_13, False),
        ((7, 5), CUDA_13, True),
        ((8, 9), CUDA_13, True),
        ((11, 0), CUDA_13, False),
        ((12, 0), ["sm_50", "sm_90a"], False),
        ((12, 0), ["sm_90", "compute_90"], True),
        ((7, 0), ["compute_90"], False),
    ],
)
def test_which_cards_a_build_fits(card, capability, built_for, fits):
    card(capability, built_for)
    assert (card_problem() is None) == fits


def test_a_local_launch_refuses_a_card_without_code_before_any_run(card, cli, tmp_path):
    card((7, 0))
    status, _, err = cli("run", "--grid", "no-at", *TINY_FLAGS)
    assert status == 2
    assert all(word in err for word in (torch.__version__, "V100 (sm_70)", "cu126"))
    assert not (tmp_path / "results").exists()
    status, out, _ = cli("doctor", "--protocol", "digits")
    assert (status, "cu126" in out) == (1, True)


def test_an_old_driver_is_named(card, cli, monkeypatch):
    card((9, 0), starts=False)
    monkeypatch.setattr("bench.launch.launcher.run_locally", lambda *_: 0)
    assert "driver is probably too old" in cli("run", "--grid", "no-at", *TINY_FLAGS).err
    monkeypatch.setattr(torch, "ones", lambda *_, **__: (_ for _ in ()).throw(RuntimeError("too old")))
    with pytest.raises(BadInput, match=r"driver.*cu126"):
        open_device("cuda")


@pytest.mark.parametrize(
    "arguments",
    [
        ("run", "--grid", "fgsm-pgi", "--protocol", "cifar10", "--set", "model.name=tiny-cnn", "--dry-run"),
        ("run", "--grid", "no-at", *TINY_FLAGS, "--dry-run"),
        ("run", "--grid", "no-at", *TINY_FLAGS, "--debug"),
        ("evaluate", "weights.pt", "--model", "digits-cnn", "--dataset", "digits", "--attacks", "pgd10", "--size", 4),
    ],
)
def test_an_old_driver_is_named_once_and_cuda_is_never_started(card, cli, monkeypatch, arguments):
    def start_cuda():
        raise RuntimeError("The NVIDIA driver on your system is too old")

    torch.save(build_model(Model(name="digits-cnn"), (1, 8, 8), 10).state_dict(), "weights.pt")
    card((9, 0), starts=False)
    monkeypatch.setattr(torch.cuda, "_lazy_init", start_cuda)
    status, _, err = cli(*arguments)
    assert status == 0, err
    assert err.count("driver is probably too old") == 1


def test_apple_silicon_is_told_once_that_it_runs_on_the_cpu(monkeypatch, capsys):
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    assert default_device() == default_device() == torch.device("cpu")
    assert capsys.readouterr().err.count("MPS") == 1


@pytest.mark.parametrize(("capability", "precision", "search"), [((7, 0), "fp32", "fp32"), ((8, 0), "bf16", "tf32")])
def test_reduced_precision_is_for_cards_that_have_it(card, capability, precision, search):
    card(capability)
    assert (resolve_precision("auto", CUDA), resolve_search("tf32", CUDA)) == (precision, search)
    assert ("constraint" in (emulation_warning("this run", CUDA) or "")) == (precision == "fp32")
