"""Defaults are the authors' own, follow the data and the threat, and choose nothing by test images."""

import pytest

from bench.core.errors import BadInput
from bench.planning.plan_warnings import print_plan_warnings
from bench.planning.planner import make_plan
from bench.planning.protocol import load_protocol, packaged_protocols
from tests.support import finished, tiny_plan, write


def row_of(protocol, row, *settings):
    return make_plan(protocol, row, assignments=settings).specs[0].row


@pytest.mark.parametrize("name", [name for name in packaged_protocols() if not name.startswith("qub-")])
@pytest.mark.parametrize("settings", [[], ["select.rule=best"], ["select.stop_collapsed=2"]])
def test_only_the_qub_protocols_choose_anything_by_test_images(name, settings):
    select = load_protocol(name, settings).settings.select
    assert select.split == "val" or (select.rule, select.stop_collapsed) == ("last", None)


@pytest.mark.parametrize(("data", "held_out"), [("cifar10", 1000), ("digits", 143)])
def test_a_new_protocol_file_holds_out_1000_images_or_a_tenth(tmp_path, data, held_out):
    file = write(tmp_path / "mine.toml", f'data.name = "{data}"\nmodel.name = "tiny-cnn"')
    select = make_plan(file, "fgsm").specs[0].shared.select
    assert (select.split, select.rule, select.size) == ("val", "best", held_out)


@pytest.mark.parametrize("protocol", ["cifar10", "cifar100", "cifar10-eps16", "mnist"])
def test_all_rows_start_with_no_warning_and_pairs_differ_only_in_the_loss(protocol, capsys):
    plan = make_plan(protocol, "all")
    print_plan_warnings(plan)
    assert capsys.readouterr().err == ""
    rows = {spec.row.name: spec.row for spec in plan.rows}
    assert len(rows) == 74
    assert not any(row.variant or row.note for row in rows.values())
    assert all(row.changes == rows[row.base].changes for row in rows.values() if row.base)


@pytest.mark.parametrize(
    ("protocol", "row", "settings", "expected"),
    [
        ("cifar10", "fgsm-ga", [], {"weight": 0.2}),
        ("cifar10", "fgsm-ga", ["threat.eps=16/255"], {"weight": 2.0}),
        ("cifar10-eps16", "atas", [], {"step_scale": 1, "min_step": 0.25, "max_step": 0.875}),
        ("cifar100", "fgsm-pgi+qub-static", [], {"reset_period": 10}),
        ("tiny-imagenet", "fgsm-uap", [], {"patterns": 300}),
        ("overfitting", "fgsm-rs", [], {"clip_start": False, "attack_mode": "train"}),
        ("cifar10", "pgd-at", ["threat.norm=l2", "threat.eps=0.5"], {"step_size": 15 / 128}),
        ("cifar100", "fgsm-uap@patterns=7", [], {"patterns": 7}),
        ("qub-cifar100", "fgsm-uap", [], {"patterns": 50}),
    ],
)
def test_a_row_records_its_authors_settings_for_the_data_and_the_threat(protocol, row, settings, expected):
    planned = row_of(protocol, row, *settings)
    assert planned.name == row
    assert expected.items() <= planned.settings.items()


@pytest.mark.parametrize(
    ("protocol", "settings", "flip", "eps"),
    [
        ("cifar10", ["data.name=mnist"], False, 0.3),
        ("cifar10", ["data.name=svhn"], False, 8 / 255),
        ("cifar10", ["data.name=svhn", "train.flip=true"], True, 8 / 255),
        ("cifar10-eps16", ["data.name=svhn"], False, 16 / 255),
        ("cifar10-l2", ["data.name=svhn"], False, 0.5),
        ("cifar10-l2", ["data.name=mnist"], False, 2.0),
        ("digits", ["data.name=cifar10"], True, 8 / 255),
        ("digits", ["data.name=mine.npz"], False, 0.2),
        ("cifar10", ["data.name=./svhn"], False, 8 / 255),
        ("cifar10", ["data.name=elsewhere/MNIST"], False, 8 / 255),
        ("imagenet100", ["data.name=svhn"], False, 8 / 255),
    ],
)
def test_a_data_set_brings_its_flip_and_eps_unless_they_were_chosen(protocol, settings, flip, eps):
    loaded = load_protocol(protocol, settings).settings
    assert (loaded.train.flip, loaded.threat.eps) == (flip, eps)


@pytest.mark.parametrize(
    ("protocol", "norm", "hint"),
    [("cifar10", "l2", "threat.eps=0.5"), ("digits", "L2", "set threat.eps"), ("cifar10-l2", "linf", "eps=8/255")],
)
def test_a_radius_is_never_inherited_from_another_norm(protocol, norm, hint):
    with pytest.raises(BadInput, match=hint):
        load_protocol(protocol, [f"threat.norm={norm}"])


def test_a_variant_is_named_as_one_and_is_another_run():
    plan = make_plan("digits", "nuat,nuat@variant=table1,nuat@weight=3@variant=table1")
    assert [(spec.row.name, spec.row.title) for spec in plan.specs] == [
        ("nuat", "NuAT"),
        ("nuat@variant=table1", "NuAT (You & Lee's version)"),
        ("nuat@variant=table1@weight=3", "NuAT (You & Lee's version, weight=3)"),
    ]
    assert [type(plan.method(spec)).__name__ for spec in plan.specs] == ["NuAT", "Table1NuAT", "Table1NuAT"]
    assert len({spec.id for spec in plan.specs}) == 3
    assert row_of("qub-cifar10", "nuat").title == "NuAT (You & Lee's version)"
    assert row_of("qub-cifar10", "nuat@variant=official").variant is None
    group = make_plan("digits", "table1@variant=table1").specs
    assert {spec.row.method for spec in group if not spec.row.variant} == {"no-at", "n-fgsm", "elle-a"}
    with pytest.raises(BadInput, match="did you mean 'table1'"):
        row_of("digits", "nuat@variant=table-1")


def test_an_average_that_is_still_its_initial_weights_is_refused(cli):
    flags = "--protocol", "digits", "--grid", "fgsm", "--dry-run", "--set"
    status, _, err = cli("run", *flags, "train.weight_averaging=0.9995")
    # 24 epochs of 21 batches, and 0.9909 ** 504 is just under 1%.
    assert (status, "78%" in err, "train.weight_averaging=0.9909 or less" in err) == (2, True, True)
    assert cli("run", *flags, "train.weight_averaging=0.9909").status == 0


def test_free_at_makes_as_many_updates_as_the_others(tmp_path):
    plan = tiny_plan(tmp_path, "no-at,free-at@replays=4", "train.epochs=10")
    plain, free = (run.training() for run in finished(plan))
    assert [epoch.epoch for epoch in free.history] == [4, 8, 10]
    assert free.cost == plain.cost == 3
    assert free.history[-1].lr == plain.history[-1].lr
