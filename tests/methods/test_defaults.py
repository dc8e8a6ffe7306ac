"""Defaults that follow the data, the norm and eps, and the registration of variants."""

from itertools import product

import pytest

from bench.plugins.registry import load_methods
from bench.training.method_settings import validated_settings
from methods import register
from methods.core import registry
from methods.core.defaults import DATA_NAMES
from methods.fgsm import FGSM

ENTRIES = load_methods()
WIDE_LIET = {"wide": True, "weight": 20, "smoothing": 0.4, "mask_min": 0, "mask_max": 1}
MNIST_STEPS = {"steps": 40, "step_size": 0.03333333333333333}


def changed(key, data, eps, norm="linf"):
    entry = ENTRIES[key]
    settings = entry.defaults_for(data, norm, eps)
    return {name: value for name, value in settings.items() if value != getattr(entry.method, name)}


@pytest.fixture
def entry_with(monkeypatch):
    monkeypatch.setattr(registry, "REGISTERED", [])

    def registered(**keywords):
        register("mine", **keywords)(FGSM)
        return registry.REGISTERED[-1]

    return registered


@pytest.mark.parametrize(
    ("name", "data", "eps_255", "expected"),
    [
        ("atas", "cifar10", 16, {"step_scale": 1, "min_step": 0.25, "max_step": 0.875}),
        ("atas", "cifar100", 4, {"step_scale": 4, "min_step": 1, "max_step": 3.5}),
        ("atas", "imagenet100", 8, {"gradient_scale": 0.1, "max_step": 1}),
        ("elle-a", "imagenet100", 8, {"max_weight": 20000}),
        ("fgsm-ga", "cifar10", 4, {"weight": 0.063}),
        ("fgsm-ga", "cifar10", 12, {"weight": 0.632}),
        ("fgsm-ga", "cifar10", 16, {"weight": 2}),
        ("fgsm-ga", "cifar10", 26, {"weight": 2}),
        ("fgsm-ga", "svhn", 8, {"weight": 2.5}),
        ("fgsm-law", "cifar100", 8, {"weight": 42, "label_weight": 0.5, "average_gate": 0.55}),
        ("fgsm-pgi", "tiny-imagenet", 8, {"reset_period": 10}),
        ("fgsm-rs", "mnist", 76.5, {"clip_start": False}),
        ("fgsm-uap", "cifar100", 8, {"patterns": 200}),
        ("fgsm-uap", "tiny-imagenet", 8, {"patterns": 300}),
        ("free-at", "imagenet100", 4, {"replays": 4}),
        ("liet", "cifar10", 16, WIDE_LIET | {"refresh_period": 10}),
        ("liet", "cifar100", 8, {"weight": 200, "smoothing": 0.8}),
        ("liet", "cifar100", 16, WIDE_LIET),
        ("liet", "tiny-imagenet", 12, WIDE_LIET),
        ("n-aaer", "cifar10", 16, {"drop_weight": 8.5, "variation_weight": 1.5}),
        ("n-aaer", "cifar100", 12, {"drop_weight": 3.5, "variation_weight": 0.3}),
        ("n-fgsm", "imagenet100", 4, {"noise": 1}),
        ("n-fgsm", "imagenet100", 8, {"noise": 1, "step_size": 0.5}),
        ("n-fgsm", "svhn", 12, {"noise": 3}),
        ("pgd-at", "mnist", 76.5, MNIST_STEPS),
        ("rs-aaer", "cifar10", 16, {"drop_weight": 7, "variation_weight": 3.25}),
        ("rs-aaer", "cifar100", 8, {"drop_weight": 3.5}),
        ("rs-aaer", "cifar100", 32, {"drop_weight": 5, "variation_weight": 0.75}),
        ("tdat", "cifar100", 8, {"gamma_min": 0.05, "weight": 0.05}),
        ("trades", "mnist", 76.5, MNIST_STEPS | {"beta": 1}),
        ("zerograd", "svhn", 8, {"quantile": 0.7}),
    ],
)
def test_the_authors_published_settings(name, data, eps_255, expected):
    assert changed(name, data, eps_255 / 255) == expected


@pytest.mark.parametrize("data", DATA_NAMES)
def test_the_l2_steps_hold_on_all_data(data):
    assert changed("pgd-at", data, 0.5, "l2") == {"step_size": 0.1171875}
    assert changed("trades", data, 0.5, "l2") == {"step_size": 0.2}


@pytest.mark.parametrize("key", ENTRIES)
def test_the_class_has_the_cifar10_defaults_and_all_others_are_valid(key):
    entry = ENTRIES[key]
    assert changed(key, "cifar10", 8 / 255) == {}
    for data, norm, eps_255 in product([*DATA_NAMES, "./mine"], entry.norms, [0, 1, 4, 8, 12, 16, 32, 76.5]):
        validated_settings(entry.method, entry.defaults_for(data, norm, eps_255 / 255))


def test_a_variant_has_its_method_s_title_and_rows_but_no_l2_and_no_other_defaults():
    variants = [entry for entry in ENTRIES.values() if entry.variant]
    assert len(variants) == 10
    for entry in variants:
        main = ENTRIES[entry.name]
        assert entry.key == f"{main.key}@variant=table1"
        assert (entry.title, entry.source, entry.qub, entry.graphs) == (main.title, main.source, main.qub, main.graphs)
        assert (entry.norms, entry.defaults) == (("linf",), ())


def test_all_conditions_must_hold_and_later_items_win(entry_with):
    entry = entry_with(
        defaults={
            "data=svhn": {"step_size": 2},
            "eps=0.1..0.2": lambda eps: {"step_size": 30 * eps},
            "data=svhn, norm=l2, eps=16/255": {"step_size": 4},
        }
    )
    assert entry.defaults_for("mnist", "l2", 16 / 255) == {}
    assert entry.defaults_for("svhn", "linf", 16 / 255) == {"step_size": 2}
    assert entry.defaults_for("svhn", "l2", 0.0627) == {"step_size": 4}
    steps = [entry.defaults_for("svhn", "l2", eps)["step_size"] for eps in (0.09, 0.1, 0.2, 0.21)]
    assert steps == [2, 3, 6, 2]


@pytest.mark.parametrize(
    ("defaults", "message"),
    [
        ({"cifar100": {}}, "data=NAME"),
        ({"data=svhn,data=mnist": {}}, "data=NAME"),
        ({"data=cifar-100": {}}, "data must be one of"),
        ({"norm=l1": {}}, "norm must be one of"),
        *(({f"eps={eps}": {}}, "must be a radius") for eps in ("", "big", "1/0", "-1", "nan", "0.2..0.1", "0.1..")),
        ({"data=svhn": {"stepsize": 1}}, "'stepsize' is not one of"),
        ({"data=svhn": {"train.lr": 1}}, "'train.lr' is not one of"),
        ({"data=svhn": lambda eps: {"weight": eps}}, "'weight' is not one of"),
        ({"data=svhn": lambda eps: eps}, "must be a dict"),
        (["data=svhn"], "must be a dict"),
    ],
)
def test_malformed_defaults_are_refused_at_registration(entry_with, defaults, message):
    with pytest.raises(ValueError, match=message):
        entry_with(defaults=defaults)


def test_a_variant_needs_a_plain_name(entry_with):
    with pytest.raises(ValueError, match="cannot name a variant"):
        entry_with(variant="Table 1")
