"""Sweeps over keys that all rows share, and the data frames that they are read through."""

import pytest

from bench import api
from bench.core.errors import BadInput
from bench.planning.grid import GROUPS
from bench.records.run_folder import find_runs
from tests.reporting.records import fabricate
from tests.support import TINY_FLAGS, fingerprint, finished, read_csv, tiny_plan, write

NET = """
from torch import nn

def net(num_classes):
    return nn.Sequential(nn.Flatten(), nn.Linear(64, {width}), nn.ReLU(), nn.Linear({width}, num_classes))
"""


@pytest.mark.slow
def test_one_launch_sweeps_radii_models_and_a_method_s_setting(cli, tmp_path):
    write(tmp_path / "net.py", NET.format(width=8))
    sweeps = "threat.eps=0.1,16/255", "model.name=digits-cnn,net.py:net", "eval.eps=0.1,0.3", "methods.n-fgsm.noise=1"
    arguments = "--grid", "n-fgsm", *TINY_FLAGS, *(word for sweep in sweeps for word in ("--sweep", sweep))
    status, _, err = cli("run", *arguments, "--workers", 1)
    assert status == 0, err
    assert "[4/4] n-fgsm@noise=1 seed 0, model.name = " in err
    assert cli("run", *arguments).err.count("1 done, 0 to do") == 4

    runs = api.runs().set_index(["threat.eps", "model.name"])
    assert sorted(runs.index) == [(eps, name) for eps in (16 / 255, 0.1) for name in ("digits-cnn", "net.py:net")]
    settings = "threat.eps=0.1", "model.name=net.py:net", "methods.n-fgsm.noise=1"
    finished(tiny_plan("alone", "n-fgsm", *settings, "eval.eps=0.3"))
    (alone,) = finished(tiny_plan("alone", "n-fgsm", *settings))
    (swept,) = [run for run in find_runs(tmp_path / "results") if run.spec.id == alone.spec.id]
    assert fingerprint(swept) == fingerprint(alone)
    line = runs.loc[0.1, "net.py:net"]
    accuracies = {m.eps: alone.score(m).accuracy for m in alone.requested() if m.name == "pgd10"}
    assert (line["pgd10"], line["pgd10_eps0.3"]) == (accuracies[0.1], accuracies[0.3])
    assert (line["row"], line["seed"], line["methods.n-fgsm.noise"]) == ("n-fgsm@noise=1", 0, 1)
    assert line["train_seconds"] == swept.training().train_seconds

    history = api.histories().query("`threat.eps` == 0.1 and `model.name` == 'net.py:net'")
    assert history.loss.tolist() == [epoch.loss for epoch in alone.training().history]
    assert history.fgsm.isna().tolist() == [False, True, False]

    apart = "model.name = net.py:net, threat.eps = 16/255"
    assert f"({apart}): 1 done" in cli("status").out
    listed = [line.partition(".md)")[2] for line in (tmp_path / "results" / "index.md").read_text().splitlines()[4:]]
    assert len(set(listed)) == len(listed) == 8
    assert sum(apart in line for line in listed) == 2
    assert read_csv(swept.experiment_dir / "leaderboard-eps0.3.csv")[0]["eval.eps"] == "0.3"
    assert "threat.eps = 0.1) Clean" in cli("report", "--paper", swept.experiment_dir.name).out


def test_tables_that_differ_in_a_model_s_code_say_so(cli, tmp_path):
    for width in (8, 9):
        write(tmp_path / "net.py", NET.format(width=width))
        fabricate(tiny_plan("results", "n-fgsm", "model.name=net.py:net"))
    assert cli("status").out.count("of the model's code or starting weights)") == 2


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--sweep", "threat.epsilon=0.1,0.2"], "did you mean 'threat.eps'"),
        (["--sweep", "threat.eps=0.1,8"], '"8/255"'),
        (["--sweep", "seeds=0,1"], "--seeds"),
        (["--sweep", "execution.graphs=true,false"], "cannot be swept"),
        (["--sweep", "model.name=digits-cnn,resnet19"], "resnet19"),
        (["--sweep", "data.train_size=" + ",".join(map(str, range(1, 300)))], "over the limit"),
        (["--set", "eval.eps=8/255,16/255"], "--sweep"),
        (["--sweep", "threat.eps=0.1,0.2", "--debug"], "one experiment"),
    ],
)
def test_a_bad_sweep_starts_nothing(cli, tmp_path, arguments, message):
    status, _, err = cli("run", "--grid", "n-fgsm", *TINY_FLAGS, *arguments)
    assert (status, message in err) == (2, True), err
    assert not (tmp_path / "results").exists()


