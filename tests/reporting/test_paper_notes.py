"""Papers and leaderboards say all that the records know, in the right place."""

import os
import re
import shlex
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import save_file

from bench.launch import launcher
from bench.planning.planner import make_plan
from bench.records.run_folder import find_runs
from bench.records.score_warnings import score_warnings
from bench.records.scores import Measurement, Score
from bench.reporting.leaderboard import figures
from bench.reporting.leaderboard import write as boards
from bench.reporting.leaderboard.charts import charts
from bench.reporting.leaderboard.ranking import Ranking
from tests.reporting.records import fabricate
from tests.support import finished, read_csv, tiny_plan, write

PLUGIN = """
from methods import Method, register

@register("mine", title="Mine")
class Mine(Method):
    head_size: int = 32
    weight: float = 1.5

    def perturb(self, step):
        return step.images
"""
PROTOCOL = 'extends = "digits"\ntuned = false\neval = { size = 40, aa_size = 4, attacks = ["pgd10", "aa"] }\n'
HEAD = 'plugins = ["mine.py"]\n[experiments.a]\ntitle = "A"\nprotocol = "t.toml"\n'
VARIANT = r"You \& Lee's version"


def records(grid, *settings, protocol="t.toml", results="results", **options):
    plan = make_plan(protocol, grid, assignments=settings, plugins=[Path("mine.py")], results=Path(results))
    return fabricate(plan, **options)


def table(rows, columns, name="t"):
    return f"[tables.{name}]\nrows = {rows.split(',')}\ncolumns = {columns.split(',')}\n"


def generated(name):
    return Path("generated", name).read_text("utf-8")


def notes_by_cell(name="t"):
    """Return the footnotes of a one-row table's cells by heading. With more rows, those of the first."""
    texts = dict(re.findall(r"^\((\w)\)~(.*)$", generated(f"notes-{name}.tex"), re.MULTILINE))
    lines = generated(f"tabular-{name}.tex").splitlines()
    middle = lines.index(r"\midrule")
    cells = zip(lines[middle - 1].split(" & "), lines[middle + 1].split(" & "), strict=True)
    return {
        re.match(r"[\w$\\]+( [A-Z]\w+)?", head)[0]: " ".join(
            texts[mark] for marks in re.findall(r"scriptsize\((.*?)\)", head + cell) for mark in marks.split(",")
        )
        for head, cell in cells
    }


def put_under_load(folder):
    for run in find_runs(folder):
        training = run.training()
        slices = [part.model_copy(update={"outside_load": True}) for part in training.slices]
        training.model_copy(update={"slices": slices}).write(run.training_file, durable=False)


@pytest.fixture
def paper(cli):
    write(Path("mine.py"), PLUGIN)
    write(Path("t.toml"), PROTOCOL)
    return lambda items, *flags, head=HEAD: cli("paper", write(Path("paper.toml"), head + items), *flags)


def test_each_warning_stands_on_its_own_column(paper, cli):
    records("gat", "eval.attacks=pgd1,pgd20", probes=lambda _: (30, 45, 2, 0))
    assert paper(table("gat", "pgd1,pgd20")).status == 0
    notes = notes_by_cell()
    assert notes["PGD1"] == "Warning: PGD1's steps add up to less than eps, so it overstates robustness."
    assert (notes["PGD20"], notes["Method"]) == ("", "1 of 1 overfit catastrophically, at epoch 3.")
    assert cli("report", "--paper", "t", "--columns", "pgd1,pgd20").status == 0
    assert "| GAT (b) | **50.00** (a) | **50.00** |" in Path("results/paper.md").read_text("utf-8")


def test_a_difference_has_the_warnings_of_both_sides(paper):
    records("gat,mine", "eval.attacks=pgd1")
    assert paper('[tables.t]\nrows = "mine"\nbaseline = "gat"\ndifferences = ["pgd1", "sa"]').status == 0
    notes = notes_by_cell()
    assert ("PGD1's steps" in notes[r"$\Delta$ PGD1"], "Warning" in notes[r"$\Delta$ Clean"]) == (True, False)


