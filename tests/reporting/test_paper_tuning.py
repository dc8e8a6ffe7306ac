"""A paper states how its rows were tuned, and its supplement has every trial."""

import json
import re
import zipfile
from pathlib import Path

import pytest

from bench.launch import launcher
from bench.planning.planner import make_plan
from bench.planning.protocol import load_protocol
from bench.planning.tuned import recipe_values
from bench.records.run_folder import find_runs
from tests.reporting.records import fabricate
from tests.support import in_this_process, read_csv, write

PLUGIN = """
from methods import Method, register

@register("mine", title="Mine", search={"weight": (0.5, 4.0)})
class Mine(Method):
    head_size: int = 32
    weight: float = 1.5

    def perturb(self, step):
        return step.images
"""
BASE = """
seeds = [0]
data.name = "digits"
model.name = "digits-cnn"
threat.eps = 0.2
eval = { size = 40, attacks = ["pgd10"] }
"""
RATE = {"train.lr": [0.01, 0.2]}
# Each row's ranges and its winner.
MINE = {"mine": (RATE | {"weight": [0.5, 4.0]}, {"train.lr": 0.031, "weight": 2.71})}
GAT = {"gat": (RATE, {"train.lr": 0.123})}
HEAD = 'plugins = ["mine.py"]\n[experiments.a]\ntitle = "A"\nprotocol = "tuned.toml"\n'


def inline(values):
    return "{ " + ", ".join(f'"{key}" = {json.dumps(value)}' for key, value in values.items()) + " }"


def tuned_protocol(name, rows, extends="base.toml", trials=3, images=100, more=""):
    """The second trial wins, and any later one has failed."""
    text = f'extends = "{extends}"\n[tuning]\ncommand = "python -m bench.tune --out {name}"\nprotocol = "base"\n'
    text += f'data = "digits"\nnorm = "linf"\ntrials = {trials}\nseed = 99\nimages = {images}\n{more}\n'
    text += f"recipe = {inline(recipe_values(load_protocol(extends).settings))}\n"
    for row, (ranges, chosen) in rows.items():
        first = inline({key: values[0] for key, values in ranges.items()})
        outcomes = [f"{first}, score = 10.0", f"{inline(chosen)}, score = 20.0"]
        outcomes += [f'{first}, status = "failed"'] * (trials - 2)
        listed = ", ".join(f'{{ settings = {each}, run = "{row}{n}" }}' for n, each in enumerate(outcomes, 1))
        text += f'[tuning.rows."{row}"]\nranges = {inline(ranges)}\nwinner = 2\ntrials = [{listed}]\n'
    write(Path(name), text)


def records(grid, *settings, protocol="tuned.toml"):
    fabricate(make_plan(protocol, grid, assignments=settings, plugins=[Path("mine.py")]))


def table(rows, name="t"):
    return f'[tables.{name}]\nrows = {rows.split(",")}\ncolumns = "pgd10"\n'


def generated(name):
    return Path("generated", name).read_text("utf-8")


@pytest.fixture
def paper(cli):
    write(Path("mine.py"), PLUGIN)
    write(Path("base.toml"), BASE)

    def build(items, head=HEAD):
        status, _, err = cli("paper", write(Path("paper.toml"), head + items))
        assert status == 0, err

    return build


def test_the_budget_the_ranges_and_the_rule_are_stated_and_the_values_stand_once(paper):
    tuned_protocol("tuned.toml", MINE | GAT, more="stop_share = 0.25")
    records("mine,gat")
    paper(table("mine,gat"))
    settings = generated("settings.tex")
    for fact in (
        "Every method is tuned with 3 trials, each judged on 100 images and run with seed 99",
        r"no better than chance after 25\% of the epochs",
        "the learning rate in {[}0.01, 0.2{]} and weight in {[}0.5, 4{]} for Mine.",
        "search on the logit margin",
        "A tuned method has its own learning rate",
        "for Mine we set head size to 32.",
    ):
        assert fact in settings
    assert re.findall(r"0\.031|2\.71|0\.123|1\.5", settings) == []
    assert [line for line in generated("tuning.tex").splitlines() if "{[}" in line] == [
        r"Mine & learning rate & {[}0.01, 0.2{]} & 0.031 \\",
        r" & weight & {[}0.5, 4{]} & 2.71 \\",
        r"GAT & learning rate & {[}0.01, 0.2{]} & 0.123 \\",
    ]
    assert "Every method is tuned with 3 trials." in generated("notes-t.tex")
    with zipfile.ZipFile("generated/supplement.zip") as archive:
        archive.extractall()
    trials = read_csv("supplement/tuning/trials.csv")
    assert [(line["run"], line["score"], line["winner"]) for line in trials[:3]] == [
        ("mine1", "10.0", "False"),
        ("mine2", "20.0", "True"),
        ("mine3", "", "False"),
    ]
    assert "records of 0 of those 6 runs" in Path("supplement/tuning/README.md").read_text()


