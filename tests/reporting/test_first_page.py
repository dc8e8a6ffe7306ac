"""The first page of a leaderboard: its ranking, its opening sentences and its figures."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

from bench.core.errors import error_summary
from bench.planning.planner import make_plan
from bench.records.run_folder import find_runs
from bench.records.scores import Score
from bench.records.tuning import Trial, Tuned, TuningBudget
from bench.reporting.leaderboard.charts import charts
from bench.reporting.leaderboard.intervals import Interval
from bench.reporting.leaderboard.ranking import Ranking
from bench.reporting.leaderboard.table_builder import TableBuilder
from bench.reporting.leaderboard.write import read, refresh
from bench.training.trainer import Diverged
from tests.reporting.records import fabricate
from tests.support import environment, write

PAIR = "n-fgsm,n-fgsm+qub-static"


def plan_for(grid, *settings, **options):
    sizes = "eval.size=100", "eval.aa_size=100", "eval.attacks=pgd20,aa", "tuned=false"
    return make_plan("digits", grid, assignments=[*sizes, *settings], results=Path("results"), **options)


def scored(robust, *settings, **options):
    """Fabricate rows from their accuracies under attack: a number, or one for each seed."""

    def percent(spec, name):
        own = robust[spec.row.name]
        return 95 if name == "sa" else own[spec.seed] if isinstance(own, tuple) else own

    return fabricate(plan_for(",".join(robust), *settings), percent, **options)


def by_attack(rows, *settings, **options):
    """Fabricate rows from their accuracy under each attack. One that is left out is not yet scored."""
    plan = plan_for(",".join(rows), *settings)
    return fabricate(plan, lambda spec, name: 95 if name == "sa" else rows[spec.row.name].get(name), **options)


def edit_trainings(folder, name, **update):
    for run in find_runs(folder):
        if run.spec.row.name == name:
            run.training().model_copy(update=update).write(run.training_file, durable=False)


def edit_scores(folder, label, column="*", **update):
    for run in find_runs(folder):
        for file in run.path.glob(f"scores/{column}-*") if run.spec.label == label else []:
            Score.read(file).model_copy(update=update).write(file, durable=False)


def edit_rows(folder, name, **update):
    for run in find_runs(folder):
        if run.spec.row.name == name:
            run.spec.model_copy(update={"row": run.spec.row.model_copy(update=update)}).write(run.spec_file)


class Page:
    def __init__(self, folder):
        refresh(folder, figures=False)
        self.text = (folder / "leaderboard.md").read_text("utf-8").replace("\N{NO-BREAK SPACE}", " ")
        self.details = (folder / "leaderboard-details.md").read_text("utf-8")
        self.json = json.loads((folder / "leaderboard.json").read_text("utf-8"))
        ranking, _, changes = self.text.partition("## What QUB changes")
        self.rows, self.changes = self._lines(ranking), self._lines(changes)
        self.footnotes = re.findall(r"^- \(\w\) (.*)", ranking, re.MULTILINE)

    @staticmethod
    def _lines(text):
        """Return each line of a table by its title, without footnotes' marks there or in the header."""
        table = [[cell.strip() for cell in line.split("|")[1:-1]] for line in text.splitlines() if line.startswith("|")]
        unmarked = [re.sub(r" \([a-e,]+\)$", "", cell) for cell in table[0]] if table else []
        lines = [dict(zip(unmarked, cells, strict=True)) for cells in table[2:]]
        return {re.sub(r" \([a-e,]+\)$", "", line["Method"]): line for line in lines}

    def column(self, title):
        return [line[title] for line in self.rows.values()]


def test_rows_are_ranked_by_the_worst_case_and_ties_are_marked():
    page = Page(scored({"gat": 30, "n-fgsm": 59, "pgd-at": 60, "tdat": 30}))
    assert list(page.rows) == ["PGD-AT", "N-FGSM", "GAT", "TDAT"]
    assert page.column("Rank") == ["1", "2", "3", "3"]
    assert page.column("Status") == ["best", "tied with best", "", ""]
    assert "**Most robust: PGD-AT,** with 60% in the worst case. Tied with it: N-FGSM." in page.text
    assert "**Best single-step method for its time: N-FGSM,** with 59% after 10.0 s" in page.text
    assert "**Rows not to trust: none.**" in page.text
    assert {row["row"]: (row["rank"], row["tied_with_best"]) for row in page.json["rows"]} == {
        "pgd-at": (1, True),
        "n-fgsm": (2, True),
        "gat": (3, False),
        "tdat": (3, False),
    }