def test_subsets_and_mixed_versions_are_said(paper):
    folder = records("gat", "seeds=0,1")
    for run in find_runs(folder):
        for file in run.score_files():
            Score.read(file).model_copy(update={"harnesses": [f"v{run.spec.seed}"]}).write(file, durable=False)
    assert paper(table("gat", "sa,pgd10,aa,worst"), head="seeds = [0, 1]\n" + HEAD).status == 0
    notes = generated("notes-t.tex")
    assert "Scores are on 40 of the 360 test images." in notes
    assert "Worst is on the first 4 of the 40 images." in notes
    assert all("taken with 2 versions of the harness" in text for text in (notes, generated("settings.tex")))


def test_a_draft_marks_outdated_code(paper):
    records("mine")
    write(Path("mine.py"), PLUGIN.replace("step.images", "step.images / 2"))
    assert paper(table("mine", "sa") + '[figures.f]\nkind = "curves"\nrows = "mine"', "--draft").status == 0
    assert notes_by_cell()["Method"].startswith("Outdated")
    assert "Outdated: the code of Mine" in generated("figure-f.tex")


def test_a_build_deletes_its_own_stale_files_and_no_others(paper, cli):
    records("gat")
    assert paper(table("gat", "sa", "old")).status == 0
    assert cli("paper", write(Path("appendix.toml"), HEAD + table("gat", "aa", "appendix"))).status == 0
    write(Path("generated/table-typed.tex"), "mine")
    err = paper(table("gat", "sa", "new")).err
    assert not list(Path("generated").glob("*-old.*"))
    assert sorted(file.stem for file in Path("generated").glob("table-*.tex")) == [
        f"table-{name}" for name in ("appendix", "new", "typed")
    ]
    assert ("table-typed.tex is not part" in err, "appendix" in err) == (True, False)


def test_a_sweep_plots_only_sizes_that_were_trained_on(paper):
    for size in (400, 2000):
        records("gat", f"data.train_size={size}")
    sweep = '[figures.f]\nkind = "sweep"\nrows = "gat"\nkey = "data.train_size"\ncolumn = "pgd10"\n'
    status, _, err = paper(sweep + "values = [400, 2000, 50000]")
    everything = 1797 - 360 - 150
    assert (status, f"50000 is drawn at {everything}" in err) == (0, True)
    assert [line["x"] for line in read_csv("generated/figure-f.csv")] == ["400", str(everything)]
    assert f"sets the number of training images to 400 and {everything}," in generated("settings.tex")


def test_a_renamed_protocol_keeps_its_runs_and_their_folder(paper, cli):
    folder = records("gat")
    for file in find_runs(folder)[0].weights_files:  # a run without them cannot be scored further
        save_file({"weight": np.zeros(1)}, file)
    Path("t.toml").rename("final.toml")
    head = HEAD.replace("t.toml", "final.toml")
    assert paper(table("gat", "sa"), head=head).status == 0
    (command,) = paper(table("gat,mine", "cw20"), head=head).out.splitlines()
    status, out, err = cli("run", *shlex.split(command)[3:], "--dry-run")
    assert status == 0, err
    todo = out.splitlines()
    assert [(line.split()[0], "train" in line) for line in todo] == [("gat", False), ("mine", True)]

    assert records("mine", protocol="final.toml") == folder
    (board,) = boards.read([Path("results")])
    assert [row.name for row in board.rows] == ["gat", "mine"]
    assert paper(table("gat,mine", "sa"), head=head).status == 0


def test_a_colleague_s_protocol_may_have_another_name(paper):
    records("gat")
    records("mine", protocol=write(Path("theirs.toml"), 'extends = "t.toml"'), results="theirs")
    assert paper(table("gat,mine", "sa"), "--results", "results", "theirs").status == 0