def test_untuned_rows_and_other_budgets_are_told_apart(paper):
    tuned_protocol("first.toml", GAT | {"fgsm": GAT["gat"]})
    tuned_protocol("tuned.toml", MINE, extends="first.toml", trials=9, images=50)
    records("mine,gat,fgsm,no-at")
    paper(table("mine,gat,fgsm,no-at") + '[figures.f]\nkind = "curves"\nrows = ["gat", "no-at"]')
    notes = generated("notes-t.tex")
    assert "Unless marked, a method is tuned with 3 trials (judged on 100 images)." in notes
    assert "(a)~Tuned with 9 trials (judged on 50 images).\n(b)~Not tuned by our search." in notes
    assert re.findall(r"(?m)^([\w ]+)\\,\{\\scriptsize\((\w)\)", generated("tabular-t.tex")) == [
        ("Mine", "a"),
        ("No AT", "b"),
    ]
    assert "Not tuned by our search: No AT." in generated("figure-f.tex")
    assert r"{A: 9 trials (judged on 50 images)} & \multicolumn{2}{c}{A: 3 trials" in generated("tuning.tex")
    for fact in ("Mine is tuned with 9 trials", "Every other method is tuned with 3 trials", "No AT is not tuned"):
        assert fact in generated("settings.tex")


def test_values_that_are_carried_over_are_called_that(paper):
    tuned_protocol("tuned.toml", MINE | GAT)
    records("mine,mine@weight=1.5,gat")
    records("mine,gat", "threat.eps=0.3")
    items = '[experiments.b]\ntitle = "B"\nprotocol = "tuned.toml"\nset.threat.eps = 0.3\n'
    items += '[rows]\nplain = { title = "Plain", row = "mine@weight=1.5" }\n'
    items += table("plain,mine", "parts") + 'experiments = "a"\n' + table("mine,gat")
    items += '[figures.f]\nkind = "sweep"\nrows = "gat"\nkey = "threat.eps"\nvalues = [0.2, 0.3]\ncolumn = "pgd10"'
    paper(items)
    settings = generated("settings.tex")
    assert "without a new one, we set weight for Plain." in settings
    assert "Plain has weight set to 1.5." in settings
    assert r"we set the radius $\epsilon$ for all methods." in settings.partition("{B.}")[2]
    assert r"The sweep of the radius $\epsilon$ carries the tuned values over" in settings
    assert "B: Every method is tuned with 3 trials under other settings." in generated("notes-t.tex")
    chosen = generated("tuning.tex")
    assert (chosen.count("2.71"), "Plain" in chosen, "values (A)." in chosen) == (1, False, True)


def test_a_tuned_row_is_not_said_to_have_the_defaults_of_its_untuned_sibling(paper):
    tuned_protocol("tuned.toml", MINE)
    records("mine,mine+qub-static")
    paper(table("mine,mine+qub-static"))
    assert "for Mine we set head size to 32." in generated("settings.tex")
    assert "for Mine + QUB-static we set head size to 32 and weight to 1.5." in generated("settings.tex")


def test_runs_that_a_tuned_protocol_launched_are_not_tuned_in_an_experiment_without_it(paper):
    tuned_protocol("tuned.toml", {"mine": ({"weight": [0.5, 4.0]}, {"weight": 1.5})})
    records("mine")
    paper(table("mine"))
    assert Path("generated/tuning.tex").exists()
    paper(table("mine"), head=HEAD + "set.tuned = false\n")
    assert not Path("generated/tuning.tex").exists()
    assert "tuned" not in generated("settings.tex") + generated("notes-t.tex")


def test_the_seed_of_the_trials_is_never_reported(paper, cli):
    tuned_protocol("tuned.toml", MINE)
    status, _, err = cli("paper", write(Path("paper.toml"), "seeds = [0, 99]\n" + HEAD + table("mine")))
    assert (status, "was tuned on seed 99" in err) == (2, True)


def test_the_supplement_has_real_trials_and_rebuilds_the_same_files(paper, cli, monkeypatch):
    monkeypatch.setattr(launcher, "run_locally", in_this_process)
    write(
        Path("base.toml"),
        BASE + "data.train_size = 64\ntrain = { epochs = 1, batch_size = 32, crop_padding = 0 }\nselect.size = 8\n",
    )
    flags = "--protocol base.toml --plugin mine.py --grid mine --trials 2 --images 2 --launcher local --out tuned.toml"
    status, _, err = cli("tune", *flags.split())
    assert status == 0, err
    trials = {run.spec.id: run for run in find_runs(Path("results"))}
    records("mine")
    paper(table("mine"))
    built = {file.name: file.read_bytes() for file in Path("generated").iterdir() if file.suffix != ".zip"}

    zipfile.ZipFile("generated/supplement.zip").extractall()
    copies = {run.spec.id: run for run in find_runs(Path("supplement/tuning"))}
    assert copies.keys() == trials.keys() == {line["run"] for line in read_csv("supplement/tuning/trials.csv")}
    for key, run in trials.items():
        assert copies[key].training() == run.training()
        assert [*map(copies[key].score, run.requested())] == [*map(run.score, run.requested())]
    assert not list(Path("supplement").rglob("*.safetensors"))
    monkeypatch.chdir("supplement")
    assert "--protocol tuned.toml" in Path("retrain.sh").read_text()
    assert cli("paper", "paper.toml").status == 0
    assert {name: Path("generated", name).read_bytes() for name in built} == built