def test_the_worst_case_ranks_and_not_the_strongest_attack():
    folder = scored({"gat": 60, "tdat": 50})
    edit_scores(folder, "gat seed 0", "pgd20", robust="0" * 30 + "1" * 70)
    assert Page(folder).column("Worst") == ["**50**", "30"]


@pytest.mark.parametrize(("with_qub", "best"), [(51, "n-fgsm"), (70, "n-fgsm+qub-static")])
def test_a_slower_row_is_best_for_its_time_only_if_it_is_clearly_more_robust(with_qub, best):
    assert Page(scored({"n-fgsm": 50, "n-fgsm+qub-static": with_qub})).json["ranking"]["best_single_step"] == best


def test_a_noisy_row_far_down_is_neither_tied_nor_called_worse():
    page = Page(scored({"gat": (80, 81, 82), "tdat": (60, 61, 62), "n-fgsm": (20, 45, 80)}, "seeds=0,1,2"))
    assert page.column("Status") == ["best", "", "too noisy to tell from best"]
    assert "ied with" not in page.text


def test_a_tie_needs_a_small_gap_and_only_ties_compete_on_time():
    page = Page(scored({"n-fgsm+qub-static": (75, 76, 77), "n-fgsm": (5, 25, 72)}, "seeds=0,1,2"))
    assert page.column("Status") == ["best", "too noisy to tell from best"]
    assert page.json["ranking"]["best_single_step"] == "n-fgsm+qub-static"
    assert "With one seed" not in page.text


def test_the_page_says_that_one_seed_ignores_training_noise():
    assert "With one seed, ties ignore training noise." in Page(scored({"gat": 50, "tdat": 50})).text


def test_times_under_different_conditions_decide_nothing():
    folder = scored({"gat": 50, "tdat": 50}, device=lambda spec: "V100" * (spec.row.name == "gat") or "A100")
    assert "Best single-step method for its cost" in Page(folder).text
    assert "time" not in charts(Ranking.of(read([folder])[0]))


@pytest.mark.parametrize("is_stopped", [False, True])
def test_one_odd_time_keeps_only_its_own_row_out_of_the_comparison(is_stopped):
    def device(spec):
        return "V100" if spec.row.name == "gat" and not is_stopped else "A100"

    folder = scored({"gat": 51, "n-fgsm": 50, "n-fgsm+qub-static": 50}, device=device)
    edit_trainings(folder, "gat", train_seconds=1, stopped_early=is_stopped)
    page = Page(folder)
    assert "for its time: N-FGSM,** with 50% after 10.0 s" in page.text
    assert page.column("Time (s)") == ["1.0 (a)", "10.0", "16.0"]
    chart = charts(Ranking.of(read([folder])[0]))["time"]
    assert ([point.xy for point in chart.points], chart.levels) == ([(10, 50), (16, 50)], [("GAT", 51)])
    edit_scores(folder, "gat seed 0", robust="1" * 80 + "0" * 20)
    assert "for its time: GAT,** with 80% and a time that compares with no other." in Page(folder).text


@pytest.mark.parametrize(("aa_size", "cell"), [(100, "100"), (1000, "50.0")])
def test_all_columns_have_the_same_images_and_the_digits_that_those_bear(aa_size, cell):
    plan = make_plan("cifar10", "gat", assignments=["seeds=0", "eval.size=1000", f"eval.aa_size={aa_size}"])
    page = Page(fabricate(plan, lambda _, name: 100 if name == "aa" else 50))
    assert [page.rows["GAT"][title] for title in ("Clean", "PGD10", "PGD20", "PGD50-10", "Worst")] == [cell] * 5
    assert f"on {aa_size:,} test images" in page.text
    assert page.json["rows"][0]["pgd10"] == 50


