import errno
import json
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
from markdown_it import MarkdownIt
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from scipy import stats

from bench import api
from bench.planning.planner import make_plan
from bench.records.run_folder import find_runs
from bench.reporting.leaderboard.figures import draw_validation
from bench.reporting.leaderboard.write import read
from tests.reporting.records import fabricate
from tests.support import ROOT, finished, read_csv, require, tiny_plan, work_here, write

PAIR = "n-fgsm,n-fgsm+qub-static"
ODD_TITLE = "=SUM(1|2) <b>50%_of</b> $x$ & #1 [a](b) *c* \\d {e} ^~"


def plan_for(grid=PAIR, *settings, protocol="digits", results="results", **options):
    return make_plan(
        protocol, grid, assignments=["eval.size=100", "tuned=false", *settings], results=Path(results), **options
    )


@pytest.fixture
def report(cli, tmp_path):
    def call(table, *arguments):
        status, _, err = cli("report", "--no-figures", *arguments)
        assert status == 0, err
        pages = "".join((table / name).read_text("utf-8") for name in ("leaderboard.md", "leaderboard-details.md"))
        return pages, json.loads((table / "leaderboard.json").read_text())["rows"], err

    return call


def test_means_deviations_and_the_paired_interval(report):
    base, qub = [40, 44, 51], [43, 45, 55]
    table = fabricate(plan_for(PAIR, "seeds=0,1,2"), lambda spec, _: (qub if spec.row.base else base)[spec.seed])
    text, rows, _ = report(table)
    assert (rows[0]["aa"], rows[0]["seeds"]) == (45, 3)
    assert rows[0]["aa_sd"] == pytest.approx(np.std(base, ddof=1), abs=1e-4)
    change, expected = rows[1]["qub_change"]["aa"], stats.ttest_rel(qub, base).confidence_interval()
    assert (change["low"], change["high"]) == pytest.approx(tuple(expected), abs=1e-4)
    assert "| 45.00 ± 5.57 |" in text
    assert "| **47.67 ± 6.43** |" in text
    assert "| +60% | +60% |" in text
    assert "sample standard deviation" in text


def test_seeds_that_tie_give_no_interval(report):
    text, rows, _ = report(fabricate(plan_for(PAIR, "seeds=0,1"), lambda spec, _: 40 + spec.seed + bool(spec.row.base)))
    assert (rows[1]["qub_change"]["aa"]["difference"], rows[1]["qub_change"]["aa"]["low"]) == (1, None)
    assert "leaves no interval" in text


def test_the_heading_cost_and_best_epoch_follow_changed_settings(report):
    plan = plan_for("gat,gat@train.epochs=48", "train.weight_decay=0.01", "select.rule=last")
    text, rows, _ = report(fabricate(plan, probes=lambda _: (50, 40)))
    assert r"weight\_decay = 0.01" in text
    assert [row["cost"] for row in rows] == [5, 10]
    assert "| GAT | 1 | 90.0 | 50.0 | 90.0 | 40.0 |" in text


def test_no_best_epoch_is_chosen_by_test_images_that_only_draw_the_curve(report):
    text, _, _ = report(fabricate(plan_for("gat", "select.rule=last", "select.split=test"), probes=lambda _: (50, 40)))
    assert "Best" not in text
    assert "| GAT | 90.0 | 40.0 |" in text


def test_a_variant_is_told_from_the_authors_version_and_is_no_edit_of_its_code(report):
    plan = tiny_plan("results", "nuat,nuat@variant=table1", "train.epochs=1", "data.train_size=16")
    finished(plan)
    assert sorted(api.runs("results").variant) == ["official", "table1"]
    assert "mix versions" not in report(plan.experiment_dir)[0]


def test_one_seed_says_what_its_interval_ignores_and_pairs_that_differ_are_noted(report):
    plan = plan_for("fgsm-pgi*", "seeds=0", "eval.size=10000", protocol="qub-cifar10")
    text, rows, _ = report(fabricate(plan, lambda spec, name: None if spec.row.base and name == "aa" else 50))
    assert "ignores training noise" in text
    assert text.count("more than the loss: weight = 12.5 against weight = 10.") == 1
    assert "selected on the test data (the paper's rule)" in text
    published = {line["row"]: line for line in read_csv(ROOT / "bench" / "protocols" / "table1.csv")}
    aa = float(published["fgsm-pgi"]["aa"])
    assert f"| 50.00 | {aa:.2f} | {50 - aa:+.2f} |" in text
    assert rows[1]["aa"] is None
    assert rows[1]["published"]["aa"] == float(published["fgsm-pgi+qub-static"]["aa"])