def test_settings_are_given_by_table_in_words_and_cost_says_what_it_is(paper, cli):
    records("mine@weight=3,mine@weight=3@train.epochs=12")
    rows = '[rows]\nours = { title = "Ours", row = "mine@weight=3" }\n'
    rows += 'short = { title = "Ours", row = "ours@train.epochs=12" }\n'
    assert paper(rows + table("ours", "sa,cost", "main") + table("short", "sa,cost", "equal")).status == 0
    settings = generated("settings.tex")
    assert "for Ours we set head size to 32" in settings
    assert r"In Table~\ref{tab:main}, Ours has weight set to 3." in settings
    assert r"In Table~\ref{tab:equal}, Ours has weight set to 3 and the number of epochs set to 12." in settings
    assert "per image and epoch." in generated("notes-main.tex")
    assert "per image and epoch of the shared recipe." in generated("notes-equal.tex")
    assert notes_by_cell("equal")["Cost"] == "5 in each of its 12 epochs, spread over the shared recipe's 24."
    assert "spread over the shared recipe's 24" in cli("report", "--no-figures").out


def test_the_authors_settings_for_the_data_are_called_theirs(paper):
    plan = make_plan("cifar10-eps16", "fgsm-ga")
    fabricate(plan)
    assert plan.specs[0].row.resolved
    assert paper(table("fgsm-ga", "sa"), head=HEAD.replace("t.toml", "cifar10-eps16")).status == 0
    assert "FGSM-GA follows its authors, who for this data and radius set " in generated("settings.tex")
    assert "set to" not in generated("settings.tex")


def test_a_variant_is_named_under_any_title(paper):
    records("nuat@variant=table1")
    rows = '[rows]\nold = { title = "Theirs", row = "nuat@variant=table1" }\n'
    tables = table("old", "sa") + table("nuat@variant=table1", "sa", "u")
    assert paper(rows + tables + '[figures.f]\nkind = "curves"\nrows = "old"').status == 0
    assert f"Theirs ({VARIANT}) &" in generated("tabular-t.tex")
    assert f"NuAT ({VARIANT}) &" in generated("tabular-u.tex")
    for name in ("table-t", "figure-f"):
        assert read_csv(f"generated/{name}.csv")[0]["title"] == "Theirs (You & Lee's version)"


@pytest.mark.parametrize("order", [("cifar10", "qub-cifar10"), ("qub-cifar10", "cifar10")])
def test_a_variant_in_one_of_two_experiments_is_named_for_that_one(paper, cli, order):
    for protocol in order:
        records("nuat", "eval.attacks=none", protocol=protocol)
    head = "".join(f'[experiments.{name}]\ntitle = "{name}"\nprotocol = "{name}"\n' for name in order)
    assert paper(table("nuat", "sa"), head=head).status == 0
    assert (VARIANT in generated("tabular-t.tex"), notes_by_cell()["Method"]) == (False, f"qub-cifar10: {VARIANT}.")
    assert cli("report", "--paper", ",".join(order)).status == 0
    lines = {line["title"]: (line["cifar10.sa"], line["qub-cifar10.sa"]) for line in read_csv("results/paper.csv")}
    assert lines == {"NuAT": ("50.0", ""), "NuAT (You & Lee's version)": ("", "50.0")}


def test_times_under_outside_load_do_not_compare_even_with_each_other(paper, cli):
    folder = records("n-fgsm,n-fgsm+qub-static")
    put_under_load(folder)
    status, out, _ = paper(table("n-fgsm,n-fgsm+qub-static", "sa,time"))
    assert (status, out.startswith("python -m bench.speed ")) == (1, True)
    assert "outside load" in paper('[figures.f]\nkind = "curves"\nrows = "n-fgsm"\nagainst = "time"').err
    assert cli("report", "--no-figures").status == 0
    text = (folder / "leaderboard.md").read_text("utf-8")
    assert ("compares with no other" in text, "| - | +60% |" in text) == (True, True)


