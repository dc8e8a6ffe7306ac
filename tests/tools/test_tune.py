"""bench.tune: its trials, its winners, and the protocol that it writes."""

import shutil
import tomllib
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch

from bench.core.errors import BadInput
from bench.data.readers import read_digits
from bench.launch import launcher
from bench.planning.planner import make_plan
from bench.plugins.code_hash import code_hash
from bench.plugins.registry import load_methods, read_plugins
from bench.records.run_folder import find_runs
from bench.records.scores import Score
from bench.tools.tuning.space import edge_of, quasi_random_settings
from bench.tools.tuning.study import plan_study
from tests.support import CPU, finished, in_this_process, read_csv, tiny_plan, write

SMALL = 'extends = "digits"\ntrain.epochs = 2\ndata.train_size = 256\nselect.size = 32\nthreat.eps = 0.05\n'
PLUGIN = """
from methods import register
from methods.fgsm import FGSM

@register("mine"{search})
class Mine(FGSM):
    step_size: float = 1.0
    breaks: bool = False

    def perturb(self, step):
        if self.breaks:
            raise KeyError("broken")
        return super().perturb(step)
"""


@pytest.fixture
def tune(cli, monkeypatch):
    monkeypatch.setattr(launcher, "run_locally", in_this_process)
    monkeypatch.setattr("bench.evaluation.attacks.masking.QUERIES", 5)
    monkeypatch.setattr("bench.records.scores.MaskingTest.has_failed", False)
    write(Path("small.toml"), SMALL)

    def call(grid, *flags, trials=3, out="tuned.toml", figures=False):
        flags += () if figures else ("--no-figures",)
        return cli("tune", "--protocol", "small.toml", "--grid", grid, "--trials", trials, "--out", out, *flags)

    return call


def study(grid, *settings, trials=4, protocol="digits", **options):
    return plan_study(partial(make_plan, protocol, **options), grid, settings, trials)


def row_of(protocol, grid, *settings, **options):
    return make_plan(protocol, grid, assignments=settings, **options).specs[0]


def test_the_points_are_halton_s_on_each_range_s_scale():
    ranges = {"log": (0.01, 100.0), "linear": (0.0, 0.9), "count": (0, 10), "choice": ("a", "b", "c")}
    assert quasi_random_settings(ranges, 3) == [
        {"log": 1, "linear": 0.3, "count": 2, "choice": "a"},
        {"log": 0.1, "linear": 0.6, "count": 4, "choice": "a"},
        {"log": 10, "linear": 0.1, "count": 6, "choice": "b"},
    ]


@pytest.mark.parametrize(
    ("values", "value", "edge"),
    [((1.0, 100.0), 1.5, "lower"), ((1.0, 100.0), 10, None), ((1.0, 100.0), 400, "upper"), ((0.0, 1.0), 0, None)],
)
def test_an_edge_is_an_end_that_can_be_moved(values, value, edge):
    assert edge_of(values, value) == edge


def test_every_packaged_row_gets_the_same_rates_and_its_authors_default_first():
    found = study("all", trials=3)
    untuned = make_plan("digits", "all", assignments=["tuned=false"])
    assert len(found.rows) == len(untuned.specs)
    for spec in untuned.specs:
        row = found.rows[spec.row.name]
        rates = [0.05, 0.025, 0.1] if spec.row.method == "no-at" else [0.05, 0.05, 0.025]
        assert [trial.recipe.train.lr for trial in row.specs] == rates
        assert row.specs[0].row == spec.row
        assert row.settings == found.rows[spec.row.method].settings
        assert len(row.ranges) > 1 or spec.row.method == "no-at"


def test_more_trials_keep_the_earlier_ones():
    few, many = ([spec.id for spec in study("n-fgsm", trials=trials).plan.specs] for trials in (3, 7))
    assert (many[:3], len(set(many))) == (few, 7)


def test_a_range_changes_no_hash(tmp_path):
    def hash_with(search):
        plugins = read_plugins([write(tmp_path / "mine.py", PLUGIN.format(search=search))])
        return code_hash(load_methods(plugins)["mine"].method)

    assert hash_with("") == hash_with(', search={"step_size": (0.5, 2)}')


def test_a_protocol_and_a_flag_change_ranges_and_a_set_value_is_not_searched(tmp_path):
    file = write(tmp_path / "mine.toml", 'extends = "digits"\n[search.methods.n-fgsm]\nnoise = [1, 2]\n')
    settings = "search.train.lr=none", "search.methods.n-fgsm.attack_mode=train,eval", "methods.n-fgsm.step_size=0.5"
    row = study("n-fgsm", *settings, protocol=file).rows["n-fgsm"]
    assert row.ranges == {"noise": (1, 2), "attack_mode": ("train", "eval")}
    assert {spec.row.settings["step_size"] for spec in row.specs} == {0.5}
    assert row.settings[1] == {"noise": 1.41, "attack_mode": "train"}