def test_a_row_with_a_dead_network_stands_below_with_its_other_seeds():
    folder = scored({"n-fgsm": (80, 10, 90), "n-fgsm+qub-static": (5, 6, 7)}, "seeds=0,1,2")
    edit_scores(folder, "n-fgsm seed 1", "sa", predicted=[100])
    page = Page(folder)
    assert list(page.rows) == ["N-FGSM + QUB-static", "N-FGSM"]
    dead = page.rows["N-FGSM"]
    assert (dead["Rank"], dead["Worst"], dead["Status"]) == ("-", "85 ± 7", "failed to train 1/3")
    assert page.changes["N-FGSM + QUB-static"]["Worst change"] == "-"
    assert "Failed to train: N-FGSM." in page.text
    assert "| - | - | +60% |" in page.details
    assert "**60.00" not in page.details
    assert "Higher, but only in the seeds that did train: N-FGSM with 85% (failed to train 1/3)." in page.text
    assert [row["qub_change"] for row in page.json["rows"]] == [{}, {}]


def test_a_run_that_diverged_failed_to_train():
    scored({"pgd-at": 45}, "seeds=0,1,2")
    plan = plan_for("gat", "seeds=0,1,2")
    folder = fabricate(plan, lambda spec, _: None if spec.seed else 60)
    for run in map(plan.folder, plan.specs[1:]):
        run.training_file.unlink()
    assert "Rows not to trust" not in Page(folder).text
    for run in map(plan.folder, plan.specs[1:]):
        run.fail("train", error_summary(Diverged("the loss is nan at step 7, in epoch 1")))
    page = Page(folder)
    assert (page.column("Rank"), page.column("Status")) == (["1", "-"], ["best", "failed to train 2/3"])
    assert "Failed to train: GAT." in page.text
    assert "Its mean over all seeds includes" not in page.details


def test_a_masked_row_wins_by_a_strong_attack_but_gets_no_bold():
    page = Page(by_attack({"gat": {"pgd20": 95, "aa": 60}, "tdat": {"pgd20": 50, "aa": 50}}))
    assert (page.column("PGD20"), page.column("Status")) == (["95", "**50**"], ["best, masked", ""])
    assert "**Most robust: GAT,** with 60% in the worst case (masked)." in page.text
    assert "for its time: GAT,** with 60% after 10.0 s of training (masked)." in page.text
    assert (page.footnotes, "a sign of masked gradients" in page.details) == ([], True)
    assert "**" not in next(line for line in page.details.splitlines() if line.startswith("| GAT"))


def test_without_a_strong_attack_a_row_with_a_fault_does_not_win():
    def curve(spec):
        return (50, 0) if spec.row.name == "gat" else (40, 50)

    folder = scored({"gat": 60, "tdat": 50}, "eval.attacks=pgd20", probes=curve)
    edit_trainings(folder, "gat", best_epoch=2)
    text = Page(folder).text
    assert "**Most robust: TDAT,** with 50% under PGD20. Higher, but not to be trusted: GAT with 60% (overfit)." in text


def test_overfitting_after_the_scored_checkpoint_is_no_fault():
    def curve(spec):
        return (50, 0) if spec.label == "tdat seed 1" else (40, 50)

    page = Page(scored({"tdat": 60, "gat": 40}, "seeds=0,1", probes=curve))
    assert (page.column("Status"), page.column("AA")) == (["best, overfit after best epoch 1/2", ""], ["**60**", "40"])
    assert "Rows not to trust: none." in page.text
    assert {row["row"]: row["overfit"] for row in page.json["rows"]} == {"tdat": 1, "gat": 0}


@pytest.mark.parametrize(
    ("robust", "answer"),
    [
        ({"no-at": 0, "gat": 0}, "**No winner:**"),
        ({"no-at": 9, "gat": 0}, "**No winner:**"),
        (
            {"no-at": 9, "gat": 2},
            "GAT,** with 2% in the worst case. Higher, but trained without an attack: No AT with 9%",
        ),
    ],
)
def test_a_row_without_an_attack_or_without_robustness_never_wins(robust, answer):
    text = Page(scored(robust)).text
    assert answer in text
    assert "**0**" not in text


