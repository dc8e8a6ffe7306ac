"""That the benchmark compares like with like. No test here looks at how long anything takes."""

import copy
import json
from types import SimpleNamespace

import pytest
import torch

from bench import api
from bench.core.config import LAYOUTS, Model, Train
from bench.models.zoo import build_model
from bench.plugins.registry import load_methods
from bench.speed import TRAINING_BENCHMARKS
from bench.tools.speed import benchmark
from bench.tools.speed.baselines import LOSSES
from bench.training.learner import NetworkLearner
from methods import Noise, Step
from tests.support import CPU, ROOT, TINY, finished, read_csv, tiny_plan, write

FLAGS = "--protocol", "digits", "--rounds", 1, "--json", *(f"--set={setting}" for setting in TINY)


@pytest.fixture(autouse=True)
def brief(monkeypatch):
    monkeypatch.setattr(benchmark, "MIN_TURN_SECONDS", 0)


@pytest.mark.parametrize("name", LOSSES)
def test_a_plain_loop_computes_the_same_loss_as_its_row(name):
    model = build_model(Model(name="digits-cnn"), (1, 8, 8), 10).double()
    images, labels = torch.rand(8, 1, 8, 8).double(), torch.arange(8)
    source = SimpleNamespace(rand=lambda _: torch.rand_like(images), randn=lambda _: torch.randn_like(images))
    step = Step(
        images=images, labels=labels, indices=labels, eps=0.1, epoch=0, epochs=1, batch_index=0,
        noise=Noise(source, images.shape), crops=None, _norm="linf", _smoothing=0, _qub_share=None,
        _learner=NetworkLearner(copy.deepcopy(model), images, Train(), "fp32"),
    )  # fmt: skip
    settings = {"steps": 3} if name in ("pgd-at", "trades") else {}
    torch.manual_seed(0)
    ours = load_methods()[TRAINING_BENCHMARKS[name].partition(",")[0]].method(**settings).loss(step)
    torch.manual_seed(0)
    torch.testing.assert_close(LOSSES[name](model, images, labels, 0.1, 3), ours)


def test_cases_are_interleaved():
    order = []
    cases = [benchmark.Case("work", name, lambda name=name: order.append(name)) for name in "ab"]
    benchmark.run_benchmark(cases, 3, CPU)
    assert "".join(order) == "ab" * 4
    assert [len(case.seconds) for case in cases] == [3, 3]


def test_the_whole_benchmark(cli):
    status, out, err = cli("speed", *FLAGS, "--images", 20)
    assert status == 0, err
    results = {(line["work"], line["code"]): line for line in json.loads(out)["results"]}
    plain, ours, qub = (
        results[key]
        for key in [("N-FGSM", "plain loop"), ("N-FGSM", "fatbench fp32"), ("N-FGSM + QUB-static", "fatbench fp32")]
    )
    for work in ("N-FGSM", "PGD8-3"):
        assert {(work, f"fatbench fp32, {layout} layout") for layout in LAYOUTS} < results.keys()
    assert ours["speedup"] == plain["median"] / ours["median"]
    assert qub["flops"] * qub["median"] == pytest.approx(8 / 5 * ours["flops"] * ours["median"])
    for work, stock in (("PGD8-3", "stock Foolbox fp32"), ("AutoAttack, cut", "stock pyautoattack fp32")):
        assert results[work, stock]["survivors"] == results[work, "fatbench fp32"]["survivors"]


def test_one_benchmark(cli):
    results = json.loads(cli("speed", *FLAGS, "--only", "fgsm-ga").out)["results"]
    assert [(line["work"], line["code"]) for line in results] == [
        ("FGSM-GA (You & Lee's version)", "plain loop"),
        ("FGSM-GA (You & Lee's version)", "fatbench fp32"),
    ]


def test_grid_times_become_a_column(cli):
    plugin = ROOT / "docs" / "examples" / "zerograd.py"
    runs = finished(tiny_plan("results", "free-at,zerograd", plugins=[plugin]))
    report = json.loads(cli("speed", *FLAGS, "--grid", "free-at,zerograd", "--plugin", plugin).out)
    # 4 batches an epoch, and Free-AT's 8 replays of each leave it 3/8 of a pass.
    expected = [line["median"] * batches for line, batches in zip(report["results"], (1.5, 12), strict=True)]
    assert [
        float(line["fair_train_seconds"]) for line in read_csv(runs[0].experiment_dir / "leaderboard.csv")
    ] == pytest.approx(expected)
    assert "Fair time" in (runs[0].experiment_dir / "leaderboard.md").read_text()


def test_times_under_other_conditions_are_not_mixed(cli):
    warnings = [cli("speed", *FLAGS, "--grid", grid).err for grid in ("no-at", "gat", "gat@train.precision=bf16")]
    assert ["had a time from another" in text for text in warnings] == [False, False, True]
    assert "2 rows" in warnings[2]


@pytest.mark.parametrize("flags", [("--sweep", "train.lr=1,2"), ("--grid", "gat", "--compile")])
def test_a_flag_that_would_do_nothing_is_refused(cli, flags):
    status, _, err = cli("speed", *FLAGS, *flags)
    assert (status, flags[0] in err) == (2, True)


def test_a_time_stays_with_the_settings_that_it_was_taken_under(cli, tmp_path):
    def protocol(steps):
        return write(tmp_path / "mine.toml", f'extends = "digits"\nmethods.pgd-at.steps = {steps}')

    assert cli("speed", *FLAGS, "--grid", "pgd-at", "--protocol", protocol(1)).status == 0
    times = []
    for steps in (2, 1):
        finished(tiny_plan("results", "pgd-at", protocol=protocol(steps)))
        times.append(api.leaderboards("results").popitem()[1].fair_train_seconds.notna().to_dict())
    assert times == [{"pgd-at": False}, {"pgd-at": True, "pgd-at@steps=2": False}]


@pytest.mark.slow
def test_a_split_run_is_compared_with_independent_ones(cli):
    status, out, err = cli("speed", "--only", "processes", *FLAGS)
    assert status == 0, err
    report = json.loads(out)
    independent, split = report["results"]
    assert (independent["code"], split["code"]) == ("2 independent runs", "one run in 2 processes")
    assert (report["threads"], len(split["seconds"])) == (1, 1)
    assert split["speedup"] == independent["median"] / split["median"]
