"""`bench.paper` on made-up records with known outcomes."""

import json
import re
import shlex
import shutil
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch
from scipy import stats

from bench.core.config import Model
from bench.models.zoo import build_model
from bench.planning.planner import make_plan
from bench.records.run_folder import RunFolder, find_runs
from bench.records.specs import Row
from tests.reporting.records import fabricate
from tests.support import read_csv, write

PLUGIN = """
from methods import register
from methods.n_fgsm import NFGSM

@register("mine", title="Mine")
class Mine(NFGSM):
    pass
"""
COMMON = """
plugins = ["mine.py"]
seeds = [0, 1, 2]

[experiments.small]
protocol = "digits"
set = { tuned = false, eval.size = 100 }

[experiments.large]
title = "Large & 100%"
protocol = "digits"
set = { tuned = false, eval.size = 100, threat.eps = 0.3 }

[rows]
ours = { title = "Ours_1", row = "mine", tuned.large = "mine@noise=1" }
"""
MAIN = """
[tables.main]
rows = ["ours", "gat"]
columns = ["sa", "aa", "time", "cost"]
"""
SCORES = {"gat": [40, 44, 51], "mine": [43, 45, 55], "mine@noise=1": [20, 21, 25], "mine@noise=0": [1, 2, 9]}


def records(grid, *settings, **options):
    assignments = ["tuned=false", "eval.size=100", "seeds=0,1,2", *settings]
    plan = make_plan("digits", grid, assignments=assignments, plugins=[Path("mine.py")])
    options.setdefault("percent", lambda spec, _: SCORES[spec.row.name][spec.seed % 3])
    return fabricate(plan, **options)


@pytest.fixture
def paper(cli, tmp_path):
    write(tmp_path / "mine.py", PLUGIN)

    def build(items, *flags, common=COMMON):
        return cli("paper", write(tmp_path / "paper.toml", common + items), *flags)

    return build


@pytest.fixture
def recorded(paper):
    records("gat,mine,mine@noise=0")
    records("gat,mine,mine@noise=1", "threat.eps=0.3")


def generated(name):
    return Path("generated", name).read_text("utf-8")


@pytest.mark.usefixtures("recorded")
def test_the_main_table_has_one_row_for_a_method_that_is_tuned_twice(paper):
    # Neither another seed nor a later, smaller launch may reach the paper.
    records("gat", "seeds=3", "eval.size=10")
    status, _, err = paper(MAIN)
    assert status == 0, err
    lines = generated("tabular-main.tex").splitlines()
    assert (lines[0], lines[-1]) == (r"\begin{tabular}{lrrrrrrr}", r"\end{tabular}%")
    assert r"\multicolumn{3}{c}{Large \& 100\%}" in lines[2]
    best, small, large = r"\textbf{47.67 $\pm$ 6.43}", r"45.00 $\pm$ 5.57", r"22.00 $\pm$ 2.65"
    assert lines[6] == rf"Ours\_1 & {best} & {best} & 10.0 & {large} & {large} & 10.0 & 5 \\"
    assert lines[7].startswith(f"GAT & {small} & ")
    assert r"\label{tab:main}" in generated("table-main.tex")
    settings = generated("settings.tex")
    assert r"Ours\_1 has noise set to 1." in settings
    assert settings.count("Training takes 24 epochs") == 1
    assert "PGD20" not in settings


@pytest.mark.usefixtures("recorded")
@pytest.mark.parametrize(("correction", "level"), [("none", 0.95), ("bonferroni", 1 - 0.05 / 4)])
def test_paired_differences_are_scipy_s(paper, correction, level):
    items = '[tables.gain]\nrows = ["ours"]\nbaseline = "gat"\ndifferences = ["sa", "aa"]\n'
    assert paper(f'{items}correction = "{correction}"').status == 0
    line = read_csv("generated/table-gain.csv")[0]
    expected = stats.ttest_rel(SCORES["mine"], SCORES["gat"]).confidence_interval(level)
    assert (float(line["low"]), float(line["high"])) == pytest.approx(tuple(expected))
    assert ("corrected for 4 comparisons" in generated("notes-gain.tex")) == (correction != "none")