def test_an_external_checkpoint_does_not_compete_with_trained_rows():
    folder = scored({"nuat": 70, "gat": 50, "tdat": 49})
    (run,) = (run for run in find_runs(folder) if run.spec.row.name == "nuat")
    run.training_file.unlink()
    run.spec.model_copy(update={"external": "0123456789"}).write(run.spec_file)
    page = Page(folder)
    assert page.column("Status") == ["external", "best", "tied with best"]
    assert page.column("Worst") == ["70", "**50**", "49"]
    assert "Higher, but trained elsewhere: NuAT with 70%." in page.text
    assert "**70.00" not in page.details


def test_while_the_strongest_attack_is_pending_no_row_has_lost():
    rows = {"gat": {"pgd20": 50}, "tdat": {"pgd20": 50}, "fgsm": {"pgd20": 0, "aa": 0}}
    text = Page(by_attack(rows)).text
    assert ("**Not yet ranked:** 2 rows." in text, "No winner" in text, "not to trust" in text) == (True, False, False)


def test_a_method_is_named_once_if_all_its_rows_are_not_to_be_trusted():
    def percent(spec, name):
        return 10 if name == "aa" and (spec.row.method == "n-fgsm" or spec.row.base) else 50

    page = Page(fabricate(plan_for("n-fgsm*,tdat*,gat"), percent))
    assert "**Do not trust 5 rows.**" in page.text
    assert "overstates robustness: TDAT + QUB; and, with or without QUB, N-FGSM." in page.text


@pytest.mark.parametrize(("masked", "word"), [((50, 50, 10), "overfit 3/3"), ((10, 10, 10), "masked 3/3")])
def test_a_row_is_known_by_the_fault_of_most_seeds_or_else_by_the_gravest(masked, word):
    def percent(spec, name):
        return masked[spec.seed] if name == "aa" and spec.row.base else 50

    folder = fabricate(plan_for(PAIR, "seeds=0,1,2"), percent, lambda spec: (50, 0) if spec.row.base else (40, 50))
    edit_trainings(folder, "n-fgsm+qub-static", best_epoch=2)
    page = Page(folder)
    assert page.changes["N-FGSM + QUB-static"]["Status"] == f"QUB {word}"
    assert re.findall(r"    - (\w+).*: N-FGSM", page.text) == [word.split()[0].capitalize()]


@pytest.mark.parametrize(
    ("low", "cell"),
    [(-0.42, ("+1 (-0.4, +3)", False)), (0.42, ("+1 (+0.4, +3)", True)), (0.021, ("+1 (+0.02, +3)", True))],
)
def test_an_interval_shows_which_side_of_0_it_ends_on(low, cell):
    shown = TableBuilder("", [], decimals=0).difference_cell(Interval(1.3, low, 3, "seeds", 3))
    assert (shown.text, shown.bold) == cell


def test_an_interval_wider_than_the_scale_is_left_out():
    page = Page(scored({"n-fgsm": (40, 40), "n-fgsm+qub-static": (20, 80)}, "seeds=0,1"))
    assert page.changes["N-FGSM + QUB-static"]["Worst change"] == "+10 (a)"
    assert "| +10.00 (" in page.details
    assert page.details.count("wider than the whole scale") == 1


def test_a_column_asked_of_one_row_leaves_the_others_complete():
    scored({"gat": 40, "tdat": 50, "n-fgsm": 60})
    folder = fabricate(plan_for("n-fgsm", "eval.attacks=cw20"), lambda _, name: 95 if name == "sa" else 45)
    page = Page(folder)
    assert (page.column("CW20"), page.column("Rank")) == (["**45**", "-", "-"], ["1", "2", "3"])
    assert not re.search("missing|unfinished|Not yet", page.text + page.details)
    assert {row["status"] for row in page.json["rows"]} == {"done"}
    figures = {row["row"]: (row["worst"], row["ranked_score"], row["ranked_attacks"]) for row in page.json["rows"]}
    assert (figures["n-fgsm"], figures["gat"]) == ((45, 60, "pgd20 aa"), (None, 40, "pgd20 aa"))
    assert "| **60.00** | **60.00** | 10.00 |" in page.details, "AA and Worst"


