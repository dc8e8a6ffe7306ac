"""The protocols that follow a publication, and what a protocol says of its rows."""

import json
from pathlib import Path

import pytest

from bench.core.errors import BadInput
from bench.planning.planner import make_plan
from bench.planning.protocol import load_protocol, packaged_protocols
from bench.records.published import fastat
from tests.reporting.records import fabricate
from tests.support import ROOT, write

OWN_ZEROGRAD = [ROOT / "docs" / "examples" / "zerograd.py"]
OWN_LIET = """
from methods import register
from methods.fgsm import FGSM

@register("liet", qub=False)
class Mine(FGSM):
    weight: float = 1.0
"""


def specs_of(protocol, grid, *settings, **options):
    plan = make_plan(protocol, grid, assignments=["seeds=0", *settings], **options)
    return {spec.row.name: spec for spec in plan.specs}


@pytest.mark.parametrize(("protocol", "dataset"), [("fastat", "cifar10"), ("fastat-cifar100", "cifar100")])
def test_every_method_with_figures_is_marked_and_no_other(protocol, dataset):
    specs = specs_of(protocol, "all")
    assert {name for name, spec in specs.items() if spec.published_in == protocol} == set(fastat(dataset))
    assert len(fastat(dataset)) == 17
    assert not any(spec.published_in == "cifar10" for spec in specs.values())


def test_figures_are_only_for_that_very_recipe():
    assert specs_of("fastat", "gat", "train.precision=bf16")["gat"].published_in
    for protocol, row, *settings in [
        ("cifar10-strong", "gat"),
        ("fastat", "gat@weight=1"),
        ("fastat", "gat", "train.attack_smoothing=0"),
        ("fastat", "gat", "select.ties=earlier"),
    ]:
        assert not specs_of(protocol, row, *settings)[row].published_in


def test_the_table_has_the_figures_and_the_departures_and_the_launch_has_no_warning(cli):
    grid = "elle-a,pgd-at,pgd-at+qub-static"
    assert "warning" not in cli("run", "--protocol", "fastat", "--grid", grid, "--dry-run").err
    table = fabricate(make_plan("fastat", grid, assignments=["seeds=0"], results=Path("results")))
    assert cli("report", "--no-figures").status == 0
    text = (table / "leaderboard-details.md").read_text("utf-8")
    assert "Against the published FastAT Benchmark" in text
    assert "| 50.00 | 54.17 ± 0.17 | -4.17 | 50.00 | 50.49 ± 0.15 | -0.49 |" in text
    assert "runs ELLE, not ELLE-A" in text
    rows = {row["row"]: row for row in json.loads((table / "leaderboard.json").read_text("utf-8"))["rows"]}
    assert rows["elle-a"]["published"] == {"sa": 77.78, "pgd10": 50.74, "pgd20": 48.89, "pgd50": 47.19, "aa": 32.46}
    assert rows["pgd-at+qub-static"]["published"] == {}
    assert "eval mode" in rows["pgd-at+qub-static"]["notes"]


@pytest.mark.parametrize(("protocol", "classes"), [("fastat", 10), ("fastat-cifar100", 100)])
def test_smoothing_twice_is_one_label_weight(protocol, classes):
    for spec in specs_of(protocol, "fgsm-pco,fgsm-rs-cs").values():
        elsewhere = (1 - spec.row.settings["label_weight"]) / (classes - 1)
        assert elsewhere == pytest.approx(0.6 * 0.4 / (classes - 1) + 0.4 / classes)


@pytest.mark.parametrize("protocol", ["cifar10", "cifar10-eps16", "fastat", "fastat-cifar100", "mnist"])
def test_a_packaged_protocol_names_only_rows_and_settings_that_exist(protocol, tmp_path):
    # A copy is the user's file, all of whose rows are checked.
    copy = write(tmp_path / "copy.toml", packaged_protocols()[protocol].read_text("utf-8"))
    assert make_plan(copy, "pgd-at").protocol.from_files == load_protocol(protocol).from_files


def test_a_plug_in_gets_nothing_that_a_packaged_protocol_means_for_the_packaged_method_of_its_name(tmp_path):
    spec = specs_of("fastat", "zerograd", plugins=OWN_ZEROGRAD)["zerograd"]
    assert (spec.row.changes, spec.published_in) == ({}, None)

    plugins = [write(tmp_path / "mine.py", OWN_LIET)]
    row = specs_of("cifar10-eps16", "liet", plugins=plugins)["liet"].row
    assert (row.changes, row.note) == ({}, None)
    own = 'extends = "fastat"\n[methods.liet]\nweight = 3\n[[notes]]\nmethods = ["liet", "sora"]\ntext = "Mine."'
    specs = specs_of(write(tmp_path / "own.toml", own), "liet,sora", plugins=plugins)
    assert (specs["liet"].row.changes, specs["liet"].row.note) == ({"weight": 3}, "Mine.")
    assert specs["sora"].row.note.endswith("the shared recipe. Mine.")


@pytest.mark.parametrize(
    ("notes", "cause"),
    [
        ('notes = "fast"', r"\[\[notes\]\]"),
        ('[[notes]]\nmethods = ["n-fgms"]\ntext = "x"', "n-fgsm"),
        ('[[notes]]\nmethods = ["gat"]', "notes.text"),
    ],
)
def test_a_bad_note_is_refused(tmp_path, notes, cause):
    with pytest.raises(BadInput, match=cause):
        make_plan(write(tmp_path / "own.toml", f'extends = "digits"\n{notes}'), "gat")


@pytest.mark.parametrize(
    "settings",
    [
        "train.optimizer=adamw train.momentum=0.5",
        "train.optimizer=adam train.nesterov=true",
        "train.peak_momentum=0.8",
        "train.schedule=one-cycle train.optimizer=adamw train.peak_momentum=0.8",
        "train.warmup=0.1",
        "train.schedule=cosine train.peak=0.1",
        "train.schedule=cosine train.milestones=0.5",
        "train.average_from=first-update",
        "select.network_competes=true",
        "select.rule=last select.ties=clean",
    ],
)
def test_a_key_without_effect_is_refused(settings):
    with pytest.raises(BadInput, match="has no effect"):
        make_plan("digits", "gat", assignments=settings.split())