def test_other_protocols_are_not_compared_with_the_paper(report):
    assert "published" not in report(fabricate(plan_for(PAIR, "train.epochs=30", protocol="cifar10")))[0].lower()


def test_catastrophic_overfitting_is_shown_not_averaged_away(report):
    curves = [(30, 45, 2, 0), (30, 4, 44, 45), (9, 8, 1, 1)]
    text, rows, _ = report(fabricate(plan_for("fgsm-rs,no-at", "seeds=0,1,2"), probes=lambda spec: curves[spec.seed]))
    assert "1 of 3 overfit catastrophically, at epoch 3." in text
    assert "| 1 of 3 | 3 |" in text
    assert [row["collapsed"] for row in rows] == [0, 1]


@pytest.mark.parametrize(("robust", "is_drawn"), [((30, 45, 2, 0), True), ((30, 45, 44, 46), False)])
def test_fgsm_is_drawn_against_pgd_once_a_run_has_overfit(cli, robust, is_drawn):
    table = fabricate(plan_for("fgsm-rs"), probes=lambda spec: robust)
    assert cli("report", "--results", table).status == 0
    assert (table / "figures" / "overfitting.png").exists() == is_drawn
    assert ("figures/overfitting.png" in (table / "leaderboard-details.md").read_text("utf-8")) == is_drawn


def test_a_run_with_one_validation_pass_leaves_a_mark():
    (board,) = read([fabricate(plan_for("free-at"), probes=lambda spec: (40,))])
    figure = Figure()
    axes = figure.add_subplot()
    draw_validation(axes, board.rows[0])
    axes.set_axis_off()
    canvas = FigureCanvasAgg(figure)
    canvas.draw()
    assert np.asarray(canvas.buffer_rgba()).min() < 255


def test_times_from_different_devices_are_never_compared(report):
    text, _, _ = report(fabricate(plan_for(), device=lambda spec: "V100" if spec.row.base else "H100"))
    assert "Timed on V100, bf16." in text
    assert "| - | +60% |" in text


def test_missing_failed_and_partial_cells(report):
    plan = plan_for("no-at,gat,nuat", "seeds=0,1")
    table = fabricate(plan, lambda spec, name: 50 if name == "sa" or (spec.row.name, spec.seed) == ("gat", 0) else None)
    plan.folder(plan.specs[0]).fail("score", "OSError: cannot open '/home/someone/data/file.bin'")
    text, rows, _ = report(table)
    assert [(row["row"], row["status"], row["aa"]) for row in rows] == [
        ("no-at", "failed", None),
        ("nuat", "missing", None),
        ("gat", "missing", 50),
    ]
    assert all(words in text for words in ("| failed |", "| missing |", "From 1 of 2 seeds.", "'file.bin'"))


def test_a_column_never_mixes_sets_of_images(report):
    fabricate(plan_for("no-at", "eval.size=20"))
    fabricate(plan_for("gat", "eval.size=100"), lambda *_: 30)
    _, rows, _ = report(fabricate(plan_for("nuat", "eval.size=50")))
    assert [(row["row"], row["sa"], row["sa_images"]) for row in rows] == [
        ("no-at", None, 50),
        ("nuat", 50, 50),
        ("gat", 60, 50),
    ]


def test_rescoring_gets_a_table_of_its_own(cli, tmp_path):
    (run,) = finished(tiny_plan("results"))
    trained_at = run.training_file.stat().st_mtime_ns
    for setting in ("eval.eps=8/255", "eval.checkpoint=last", "eval.split=val"):
        finished(tiny_plan("results", "n-fgsm", setting))
    boards = {name.removeprefix(run.experiment_dir.name): board.iloc[0] for name, board in api.leaderboards().items()}
    assert list(boards) == ["", "-eps8_255", "-last", "-val"]
    assert boards["-eps8_255"].pgd10 > boards[""].pgd10
    assert boards["-val"].sa_images == 32
    assert run.training_file.stat().st_mtime_ns == trained_at
    cli("report", "--no-figures")
    assert (tmp_path / "results" / "index.md").read_text().count(".md)") == 4