def test_the_strongest_attack_ranks_however_few_rows_have_it():
    by_attack({"gat": {"pgd10": 60, "pgd20": 59, "aa": 45}}, "eval.attacks=pgd10,pgd20,aa")
    page = Page(scored({"n-fgsm": 90, "tdat": 40}, "eval.attacks=pgd10,cw20"))
    assert (page.column("Rank"), page.column("Worst")) == (["1", "-", "-"], ["**45**", "-", "-"])
    assert (page.rows["N-FGSM"]["PGD10"], page.rows["N-FGSM"]["Status"]) == ("90", "no PGD20, no AA")
    assert "with 45% in the worst case. Not yet ranked: 2 rows." in page.text
    assert "Rows not to trust" not in page.text


def test_aa_and_its_audited_form_rank_together():
    by_attack({"gat": {"pgd20": 25, "aa": 40}}, "eval.size=200")
    scored({"nuat": 90}, "eval.attacks=pgd20", "eval.size=200")
    page = Page(scored({"tdat": 30}, "eval.attacks=pgd20,aa-audited", "eval.size=200", "eval.aa_size=200"))
    assert (page.column("Rank"), page.column("Worst")) == (["1", "2", "-"], ["**60**", "40", "-"])
    assert page.column("Status") == ["best", "", "no AA"]


def test_a_run_that_was_stopped_as_hopeless_is_not_said_to_have_overfit():
    folder = scored({"gat": 40}, "select.stop_hopeless=0.5")
    edit_trainings(folder, "gat", stopped_early=True)
    details = Page(folder).details
    assert "From 50% of its epochs on, a run stops if" in details
    assert "1 stopped early, after epoch 2." in details


def test_unfinished_and_crashed_seeds_are_counted_and_left_out_of_every_column():
    plan = plan_for("gat", "seeds=0,1,2")
    folder = fabricate(plan, lambda spec, name: 50 if spec.seed == 0 else None if name == "aa" else 10)
    plan.folder(plan.specs[1]).fail("score", "out of memory")
    page = Page(folder)
    assert (page.rows["GAT"]["Clean"], page.rows["GAT"]["Status"]) == ("50", "crashed 1/3, unfinished 1/3")
    assert page.footnotes == ["Crashed: out of memory."]


def test_warnings_that_matter_are_shown_but_never_more_than_five():
    names = "gat", "tdat", "n-fgsm", "atas", "liet", "sora", "nuat"
    folder = scored(dict.fromkeys(names, 50))
    edit_scores(folder, "gat seed 0", "aa", alarms=["AutoAttack warns: Square Attack has decreased the accuracy"])
    assert not any("Square" in note for note in Page(folder).footnotes)
    for name in names:
        edit_scores(folder, f"{name} seed 0", alarms=[f"the model of {name} is random"])
    page = Page(folder)
    assert len(page.footnotes) == 5
    assert all(f"the model of {name} is random" in page.details for name in names)
    assert all(line["Method"].endswith(")") for line in page.rows.values())


def test_tuned_rows_are_told_from_untuned_ones():
    folder = scored({"gat": 20, "tdat": 40, "n-fgsm": 60})
    budget = TuningBudget(
        command="bench.tune", protocol="digits", data="digits", norm="linf", trials=8, seed=0, images=9
    )
    trials = [Trial(settings={"weight": 3}, run="id")] * 8
    tuned = Tuned(ranges={}, trials=trials, winner=2, budget=budget, changed_since=["train.epochs"])
    edit_rows(folder, "gat", tuned=tuned)
    assert Page(folder).column("Status") == ["best", "", "tuned"]
    edit_rows(folder, "tdat", tuned=tuned)
    assert Page(folder).column("Status") == ["best, untuned", "", ""]
    edit_rows(folder, "n-fgsm", tuned=tuned)
    page = Page(folder)
    assert page.column("Status") == ["best", "", ""]
    assert "Every row was tuned, with 8 trials each, but some settings have changed since." in page.text
    assert "| GAT | 8 | weight = 3 | train.epochs |" in page.details


