"""train.budget gives each row the most epochs that it pays for, by the count that its record will hold."""

import pytest

from bench.core.errors import BadInput
from bench.launch import launcher
from bench.launch.prepare import prepare
from bench.planning import budget
from bench.planning.planner import make_plan
from bench.records.run_folder import find_runs
from tests.support import TINY, finished, in_this_process, read_csv, write

SMALL = [*(setting for setting in TINY if "epochs" not in setting), "data.train_size=150", "eval.attacks=none"]
FLAGS = ("--protocol", "digits", "--no-figures", *(word for setting in SMALL for word in ("--set", setting)))
PLUGIN = """
import torch
from methods import Method, register

@register("mine", qub=False)
class Mine(Method):
    def prepare(self, setup):
        {prepare}

    def perturb(self, step):
        images = step.images
        {perturb}
        for _ in range({steps}):
            images = step.project(images + step.eps * step.input_gradient(images, "eval").sign())
        return images
"""
GENERATOR = (
    "self.net = torch.nn.Sequential(torch.nn.Conv2d(1, 999, 3, padding=1), torch.nn.Conv2d(999, 1, 1))"
    ".requires_grad_(False)"
)


def plan_of(tmp_path, grid, *settings, protocol="digits", **options):
    return make_plan(protocol, grid, assignments=[*SMALL, *settings], results=tmp_path / "results", **options)


def plugin(tmp_path, steps="1", prepare="pass", perturb="pass"):
    return [write(tmp_path / "mine.py", PLUGIN.format(steps=steps, prepare=prepare, perturb=perturb))]


def lengths(plan):
    return {spec.row.name: spec.recipe.train.epochs for spec in plan.rows}


def spent(run):
    return run.training().cost * run.spec.recipe.train.epochs


def test_each_row_gets_the_epochs_that_its_cost_allows(tmp_path):
    """A pass costs 3 to train on, 2 for each step of an attack, and 3 for QUB's clean images."""
    grid = "no-at,n-fgsm,n-fgsm+qub-decreasing,free-at@variant=table1,pgd-at-awp@steps=1@awp_warmup=4"
    assert lengths(plan_of(tmp_path, grid, "train.budget=60")) == {
        "no-at": 20,
        "n-fgsm": 12,
        "n-fgsm+qub-decreasing": 7,
        "free-at@variant=table1": 16,  # whole passes of 8 replays
        "pgd-at-awp@awp_warmup=4@steps=1": 8,  # 4 epochs at 6, and then 4 at 9
    }


def test_the_recorded_cost_is_within_an_epoch_of_the_budget(tmp_path):
    plan = plan_of(tmp_path, "n-fgsm+qub-static,free-at,liet@refresh_period=2,fgsm-uap,fgsm-pgi", "train.budget=40")
    runs = finished(plan)
    assert len({run.path.parent for run in runs}) == 1
    for run in runs:
        # Free-AT can end only between batches, of which there are three here.
        step = 3 * 8 * 64 / 150 if run.spec.row.method == "free-at" else run.training().cost
        assert 40 - step < spent(run) <= 40 + 1e-9, run.spec.label


@pytest.mark.parametrize(
    "code",
    [
        {"steps": "1 + 4 * step.epoch // step.epochs"},
        {"steps": "5 if step.epoch == 0 else 0"},
        {"steps": "4 * (step.epoch % 3 == 2)"},
        {"steps": "3 * (step.batch_index % 2)"},
        {"prepare": GENERATOR, "perturb": "images = step.project(images + self.net(images))"},
        {"prepare": "self.teacher = setup.own_result().requires_grad_(False)", "perturb": "self.teacher(images)"},
        {"perturb": "step.log(mean=images.mean().item())"},
    ],
    ids=["rising", "heavy-start", "every-third-epoch", "alternate-batches", "own-network", "teacher", "reads-values"],
)
def test_a_cost_that_varies_is_counted_as_training_counts_it(tmp_path, code):
    options = {"plugins": plugin(tmp_path, **code)}
    (run,) = finished(plan_of(tmp_path, "mine", "data.train_size=128", "train.budget=40", **options))
    one_more = f"train.epochs={run.spec.row.budget_epochs + 1}"
    (longer,) = finished(plan_of(tmp_path, "mine", "data.train_size=128", one_more, **options))
    assert spent(run) <= 40 + 1e-9 < spent(longer)


def test_the_id_holds_the_budget_and_not_the_count(tmp_path, monkeypatch):
    counted = plan_of(tmp_path, "n-fgsm", "train.budget=20").specs[0]
    monkeypatch.setattr(budget, "_counted_epochs", lambda *_: 99)
    elsewhere = plan_of(tmp_path, "n-fgsm", "train.budget=20").specs[0]
    assert (counted.row.budget_epochs, elsewhere.row.budget_epochs) == (4, 99)
    assert counted.id == elsewhere.id != plan_of(tmp_path, "n-fgsm", "train.budget=21").specs[0].id


def test_nothing_is_counted_without_a_budget_or_for_a_stored_row(tmp_path, monkeypatch):
    prepare(plan_of(tmp_path, "n-fgsm", "train.budget=20"), redo=False)
    monkeypatch.setattr(budget, "PassCounter", None)
    assert lengths(plan_of(tmp_path, "n-fgsm", "train.epochs=2")) == {"n-fgsm": 2}
    assert lengths(plan_of(tmp_path, "n-fgsm", "train.budget=20", "seeds=1,0")) == {"n-fgsm": 4}