def test_several_folders_read_as_one_and_conflicts_are_named(report):
    table = fabricate(plan_for(PAIR, results="a"))
    fabricate(plan_for(PAIR, "seeds=0,1", results="b"), lambda spec, _: 70 if spec.row.base else 50)
    fabricate(
        plan_for(
            "gat",
            "seeds=0",
            results="c",
            protocol=write(table.parent / "digits.toml", 'extends = "digits"\ntrain.lr = 1'),
        )
    )
    _, rows, err = report(table, "--results", "a", "b", "c")
    assert [(row["seeds"], row["sa"]) for row in rows] == [(2, 50), (2, 60)]
    assert err.count("conflict: n-fgsm") == 1
    assert "conflict: n-fgsm+qub-static seed 0" in err
    assert "under other settings" in err


def test_damaged_and_unrelated_files_are_skipped_and_newer_ones_refused(cli, report):
    table = fabricate(plan_for("no-at,gat,nuat"))
    gat, no_at, nuat = find_runs(table)
    gat.spec_file.write_text('{"format": 1, "prot')
    unrelated = write(nuat.path / "scores" / "notes.json", "[1, 2]")
    _, rows, err = report(table)
    assert [row["row"] for row in rows] == ["no-at", "nuat"]
    assert "spec.json is damaged" in err
    assert unrelated.name in err
    assert cli("status").status == 0
    no_at.training_file.write_text('{"format": 99}')
    status, _, err = cli("report")
    assert status == 2
    assert "train.json has record format 99" in err


@pytest.fixture
def odd_title(tmp_path):
    imports = "from methods import register\nfrom methods.n_fgsm import NFGSM\n"
    source = f"{imports}@register('odd', title={ODD_TITLE!r})\nclass Odd(NFGSM): pass"
    plugins = [write(tmp_path / "odd.py", source)]
    fabricate(plan_for("odd*,gat", "seeds=0,508", "eval.size=10000", protocol="cifar10", plugins=plugins))
    return fabricate(plan_for("odd*,no-at", plugins=plugins))


def test_a_title_stays_text(cli, odd_title):
    status, out, _ = cli("report")
    assert (status, ODD_TITLE in out) == (0, True)
    tokens = MarkdownIt().enable("table").parse((odd_title / "leaderboard.md").read_text())
    assert [ODD_TITLE] in ([child.content for child in token.children] for token in tokens if token.children)
    assert read_csv(odd_title / "leaderboard.csv")[1]["title"] == f"'{ODD_TITLE}"
    assert (odd_title / "figures" / "cost.pdf").read_bytes().startswith(b"%PDF")


def test_the_paper_table(cli, odd_title, tmp_path):
    assert cli("report", "--paper", "cifar10,digits", "--rows", "gat,odd+*", "--columns", "sa,aa").status == 0
    lines = read_csv(tmp_path / "results" / "paper.csv")
    assert [(line["row"], line["cifar10.aa"], line["digits.aa"]) for line in lines] == [
        ("gat", "50.0", ""),
        ("odd+qub-static", "50.0", "50.0"),
        ("odd+qub-decreasing", "50.0", "50.0"),
    ]
    assert [(line["cifar10.aa_seeds"], line["digits.aa_seeds"]) for line in lines[:2]] == [("2", "0"), ("2", "1")]
    assert "did you mean 'digits'" in cli("report", "--paper", "digit").err


@pytest.mark.slow
def test_latex_compiles(cli, odd_title, tmp_path):
    require(shutil.which("pdflatex"), "pdflatex is not installed")
    cli("report", "--no-figures")
    cli("report", "--paper", "cifar10,digits")
    body = "".join(
        rf"\input{{results/{name}}}\clearpage" for name in ("paper", "digits/leaderboard", "cifar10/leaderboard")
    )
    write(
        tmp_path / "main.tex",
        rf"\documentclass{{article}}\usepackage{{booktabs}}\begin{{document}}{body}\end{{document}}",
    )
    compiled = subprocess.run(["pdflatex", "-halt-on-error", "main"], capture_output=True, stdin=subprocess.DEVNULL)
    assert compiled.returncode == 0, compiled.stdout[-1000:]