def test_one_name_with_other_settings_is_another_row_with_its_own_base():
    fabricate(plan_for(PAIR, "methods.n-fgsm.noise=0.25"), lambda spec, _: 20 if spec.row.base else 10)
    page = Page(fabricate(plan_for(PAIR, "seeds=1"), lambda spec, _: 90 if spec.row.base else 70))
    assert sorted((row["seeds"], row["aa"]) for row in page.json["rows"]) == [(1, 10), (1, 20), (1, 70), (1, 90)]
    assert [(line["Without"], line["With"]) for line in page.changes.values()] == [("70", "90"), ("10", "20")]


def test_a_plug_in_s_runs_under_an_older_default_are_another_row(tmp_path):
    source = (
        "from methods import register\nfrom methods.n_fgsm import NFGSM\n@register('mine')\nclass Mine(NFGSM): pass"
    )
    plan = plan_for("mine", "seeds=0,1", plugins=[write(tmp_path / "mine.py", source)])
    folder = fabricate(plan, lambda spec, _: 10 + 60 * spec.seed)
    old = plan.specs[0]
    row = old.row.model_copy(update={"settings": old.row.settings | {"noise": 0.25}})
    old.model_copy(update={"row": row}).write(plan.folder(old).spec_file)
    assert {row["row"]: row["aa"] for row in Page(folder).json["rows"]} == {"mine": 70, "mine@noise=0.25": 10}


def test_the_terminal_shows_the_ranking(cli):
    scored({"gat": 20, "tdat": 60})
    out = cli("report", "--no-figures").out
    assert re.findall(r"^ +(\d) +(\w+)", out, re.MULTILINE) == [("1", "TDAT"), ("2", "GAT")]
    assert "Most robust: TDAT, with 60%" in out


def test_figures_are_drawn_again_only_when_they_change():
    folder = scored({"gat": 20, "tdat": 60})
    refresh(folder, figures=True)
    code = (
        "import sys, pathlib; from bench.reporting.leaderboard.write import refresh;"
        f"refresh(pathlib.Path({str(folder)!r}), figures=True); sys.exit('matplotlib' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", code], env=environment()).returncode == 0
    assert "(figures/time.png)" in (folder / "leaderboard.md").read_text("utf-8")
    before = {file.name: file.stat().st_ino for file in (folder / "figures").iterdir()}
    (folder / "figures" / "curves.pdf").write_text("torn")
    edit_scores(folder, "gat seed 0", "sa", robust="1" * 80 + "0" * 20)
    refresh(folder, figures=True)
    redrawn = {file.stem for file in (folder / "figures").iterdir() if file.stat().st_ino != before[file.name]}
    assert redrawn == {"accuracy", "curves"}


def test_the_figures_leave_no_row_out():
    robust = {"no-at": 0, "gat": 50, "tdat": 51, "atas": 52, "n-fgsm": 53, "n-fgsm+qub-static": 1, "nuat": 10}
    folder = scored(robust)
    edit_scores(folder, "nuat seed 0", "sa", predicted=[100])
    shown = charts(Ranking.of(read([folder])[0]))
    for name in ("time", "cost", "accuracy"):
        assert sorted(point.y for point in shown[name].points) == sorted(robust.values())
    assert [point.base for point in shown["time"].points if point.y == 1] == [(10, 53)]


@pytest.mark.parametrize("folder", ["qub-cifar10-small", "qub-cifar10-127a379c", "mnist", "overfitting"])
def test_no_reference_table_has_more_than_five_footnotes(cli, tmp_path, reference, folder):
    assert cli("report", "--results", reference / folder, "--out", "results", "--no-figures").status == 0
    pages = [file.read_text("utf-8") for file in tmp_path.glob("results/*/leaderboard*.md")]
    assert len(pages) >= 2
    assert not any("\n- (f) " in page for page in pages)