@pytest.mark.usefixtures("recorded")
def test_rows_can_be_left_out_of_a_pattern(paper):
    status, _, err = paper('[tables.main]\nexperiments = "small"\nrows = ["mine*", "gat", "!*qub*"]\ncolumns = "aa"')
    assert status == 0, err
    assert [line["row"] for line in read_csv("generated/table-main.csv")] == ["mine", "gat"]


@pytest.mark.usefixtures("recorded")
def test_ticks_are_read_from_the_records(paper):
    items = '[tables.parts]\nexperiments = "small"\nrows = ["ours@noise=0", "ours"]\ncolumns = "aa"\n'
    status, out, _ = paper(items + 'ticks = { Noise = "noise", QUB = "qub", Train = "attack_mode=train" }')
    assert status == 0
    assert [line.count("✓") for line in out.splitlines() if line.startswith("Ours_1")] == [1, 2]
    assert "did you mean 'noise'" in paper(items + 'ticks = { Noise = "nois" }').err


@pytest.mark.usefixtures("recorded")
def test_a_run_has_the_default_of_a_setting_that_its_method_gained_later(paper):
    for file in Path("results").glob("*/runs/mine-*/spec.json"):
        spec = json.loads(file.read_bytes())
        del spec["row"]["settings"]["qub_anchor"]
        file.write_text(json.dumps(spec))
    items = '[tables.parts]\nexperiments = "small"\nrows = ["ours@noise=0", "ours"]\ncolumns = "aa"\n'
    out = paper(items + 'ticks = { Clean = "qub_anchor=clean" }').out
    assert [line.count("✓") for line in out.splitlines() if line.startswith("Ours_1")] == [1, 1]


@pytest.mark.usefixtures("recorded")
def test_figures_draw_the_records(paper):
    curves = [(10, 30, 40), (20, 40, 1), (30, 35)]
    records("gat", probes=lambda spec: curves[spec.seed])
    items = """
    [figures.band]
    kind = "curves"
    rows = ["gat"]
    [figures.radius]
    kind = "sweep"
    rows = ["gat", "mine"]
    key = "threat.eps"
    values = [0.3, 0.2]
    column = "aa"
    [figures.noise]
    kind = "sweep"
    rows = ["gat", "ours"]
    key = "methods.mine.noise"
    values = [0, 2]
    column = "aa"
    """
    status, _, err = paper(items)
    assert status == 0, err
    band = [(float(line["mean"]), float(line["sd"])) for line in read_csv("generated/figure-band.csv")]
    assert band == [(20, 10), (35, 5)]
    assert "GAT: 1 of 3 overfit catastrophically, at epoch 3." in err
    drawn = {(line["row"], line["x"]): float(line["mean"]) for line in read_csv("generated/figure-noise.csv")}
    assert drawn == {("gat", "0"): 45, ("gat", "2"): 45, ("ours", "0"): 4, ("ours", "2"): np.mean(SCORES["mine"])}
    figure = Path("generated/figure-radius.pdf").read_bytes()
    assert (b"/Subtype /Image" in figure, b"/Type3" in figure, b"[ 0 0 234 " in figure) == (False, False, True)


def test_the_latex_has_none_of_the_harness_s_own_terms(paper):
    records("gat,mine", "eval.attacks=pgd3", probes=lambda _: (30, 45, 2, 0))
    assert paper('[tables.main]\nexperiments = "small"\nrows = ["ours", "gat"]\ncolumns = ["pgd3", "time"]').status == 0
    text = generated("table-main.tex") + generated("settings.tex")
    assert ("overfit catastrophically" in text, "Warning: PGD3" in text, "checked every" in text) == (True, True, True)
    assert re.findall(r"(?i)\b(?:alarm|probe|rows?\b|collaps|surviv)", text) == []


def test_missing_runs_give_commands_that_do_just_those(paper, cli):
    records("gat,mine")
    records("gat", "threat.eps=0.3", "seeds=0,1")
    status, out, _ = paper(MAIN)
    assert (status, Path("generated").exists()) == (1, False)
    (command,) = out.splitlines()
    todo = cli("run", *shlex.split(command)[3:], "--dry-run").out.splitlines()
    assert sorted(line.partition(":")[0] for line in todo if "train" in line) == [
        "gat seed 2",
        *(f"mine@noise=1 seed {seed}" for seed in range(3)),
    ]
    assert paper(MAIN, "--draft").status == 0
    assert "missing" in generated("tabular-main.tex")
    assert "Only 2 of 3 seeds." in generated("notes-main.tex")
    assert not Path("generated/supplement.zip").exists()