@pytest.mark.parametrize(
    ("grid", "setting", "message"),
    [
        ("n-fgsm@noise=1", "seeds=0", "takes no @"),
        ("n-fgsm", "search.methods.n-fgms.noise=1,2", "did you mean 'n-fgsm'"),
        ("n-fgsm", "search.methods.n-fgsm.nosie=1,2", "did you mean"),
        ("n-fgsm", "search.methods.n-fgsm.noise=2,1", "its lower and then its upper end"),
        ("n-fgsm", "search.methods.n-fgsm.noise=-1,1", "greater than or equal to 0"),
        ("n-fgsm", "search.methods.n-fgsm+qub-static.noise=1,2", "QUB rows share"),
        ("trades", "search.methods.trades.variant=official,table1", "setting of trades to search"),
        ("fgsm", "search.methods.n-fgsm.nosie=1,2", "did you mean 'noise'"),
        ("no-at", "search.train.lr=none", "no setting left"),
        ("n-fgsm", "search.threat.eps=0.1,0.2", "search.train.lr"),
    ],
)
def test_bad_input_is_refused(grid, setting, message):
    with pytest.raises(BadInput, match=message):
        study(grid, setting)


@pytest.mark.parametrize("selection", ["select.split=val", "select.split=test", "select.rule=last"])
def test_trials_are_judged_on_training_images_that_do_nothing_else(selection):
    plan = study("fgsm", selection, trials=1).plan
    data, recipe = read_digits(), plan.specs[0].recipe
    parts = data.training_images(recipe), data.split("tune", recipe), data.split(recipe.select.split, recipe)
    assert torch.cat([part.pixels for part in parts]).equal(data.train.pixels)
    assert {(m.split, m.size) for m in plan.measurements} == {("tune", len(data.train) // 10)}


def test_other_test_images_change_no_trial(tune):
    data = read_digits()
    pixels = {
        name: images.floats(CPU)[0][:, 0].numpy() for name, images in (("train", data.train), ("test", data.test))
    }
    scores = []
    for name, test in (("real", pixels["test"]), ("noise", np.random.default_rng(0).random(pixels["test"].shape))):
        labels = {"y_train": data.train.labels.numpy(), "y_test": data.test.labels.numpy()}
        np.savez(name, x_train=pixels["train"], x_test=test.astype(np.float32), **labels)
        assert tune("fgsm", "--set", f"data.name={name}.npz", trials=2, out=f"out/{name}.toml").status == 0
        scores.append([line["score"] for line in read_csv(f"out/{name}-trials/trials.csv")])
    assert scores[0] == scores[1]
    assert row_of("out/real.toml", "fgsm").row.tuned  # the file finds the data from its own folder


def test_winners_run_under_their_plain_names_and_nothing_is_repeated(tune):
    assert tune("fgsm,fgsm+qub-static", "--dry-run").out.count("train and score") == 6
    assert not Path("results").exists()
    assert tune("fgsm,fgsm+qub-static", figures=True).status == 0
    trials = read_csv("tuned-trials/trials.csv")
    runs = {run.spec.id: run for run in find_runs(Path("results"))}
    for name in ("fgsm", "fgsm+qub-static"):
        own = [runs[line["run"]] for line in trials if line["row"] == name]
        best = max(own, key=lambda run: run.score(run.requested()[-1]).accuracy)
        spec = row_of("tuned.toml", name)
        assert (spec.row.name, spec.row.changes, spec.seed) == (name, best.spec.row.changes, 0)
        assert (spec.row.tuned.budget.trials, spec.row.tuned.changed_since) == (3, [])
    assert row_of("tuned.toml", "fgsm+qub-decreasing").row.tuned.budget.protocol == "digits"
    assert Path("tuned-trials/fgsm.png").exists()
    written = Path("tuned.toml").read_text()
    assert "6 done, 0 to do" in tune("fgsm,fgsm+qub-static").err
    assert Path("tuned.toml").read_text() == written
    with pytest.raises(BadInput, match="tuned on seed 9973"):
        row_of("tuned.toml", "fgsm", "seeds=9973")
    assert "also has winners for fgsm+qub-static" in tune("fgsm").err
    assert "winners of more trials" in tune("fgsm*", trials=2).err
    assert "has other settings" in tune("fgsm*", "--set", "train.epochs=1").err
    assert "a protocol of yours" in tune("fgsm", out="small.toml").err
    assert Path("small.toml").read_text() == SMALL


def test_a_trial_that_dies_loses_and_is_not_repeated(tune):
    write(Path("mine.py"), PLUGIN.format(search=', search={"breaks": (False, True)}'))
    status, out, _ = tune("mine", "--plugin", "mine.py")
    assert (status, "1 trial failed" in out) == (0, True)
    search = tomllib.loads(Path("tuned.toml").read_text())["tuning"]["rows"]["mine"]
    assert [trial.get("status") for trial in search["trials"]] == [None, "failed", None]
    assert " done, 0 to do" in tune("mine", "--plugin", "mine.py").err
    assert " done, 1 to do" in tune("mine", "--plugin", "mine.py", "--redo").err


def test_a_cancelled_trial_runs_again_and_an_edited_method_is_refused(tune):
    write(Path("mine.py"), PLUGIN.format(search=""))
    tune("mine", "--plugin", "mine.py", trials=1)
    (run,) = find_runs(Path("results"))
    shutil.rmtree(run.path / "scores")
    run.fail("score", "job 7 ended without a result (CANCELLED)", is_lost_job=True)
    assert "0 done, 1 to do" in tune("mine", "--plugin", "mine.py", trials=1).err
    write(Path("mine.py"), PLUGIN.format(search="").replace("1.0", "0.1"))
    assert "add --redo" in tune("mine", "--plugin", "mine.py", trials=1).err


def test_the_tuned_file_notices_what_its_parent_says(tune):
    write(Path("small.toml"), f"tuned = false\n{SMALL}")
    tune("fgsm", trials=1)
    assert row_of("tuned.toml", "fgsm").row.tuned.changed_since == []
    assert row_of("tuned.toml", "n-fgsm").row.tuned is None
    write(Path("small.toml"), SMALL.replace("0.05", "0.1\ntrain.lr = 0.001"))
    spec = row_of("tuned.toml", "fgsm")
    assert (spec.recipe.train.lr, spec.row.tuned.changed_since) == (0.001, ["threat.eps", "train.lr"])


def test_a_row_whose_trials_all_die_has_no_winner(tune):
    write(Path("mine.py"), PLUGIN.format(search=""))
    status, _, err = tune("mine", "--plugin", "mine.py", "--set", "methods.mine.breaks=true", trials=1)
    assert (status, "Every trial of mine failed" in err, Path("tuned.toml").exists()) == (1, True, False)


@pytest.mark.parametrize(("left_by_search", "status", "winner"), [(1, "scored", 1), (1000, "masked", None)])
def test_a_trial_that_square_mostly_breaks_cannot_win(tune, left_by_search, status, winner):
    tune("fgsm", trials=1)
    (file,) = Path("results").glob("*/runs/*/scores/margin-*")
    score = Score.read(file)
    score.model_copy(update={"masking_test": score.masking_test.model_copy(update={"robust": left_by_search})}).write(
        file
    )
    assert ("No winner" in tune("fgsm", trials=1, figures=True).out) == (winner is None)
    tuned = row_of("tuned.toml", "fgsm").row.tuned
    assert (tuned.trials[0].status, tuned.winner, tuned.chosen["step_size"]) == (status, winner, 1)


@pytest.mark.parametrize(("eps", "epochs"), [(0.9, 2), (0.01, 4)])
def test_a_run_at_chance_stops_after_its_share_of_the_epochs(tmp_path, eps, epochs):
    settings = "train.epochs=4", "select.every=1", "select.stop_hopeless=0.5", f"threat.eps={eps}"
    (run,) = finished(tiny_plan(tmp_path, "fgsm", *settings))
    assert len(run.history()) == epochs


TUNED = """
extends = "digits"
[tuning]
command = "python -m bench.tune"
protocol = "digits"
data = "digits"
norm = "linf"
trials = 1
seed = 9
images = 10
recipe = { "threat.eps" = 0.2, "train.lr" = 0.05, "train.epochs" = 24 }
[tuning.rows.trades]
ranges = { "train.lr" = [0.1, 1], beta = [1, 9] }
winner = 1
trials = [{ settings = { "train.lr" = 0.7, beta = 2 }, score = 1, run = "a" }]
"""


@pytest.mark.parametrize(
    ("later", "rate", "beta", "changed"),
    [
        ("seeds=1", 0.7, 2, []),
        ("train.epochs=24\ntrain.threads=2", 0.7, 2, []),
        ("train.lr=0.01\nmethods.trades.beta=3", 0.01, 3, None),
        ("threat.eps=0.1", 0.7, 2, ["threat.eps"]),
        ("train.lr=0.05", 0.05, 2, ["train.lr"]),
        ("methods.trades.beta=3", 0.7, 3, ["beta"]),
        ("tuned=false", 0.05, 6, None),
        ("methods.trades.variant='table1'", 0.05, 6, None),
        ("threat.norm='l2'\nthreat.eps=1", 0.05, 6, None),
    ],
)
@pytest.mark.parametrize("in_file", [False, True])
def test_what_the_user_sets_later_goes_over_tuned_values(tmp_path, in_file, later, rate, beta, changed):
    tuned = write(tmp_path / "tuned.toml", TUNED)
    if in_file:
        spec = row_of(write(tmp_path / "later.toml", f'extends = "tuned.toml"\n{later}'), "trades")
    else:
        spec = row_of(tuned, "trades", *later.replace("'", "").splitlines())
    assert (spec.recipe.train.lr, spec.row.settings["beta"]) == (rate, beta)
    assert (spec.row.tuned and spec.row.tuned.changed_since) == changed


@pytest.mark.parametrize(("old", "new"), [("winner = 1", "winner = 2"), ("seed = 9", ""), ("beta = 2", "bta = 2")])
def test_a_damaged_tuning_is_refused(tmp_path, old, new):
    with pytest.raises(BadInput, match=r"the winner must|tuning.seed is missing|bta"):
        row_of(write(tmp_path / "tuned.toml", TUNED.replace(old, new)), "trades")