def test_an_edit_is_counted_again(tmp_path):
    finished(plan_of(tmp_path, "mine", "train.budget=14", plugins=plugin(tmp_path, steps=2)))
    plan = plan_of(tmp_path, "mine", "train.budget=14", plugins=plugin(tmp_path, steps=0))
    prepare(plan, redo=True)
    assert plan.folder(plan.specs[0]).spec.recipe.train.epochs == 4


def test_the_budget_wins_over_a_files_epochs_unless_a_row_opts_out(tmp_path):
    protocol = write(tmp_path / "equal.toml", 'extends = "digits"\ntrain.budget = 20\nmethods.n-fgsm.train.epochs = 9')
    plan = plan_of(tmp_path, "n-fgsm,n-fgsm@train.budget=none,fgsm@train.budget=none@train.epochs=2", protocol=protocol)
    assert list(lengths(plan).values()) == [4, 9, 2]
    assert "train.epochs" not in plan.specs[0].row.changes


def test_a_sweep_gives_rows_of_one_table(tmp_path):
    plan = plan_of(tmp_path, "n-fgsm", sweeps=["train.budget=10,20"])
    assert lengths(plan) == {"n-fgsm@train.budget=10": 2, "n-fgsm@train.budget=20": 4}


def test_warnings_are_about_the_length_that_the_budget_gave(tmp_path):
    (spec,) = plan_of(tmp_path, "n-fgsm+qub-decreasing", "train.budget=10").specs
    assert "single pass" in spec.row.caveat


@pytest.mark.parametrize(
    ("grid", "settings", "message"),
    [
        ("n-fgsm", ["train.budget=4"], "does not take n-fgsm once through the data, which costs 5: raise it to 5"),
        ("free-at", ["train.budget=20"], "raise it to 24"),
        ("n-fgsm", ["train.budget=20", "train.epochs=3"], "train.epochs has no effect with train.budget"),
        ("n-fgsm@train.epochs=3", ["train.budget=20"], "train.epochs has no effect with train.budget"),
        ("n-fgsm", ["train.budget=0"], "greater than or equal to 1"),
    ],
)
def test_refusals(tmp_path, grid, settings, message):
    with pytest.raises(BadInput, match=message):
        plan_of(tmp_path, grid, *settings)


@pytest.mark.parametrize(
    ("code", "message"),
    [
        ({"steps": '3 * bool((step.logits(images, "eval").argmax(1) == step.labels).any())'}, "network's answers"),
        ({"perturb": 'step.weights()["layer4.weight"]'}, "cannot be counted.*KeyError.*line 12 of mine.py"),
    ],
)
def test_a_method_that_cannot_be_counted_in_advance_is_refused(tmp_path, code, message):
    with pytest.raises(BadInput, match=f"{message}.*mine@train.budget=none@train.epochs="):
        plan_of(tmp_path, "mine", "train.budget=40", plugins=plugin(tmp_path, **code))


def test_tables_and_papers_say_that_the_lengths_came_from_a_budget(tmp_path, cli, monkeypatch):
    monkeypatch.setattr(launcher, "run_locally", in_this_process)
    settings = "train.budget=20", "eval.attacks=pgd10"
    flags = [word for setting in settings for word in ("--set", setting)]
    result = cli("run", *FLAGS, "--grid", "n-fgsm,n-fgsm+qub-static", *flags)
    assert "Epochs within train.budget: n-fgsm 4, n-fgsm+qub-static 2." in result.err
    (folder,) = {run.experiment_dir for run in find_runs(tmp_path / "results")}
    assert {row["row"]: float(row["cost"]) for row in read_csv(folder / "leaderboard.csv")} == {
        "n-fgsm": 20,
        "n-fgsm+qub-static": 16,
    }
    first_page = (folder / "leaderboard.md").read_text()
    assert "a budget of 20 forward-equivalent passes per image" in first_page
    assert "Its 2 epochs took 80% of the budget." in first_page
    assert "24 epochs" not in "".join(page.read_text() for page in folder.glob("*.md"))

    values = dict(setting.split("=") for setting in (*SMALL, *settings))
    lines = "\n".join(f'{key} = "{value}"' for key, value in values.items())
    experiment = f'[experiments.main]\nprotocol = "digits"\n[experiments.main.set]\n{lines}'
    write(
        tmp_path / "paper.toml", f'{experiment}\n[tables.main]\nrows = ["n-fgsm*", "!*decreasing"]\ncolumns = ["cost"]'
    )
    built = cli("paper", "paper.toml")
    assert built.status == 0, built.err
    paper = "".join(file.read_text() for file in (tmp_path / "generated").glob("*.tex"))
    assert "a budget of 20 forward-equivalent passes per image" in paper
    assert "4 for N-FGSM; 2 for N-FGSM + QUB-static" in paper
    assert "per image over the whole run" in paper


def test_every_trial_of_a_tuning_has_the_budget(tmp_path, cli, monkeypatch):
    monkeypatch.setattr(launcher, "run_locally", in_this_process)
    search = "--set", "search.methods.pgd-at.steps=1,2,3", "--set", "methods.pgd-at.step_size=1"
    tune = "--grid", "pgd-at", "--trials", 2, "--images", 10, "--out", "tuned.toml", "--set", "train.budget=24"
    result = cli("tune", *FLAGS, *search, *tune)
    assert result.status == 0, result.err
    runs = find_runs(tmp_path / "results")
    assert {run.spec.row.steps: run.spec.row.budget_epochs for run in runs} == {10: 1, 1: 4}
    (winner,) = make_plan("tuned.toml", "pgd-at").specs
    assert winner.row.budget_epochs == {10: 1, 1: 4}[winner.row.steps]
    assert not winner.row.tuned.changed_since