@pytest.mark.usefixtures("recorded")
def test_numbers_of_earlier_code_are_not_published(paper):
    write(Path("mine.py"), PLUGIN.replace("pass", "steps = 2"))
    status, out, err = paper(MAIN)
    assert (status, out.count("--redo"), "has changed" in err) == (1, 2, True)


@pytest.mark.usefixtures("recorded")
def test_times_from_different_devices_are_not_set_side_by_side(paper):
    records("gat", device=lambda _: "V100")
    status, out, _ = paper(MAIN)
    assert (status, out.startswith("python -m bench.speed --protocol digits --plugin mine.py --grid mine,gat ")) == (
        1,
        True,
    )


@pytest.mark.usefixtures("recorded")
def test_a_supplement_that_would_name_its_author_is_refused(paper):
    assert paper(MAIN, common='private = ["Lovelace"]' + COMMON).status == 0
    with zipfile.ZipFile("generated/supplement.zip") as archive:
        assert not any(b"Lovelace" in archive.read(name) for name in archive.namelist())
        assert sum(name.endswith("spec.json") for name in archive.namelist()) == 12
    write(Path("mine.py"), "# for the lovelace lab\n" + PLUGIN)
    status, _, err = paper(MAIN, common='private = ["Lovelace"]' + COMMON)
    assert (status, "mine.py, line 1" in err, Path("generated/supplement.zip").exists()) == (2, True, False)


@pytest.mark.usefixtures("recorded")
@pytest.mark.parametrize(
    ("items", "message"),
    [
        ("", "no table and no figure"),
        (MAIN.replace("columns", "colums"), "did you mean 'columns'"),
        (MAIN.replace('"gat"', '"gatt"'), "did you mean 'gat'"),
        (MAIN.replace('"time"', '"tim"'), "may also be time"),
        (MAIN + 'experiments = ["smal"]', "did you mean 'small'"),
        (MAIN + 'baseline = "gat"', "give both"),
        (MAIN.replace("[tables.main]", '[tables."../x"]'), "cannot name a file"),
        (MAIN.replace("[tables.main]", "[tables]"), "must be a section"),
        (MAIN.replace('"gat"', '"external:theirs"'), "--add-to"),
        (MAIN + '[rows.gat]\ntitle = "Ours_1"', "give each a title of its own"),
        (MAIN.replace('"aa"', '"pgd20"') + '[headings]\npgd20 = "AA"', "cannot be headed AA"),
        ('[figures.f]\nkind = "curve"\nrows = "gat"', "did you mean 'curves'"),
        ('[figures.f]\nkind = "time"\nrows = "gat"', "has no column"),
        ('[figures.f]\nkind = "curves"\nrows = "all"', "choose up to 8"),
        ('[figures.f]\nkind = "curves"\nrows = "gat"\nvalue = "los"', "did you mean 'loss'"),
        (
            '[figures.f]\nkind = "sweep"\nrows = "gat"\ncolumn = "aa"\nkey = "methods.mine.noise"\nvalues = [1, 2]',
            "none",
        ),
    ],
)
def test_mistakes_are_named(paper, items, message):
    status, _, err = paper(items)
    assert (status, message in err) == (2, True), err


def test_a_column_with_fewer_images_says_so(paper):
    records("gat,mine", "eval.aa_size=20")
    common = COMMON.replace("eval.size = 100 }", "eval.size = 100, eval.aa_size = 20 }")
    assert "AA is on the first 20 of the 100 images." in paper(MAIN + 'experiments = "small"', common=common).out


def own_data(folder, seed):
    x, y = np.random.default_rng(seed).integers(256, size=(300, 8, 8, 1), dtype=np.uint8), np.arange(300) % 10
    Path(folder).mkdir()
    np.savez(f"{folder}/data.npz", x_train=x, y_train=y, x_test=x, y_test=y)
    return f"data.name={folder}/data.npz"