def test_a_tuned_row_takes_the_name_that_the_protocol_gives_it(tmp_path):
    finished(tiny_plan("results", "n-fgsm,n-fgsm@noise=1", "seeds=0,1"))
    before = api.leaderboards().popitem()[1]
    tuned = write(tmp_path / "digits.toml", 'extends = "digits"\nmethods.n-fgsm.noise = 1')
    finished(tiny_plan("results", "n-fgsm", protocol=tuned))
    after = api.leaderboards().popitem()[1]
    assert after.title.to_dict() == {"n-fgsm": "N-FGSM", "n-fgsm@noise=2": "N-FGSM (noise=2)"}
    assert after.train_seconds["n-fgsm"] == before.train_seconds["n-fgsm@noise=1"]
    assert after.seeds.tolist() == [2, 2]


def test_logged_values_never_hide_the_history_s_own(tmp_path):
    source = "from methods import register\nfrom methods.n_fgsm import NFGSM\n@register('mine')\nclass Mine(NFGSM):\n"
    source += "    def perturb(self, step):\n        step.log(loss=7, seed=8, size=9)\n        return step.images\n"
    finished(tiny_plan("results", "mine", plugins=[write(tmp_path / "mine.py", source)]))
    line = api.histories().iloc[0]
    assert (line["logged.loss"], line["logged.seed"], line["size"], line["seed"]) == (7, 8, 9, 0)


def test_the_groups_of_rows(tmp_path):
    rows = {grid: [spec.row for spec in tiny_plan(tmp_path, grid).specs] for grid in GROUPS}
    assert (len(rows["table1"]), len(rows["plain"])) == (31, 28)
    assert rows["plain"] == [row for row in rows["all"] if row.base is None]
    assert rows["single-step"] == [row for row in rows["all"] if row.steps == 1]


@pytest.mark.parametrize(
    ("grid", "names"),
    [
        ("n-fgsm*,!*decreasing", ["n-fgsm", "n-fgsm+qub-static"]),
        ("n-fgsm*@noise=1, ! plain,gat", ["n-fgsm+qub-static@noise=1", "n-fgsm+qub-decreasing@noise=1", "gat"]),
        ("pgd-at,n-fgsm,!single-step", ["pgd-at"]),
    ],
)
def test_rows_can_be_left_out(tmp_path, grid, names):
    assert sorted(spec.row.name for spec in tiny_plan(tmp_path, grid).specs) == sorted(names)


@pytest.mark.parametrize(
    ("grid", "message"),
    [
        ("!gat,all", "put it after its rows"),
        ("all,!n-fgms", "n-fgsm"),
        ("all,!gat@weight=1", "left out by name"),
        ("gat,!gat", "the grid is empty"),
    ],
)
def test_a_mistake_in_leaving_out_is_refused(tmp_path, grid, message):
    with pytest.raises(BadInput, match=message):
        tiny_plan(tmp_path, grid)


def test_the_list_has_every_method_with_its_cost(cli):
    status, out, _ = cli("run", "--list")
    lines = {line.split()[0]: " ".join(line.split()) for line in out.splitlines() if "linf" in line}
    assert (status, len(lines)) == (0, 28)
    assert lines["n-fgsm"].endswith(
        "de Jorge et al., NeurIPS 2022 linf 5 8 noise=2 step_size=1 attack_mode=train qub_anchor=clean"
    )
    assert " linf, l2 30 - " in lines["trades"]


def test_our_own_defaults_give_no_warning(cli):
    assert "warning" not in cli("run", "--protocol", "digits", "--grid", "all", "--dry-run").err