def test_a_row_with_fewer_seeds_says_so(report):
    fabricate(plan_for("gat", "seeds=0"))
    fabricate(plan_for("nuat", "seeds=1,2"))
    _, rows, _ = report(fabricate(plan_for("no-at", "seeds=0,1,2")))
    assert [row["notes"] for row in rows] == ["", "Only seeds 1, 2.", "Only seed 0."]


def test_a_costlier_attack_does_not_outrank_pgd(report):
    assert "| PGD20 change |" in report(fabricate(plan_for(PAIR, "eval.attacks=pgd10,pgd20,cw")))[0]


def test_a_pgd_that_cannot_reach_eps_gets_a_warning(report):
    _, (row,), _ = report(fabricate(plan_for("gat", "eval.attacks=pgd3,pgd4")))
    assert row["notes"] == "Warning: PGD3's steps add up to less than eps, so it overstates robustness."


def test_the_api_expands_the_home_folder(monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))
    fabricate(plan_for())
    assert list(api.leaderboards("~/results")) == ["digits"]


def test_a_title_that_pdflatex_cannot_set_gets_a_warning(cli, tmp_path):
    source = "from methods import register\nfrom methods.n_fgsm import NFGSM\n"
    plugin = write(tmp_path / "mine.py", source + "@register('mine', title='方法 (μ=1)')\nclass Mine(NFGSM): pass\n")
    fabricate(plan_for("mine", plugins=[plugin]))
    assert "pdflatex cannot set '方法' in leaderboard.tex" in cli("report", "--no-figures").err


def test_results_that_cannot_be_written_lead_to_out(cli, monkeypatch):
    def read_only(path, *_, **__):
        raise OSError(errno.EROFS, "Read-only file system", f".{path.name}.tmp")

    fabricate(plan_for("gat"))
    monkeypatch.setattr("bench.reporting.leaderboard.write.write_text", read_only)
    status, _, err = cli("report", "--no-figures")
    assert (status, "choose a folder with --out" in err, ".tmp" in err) == (2, True, False)


def test_there_is_no_worst_case_until_every_attack_has_run(report):
    _, (row,), _ = report(fabricate(plan_for("gat"), lambda _, name: None if name == "aa" else 50))
    assert (row["pgd10"], row["worst"]) == (50, None)


def test_the_paper_table_speaks_only_of_the_columns_that_it_shows(cli):
    fabricate(plan_for("gat,nuat", "eval.attacks=pgd20", "model.mean=0.25", "model.std=0.5"))
    table = fabricate(plan_for("gat", "eval.attacks=pgd20,pgd3", "model.mean=0.25", "model.std=0.5"))
    shown = cli("report", "--paper", table.name, "--columns", "sa,pgd20").out
    assert ("missing" in shown, "PGD3" in shown, "mean = (0.25)" in shown) == (False, False, True)


def test_an_attack_that_never_ran_has_not_failed(report, tmp_path):
    broken = write(tmp_path / "broken.py", "def attack(model, images, labels, eps):\n    return images + 1\n")
    plan = tiny_plan("results", "n-fgsm", f"eval.attacks={broken}:attack,cw")
    assert "outside [0, 1]" in work_here(plan)[0]
    assert "| failed | missing |" in report(plan.experiment_dir)[0]


def test_marks_are_letters_and_a_note_on_a_whole_column_stands_once(report):
    table = fabricate(plan_for("n-fgsm*", "seeds=0,1"), lambda spec, _: 40 + spec.seed * (1 + spec.row.order[1]))
    text, _, _ = report(table)
    assert "| Clean change (a) | AA change (a) |" in text
    assert text.partition(": details")[2].count("(a)") == 3
    assert "^" not in (table / "leaderboard.tex").read_text()


def test_publications_that_share_a_recipe_share_a_table(report):
    plan = plan_for("pgd-at,pgd-at-awp", "eval.size=10000", protocol="authors-pgd-at")
    text = report(fabricate(plan, lambda spec, name: 50))[0]
    assert "| 50.00 | 53.49 | -3.49 |" in text
    assert "| 50.00 | 55.39 | -5.39 |" in text
    assert "a log in locuslab" in text
    assert "csdongxian/AWP" in text