def test_data_files_of_one_name_are_told_apart_here_and_in_the_supplement(paper, cli, monkeypatch):
    common = "seeds = [0, 1, 2]\n"
    for name in ("clean", "noisy"):
        common += f'[experiments.{name}]\ntitle = "{name}"\nprotocol = "digits"\n'
        common += f'set = {{ eval.size = 100, data.name = "{name}/data.npz" }}\n'
    items = '[tables.main]\nrows = "gat"\ncolumns = "sa"'
    clean, noisy = own_data("clean", 0), own_data("noisy", 1)
    records("gat", clean, percent=lambda *_: 81)
    status, out, _ = paper(items, common=common)
    assert (status, "noisy/data.npz" in out) == (1, True)
    records("gat", noisy, percent=lambda *_: 31)
    assert paper(items, common=common).status == 0
    built = generated("table-main.csv")
    assert [line["mean"] for line in read_csv("generated/table-main.csv")] == ["81.0", "31.0"]

    zipfile.ZipFile("generated/supplement.zip").extractall("elsewhere")
    monkeypatch.chdir("elsewhere/supplement")
    assert (cli("paper", "paper.toml").status, generated("table-main.csv")) == (0, built)
    Path("results/paper-tables.json").unlink()
    assert "differ only in the content" in cli("paper", "paper.toml").err


@pytest.mark.usefixtures("recorded")
def test_an_external_checkpoint_is_paired_with_every_seed(paper):
    run = next(run for run in find_runs(Path("results/digits")) if run.spec.label == "gat seed 1")
    row = Row(name="external:theirs", title="Theirs", method="external:theirs", objective="plain", order=(9, 0))
    theirs = RunFolder(Path(shutil.copytree(run.path, run.path.with_name("theirs"))))
    run.spec.model_copy(update={"row": row, "seed": 0, "external": "abc"}).write(theirs.spec_file)
    theirs.training_file.unlink()
    items = '[tables.gain]\nexperiments = "small"\nrows = "gat"\nbaseline = "external:theirs"\ndifferences = "aa"'
    assert paper(items).status == 0
    (line,) = read_csv("generated/table-gain.csv")
    expected = stats.ttest_1samp(np.subtract(SCORES["gat"], 44), 0).confidence_interval()
    assert (float(line["low"]), float(line["high"])) == pytest.approx(tuple(expected))
    with zipfile.ZipFile("generated/supplement.zip") as archive:
        assert "supplement/external/digits/runs/theirs/spec.json" in archive.namelist()


def test_starting_weights_are_known_by_their_content(paper):
    common = COMMON.replace("eval.size = 100 }", 'eval.size = 100, model.weights = "b.pt" }')
    items = '[tables.main]\nexperiments = "small"\nrows = "gat"\ncolumns = "sa"'
    torch.save(build_model(Model(name="digits-cnn"), (1, 8, 8), 10).state_dict(), "a.pt")
    records("gat", "model.weights=a.pt")
    shutil.copy("a.pt", "b.pt")
    assert paper(items, common=common).status == 0
    torch.save(build_model(Model(name="digits-cnn"), (1, 8, 8), 10).state_dict(), "b.pt")
    assert paper(items, common=common).status == 1


def test_a_missing_score_is_asked_for_in_the_folder_that_has_the_run(paper):
    records("gat")
    Path("results").rename("colleague")
    items = '[tables.main]\nexperiments = "small"\nrows = ["gat", "mine"]\ncolumns = "cw20"'
    commands = paper(items, "--results", "results", "colleague").out.splitlines()
    assert [("--grid gat" in command, command.endswith("--results colleague")) for command in commands] == [
        (True, True),
        (False, False),
    ]


def test_a_swept_value_is_not_overridden_by_the_experiment_s_own(paper, cli):
    common = COMMON.replace("eval.size = 100 }", "methods.mine.noise = 1 }")
    items = '[figures.f]\nkind = "sweep"\nrows = "mine"\ncolumn = "aa"\nkey = "methods.mine.noise"\nvalues = [1, 2]'
    (command,) = paper(items, common=common).out.splitlines()
    assert ("--grid mine@noise=1,mine " in command, "methods.mine" in command) == (True, False)


def test_many_rows_against_time_are_named_beside_their_points(paper):
    records("fgsm*+qub-static", percent=lambda spec, _: 10 + 3 * len(spec.row.name) + spec.seed)
    rows = '["fgsm*+qub-static"]'
    status, _, err = paper(f'[figures.f]\nkind = "time"\nrows = {rows}\ncolumn = "aa"')
    assert (status, len(read_csv("generated/figure-f.csv"))) == (0, 9), err