def test_the_curves_legend_has_only_what_is_drawn(paper, monkeypatch):
    (board,) = boards.read([records("n-fgsm,n-fgsm+qub-static")])
    labels = []
    monkeypatch.setattr(
        "matplotlib.figure.Figure.legend", lambda _, handles, **__: labels.extend(each.get_label() for each in handles)
    )
    figures.draw(charts(Ranking.of(board))["curves"], Path("curves"), "key")
    assert labels == ["without QUB", "QUB-static"]


def test_a_dry_run_on_a_cpu_gives_no_gpu_hours(cli):
    err = cli("run", "--protocol", "digits", "--grid", "fgsm", "--launcher", "local", "--dry-run").err
    assert ("GPU-hours" in err, "GB of disk" in err) == (False, True)


@pytest.mark.parametrize(
    ("labelled", "predicted", "correct", "is_trivial"),
    [
        ([50, 50], [97, 3], 53, True),
        ([10] * 10, [96, 4], 14, True),
        ([97, 3], [100], 97, True),
        ([97, 3], [98, 2], 95, True),
        ([3, 97], [97, 3], 6, True),
        ([97, 3], [97, 3], 100, False),
        ([93, 7], [96, 4], 97, False),
        ([100], [100], 100, False),
        ([100], [0, 100], 0, True),
        ([], [100], 10, True),  # an earlier release's record
    ],
)
def test_the_one_class_warning_knows_the_labels_shares(labelled, predicted, correct, is_trivial):
    bits = ("1" * correct).ljust(100, "0")
    measurement = Measurement(name="sa", eps=0.1, size=100, shard=100)
    score = Score(measurement=measurement, correct=bits, robust=bits, predicted=predicted, labelled=labelled)
    assert bool(score_warnings({"sa": score})) == is_trivial


def test_a_clean_score_counts_its_labels_over_all_shards():
    plan = tiny_plan("results", "no-at", "eval.shard=5", "eval.attacks=none")
    (run,) = finished(plan)
    score = run.score(plan.measurements[0])
    assert score.labelled == np.bincount(plan.source.load().test.labels[: score.measurement.size]).tolist()


def test_a_sweep_s_launch_reads_each_leaderboard_once_for_the_index(cli, monkeypatch):
    read = []
    index_line = boards._index_line
    monkeypatch.setattr(boards, "_index_line", lambda file: read.append(file) or index_line(file))
    monkeypatch.setattr(launcher, "run_locally", lambda *_: 0)
    flags = "--protocol", "digits", "--grid", "fgsm", "--launcher", "local", "--no-figures"
    assert cli("run", *flags, "--sweep", "data.train_size=64,65,66,67").status == 0
    assert len(read) == Path("results/index.md").read_text().count(".md)") == 4


@pytest.mark.slow
def test_retrain_runs_to_the_end_with_a_folder_of_data(paper, cli, monkeypatch, tmp_path):
    images = np.random.default_rng(0).integers(256, size=(300, 8, 8, 1), dtype=np.uint8)
    labels = np.arange(300) % 10
    data = tmp_path / "my data"
    data.mkdir()
    np.savez(data / "own.npz", x_train=images[:260], y_train=labels[:260], x_test=images[260:], y_test=labels[260:])
    write(Path("t.toml"), 'extends = "digits"\ndata.name = "own.npz"\ntrain.epochs = 1\nselect.size = 20\n')
    fabricate(make_plan("t.toml", "fgsm,mine", plugins=[Path("mine.py")], data=data))
    assert paper(table("fgsm,mine", "sa,pgd10,time"), "--data", data).status == 0
    zipfile.ZipFile("generated/supplement.zip").extractall("elsewhere")
    monkeypatch.chdir("elsewhere/supplement")
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")
    command = ["sh", "retrain.sh", "--workers", "1", "--data", data, "--no-figures"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert (done.returncode, "cannot be checked" in done.stderr) == (0, False), done.stderr
    lines = read_csv("retrained/generated/table-t.csv")
    assert [line["row"] for line in lines if line["column"] == "time"] == ["fgsm", "mine"]
    # The branch that a busy or a mixed cluster takes.
    put_under_load(Path("retrained"))
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "Extrapolated" in Path("retrained/generated/notes-t.tex").read_text()
