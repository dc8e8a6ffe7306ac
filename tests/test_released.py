"""What each release stored opens whole, resumes, and is never done again."""

import json
import shutil
from pathlib import Path

import pandas as pd
import pytest
import torch

from bench import api
from bench.core.config import Recipe, Train
from bench.core.migrate import FORMAT, RECIPE_BASELINE
from bench.core.parsing import dotted_keys, flatten_dict
from bench.launch import add_to, launcher
from bench.records.scores import Request, Score
from bench.records.specs import Spec, Training
from bench.reporting.leaderboard.write import refresh
from tests.support import ROOT, in_this_process, read_csv, write

RELEASED = ROOT / "tests" / "released"
FIRST = RELEASED / "1a09571"
SECOND = RELEASED / "fbd673c"
FIRST_FILES = RELEASED / "files"
SECOND_FILES = SECOND / "files"
PLUGINS = {FIRST: [FIRST_FILES / "zerograd.py", FIRST_FILES / "heir.py"], SECOND: [SECOND_FILES / "half_step.py"]}

# Each table's release, its protocol, and the CSV file that the release wrote for it.
TABLES = {
    "small": (FIRST, FIRST_FILES / "small.toml", FIRST / "leaderboard.csv"),
    "digits": (SECOND, "digits", SECOND / "tables" / "digits.csv"),
    "defaults": (SECOND, SECOND_FILES / "defaults.toml", SECOND / "tables" / "defaults.csv"),
    "averaged": (SECOND, SECOND_FILES / "averaged.toml", SECOND / "tables" / "averaged.csv"),
    "audited": (SECOND, SECOND_FILES / "audited.toml", SECOND / "tables" / "audited.csv"),
}
FINISHED = {
    "small": ["n-fgsm", "elle-a", "zerograd", "heir"],
    "digits": ["n-fgsm"],
    "defaults": ["fgsm-rs@variant=table1", "pgd-at@variant=table1"],
    "averaged": ["n-fgsm", "sora@max_step=1.5", "pgd-at-awp", "half-step"],
    "audited": ["n-fgsm"],
}
HALF_TRAINED = {
    "small": ["elle-a+qub-decreasing", "fgsm-uap@variant=table1", "heir+qub-static"],
    "defaults": ["n-fgsm"],
    "averaged": ["atas", "half-step+qub-decreasing"],
}
HALF_SCORED = {"small": ["n-fgsm+qub-static"], "defaults": [], "averaged": ["n-fgsm+qub-static"]}
# What the launch names as the way to go on with runs that were left to defaults which have changed.
OLD_DEFAULTS = {
    "digits": ["--set=eval.aa_size=100"],
    "defaults": ["--set=train.flip=true", "--set=select.split=test"],
    "averaged": [f"--set=methods.atas.{setting}" for setting in ("step_scale=2", "min_step=0.5", "max_step=1.75")],
}
SLOW = pytest.mark.slow  # for a case that runs AutoAttack


def restore(table):
    """Copy the results folder that has this table to results/, and return the table's folder there."""
    release, _, _ = TABLES[table]
    return shutil.copytree(release / "results", Path("results")) / table


def undisturbed(table):
    """Copy what the table's release gives when nothing stops it. The first one's copy needs its requests back."""
    release, _, _ = TABLES[table]
    results = shutil.copytree(release / "undisturbed", Path("undisturbed"))
    for run in results.glob(f"{table}/runs/*"):
        shutil.copytree(
            release / "results" / run.relative_to(results) / "requests", run / "requests", dirs_exist_ok=True
        )
    return results


@pytest.fixture(autouse=True)
def _workers_in_this_process(monkeypatch):
    monkeypatch.setattr(launcher, "run_locally", in_this_process)


def launch(cli, table, rows, *flags):
    release, protocol, _ = TABLES[table]
    plugins = [word for file in PLUGINS[release] for word in ("--plugin", file)]
    grid = "--grid", ",".join(rows), "--protocol", protocol, "--set=tuned=false", *OLD_DEFAULTS.get(table, [])
    outcome = cli("run", *grid, *plugins, "--launcher", "local", "--workers", 1, "--no-figures", *flags)
    assert outcome.status == 0, outcome.err
    return outcome


def stored_work():
    """Every file that training and scoring write, with the time at which it was written."""
    patterns = "train.json", "*.safetensors", "resume.pt", "scores/*", "shards/*/*", "stages/*"
    files = [file for pattern in patterns for file in Path("results").glob(f"*/runs/*/{pattern}")]
    return {file: file.stat().st_mtime_ns for file in files}


def run_folders():
    return sorted([*Path("results").glob("*/runs/*"), *Path("results").glob("*/superseded/*")])


def check_table(table, folder):
    """The folder's CSV file has every row, column and value of the one that the release wrote."""
    _, _, released = TABLES[table]
    for expected, line in zip(read_csv(released), read_csv(folder / "leaderboard.csv"), strict=True):
        assert bool(line["notes"]) >= bool(expected.pop("notes"))  # their wording may change
        if expected["row"] in ("fgsm-rs", "fgsm-uap", "pgd-at"):
            expected["row"] += "@variant=table1"
            expected["title"] += " (You & Lee's version)"
        assert expected.items() <= line.items()


def runs_by_row(results, table):
    runs = api.runs(results)
    runs["row"] = runs.row.replace("^atas@.*", "atas", regex=True)  # OLD_DEFAULTS show in its name
    return runs[runs.table == table].set_index("row")


@pytest.mark.parametrize("table", TABLES)
def test_the_report_keeps_every_column_and_number(cli, table):
    folder = restore(table)
    assert cli("report", "--no-figures").status == 0
    check_table(table, folder)


@pytest.mark.parametrize("table", ["small", "averaged"])
def test_status_lists_the_unfinished_runs(cli, table):
    restore(table)
    status, out, _ = cli("status")
    assert status == 0
    assert all(row in out for row in HALF_TRAINED[table] + HALF_SCORED[table])


@pytest.mark.parametrize(
    ("table", "flags"),
    [
        *((table, ()) for table in TABLES),
        ("small", ("--set", "eval.search=tf32")),
        ("small", ("--set", "eval.attacks=pgd10,aa-audited")),
        ("small", ("--set", "execution.graphs=true")),
    ],
)
def test_finished_runs_leave_nothing_to_do(cli, table, flags):
    restore(table)
    before = stored_work(), run_folders()
    assert "the code of" not in launch(cli, table, FINISHED[table], "--redo", *flags).err
    assert (stored_work(), run_folders()) == before
    assert api.leaderboards()[table].status[FINISHED[table]].eq("done").all()


def test_a_list_of_checkpoints_is_not_scored_again(cli):
    restore("averaged")
    before = stored_work(), run_folders()
    status, _, err = cli("evaluate", SECOND_FILES / "rivals.toml", "--launcher", "local", "--no-figures")
    assert status == 0, err
    assert (stored_work(), run_folders()) == before


def evaluate_jones(cli, route, attacks=None):
    """Evaluate the copy in files/ of the checkpoint that the release added with `--add-to`."""
    if route == "list":
        top = 'protocol = "averaged.toml"\nmodel = "theirs/network.py:network"\n'
        listed = write(Path("files/jones.toml"), top + '[[checkpoint]]\nfile = "rivals/jones.pt"\ntitle = "Jones"')
        arguments = listed, "--launcher", "local", "--no-figures"
        option = "--set=eval.attacks"
    else:
        model = "--model", "files/theirs/network.py:network"
        arguments = "files/rivals/jones.pt", *model, "--add-to", "results/averaged", "--title", "Jones"
        option = "--attacks"
    status, _, err = cli("evaluate", *arguments, *([f"{option}={attacks}"] if attacks else []))
    assert status == 0, err
    return err


@pytest.fixture
def jones(monkeypatch):
    """The folder of the row that the release added with `--add-to`."""
    monkeypatch.setattr(add_to, "refresh", lambda folder, figures: refresh(folder, figures=False))
    shutil.copytree(SECOND_FILES, "files")
    shutil.copytree(SECOND_FILES, "files/theirs")  # so that a test can edit the model, and not the protocol's
    return next(restore("averaged").glob("runs/external_jones-*"))


@pytest.mark.parametrize("route", ["add-to", "list"])
def test_a_row_from_add_to_is_not_scored_again(cli, jones, route):
    before = stored_work(), run_folders()
    evaluate_jones(cli, route)
    assert (stored_work(), run_folders()) == before
    check_table("averaged", jones.parent.parent)


def test_a_row_from_a_list_is_not_scored_again_by_add_to(cli, jones):
    before = stored_work(), run_folders()
    flags = "--model", "files/network.py:network", "--mean", 0.1, "--std", 0.9, "--title", "Smith et al."
    assert cli("evaluate", "files/rivals/smith.pt", *flags, "--add-to", "results/averaged").status == 0
    assert (stored_work(), run_folders()) == before


@pytest.mark.parametrize("route", ["add-to", "list"])
def test_a_row_from_add_to_is_superseded_if_the_same_tensors_are_in_another_network(cli, jones, route):
    file = Path("files/theirs/network.py")
    file.write_text(file.read_text().replace("nn.Flatten()", "nn.Sequential(nn.Flatten(), nn.Threshold(1e9, 0))"))
    assert "not the model" in evaluate_jones(cli, route, "sa")
    assert not jones.exists()


def test_a_row_from_add_to_that_mixes_two_networks_is_superseded(cli, jones):
    (file,) = jones.glob("scores/pgd10-*")
    score = Score.read(file)
    score.model_copy(update={"correct": "1" * len(score.correct)}).write(file)
    assert "not the model" in evaluate_jones(cli, "add-to", "sa")
    assert not jones.exists()


def test_a_model_in_several_files_is_rebuilt_from_its_run():
    restore("averaged")
    run = runs_by_row("results", "averaged").loc["half-step"]
    scores = api.evaluate(api.load_model(run.run), dataset="digits", eps=0.1, attacks=[], size=40)
    assert scores["sa"] == run.sa


@SLOW
def test_a_setting_that_a_method_has_gained_sets_no_pair_apart(cli):
    folder = restore("small")
    shutil.rmtree(next(folder.glob("runs/n-fgsm+qub-static-*")))
    launch(cli, "small", ["n-fgsm+qub-static"])
    text = (folder / "leaderboard.md").read_text("utf-8")
    assert "N-FGSM + QUB-static" in text.partition("What QUB changes")[2]
    assert "more than the loss" not in text


@pytest.mark.parametrize("table", [pytest.param("small", marks=SLOW), "defaults", pytest.param("averaged", marks=SLOW)])
def test_unfinished_runs_go_on_to_what_the_release_would_have_given(cli, table):
    restore(table)
    folders = run_folders()
    rows = HALF_TRAINED[table] + HALF_SCORED[table]
    launch(cli, table, rows)
    assert run_folders() == folders

    found = runs_by_row("results", table).loc[rows]
    expected = runs_by_row(undisturbed(table), table).loc[rows]
    assert expected.pgd10.notna().all()
    results = expected.columns.intersection(["sa", "pgd10", "aa", "aa_audited", "best_epoch"])
    # The releases left FGSM-UAP's own layer out of its cost.
    extra_cost = found.cost - expected.cost
    assert all(0 < extra < 1 if row.startswith("fgsm-uap") else abs(extra) < 1e-9 for row, extra in extra_cost.items())
    pd.testing.assert_frame_equal(found[results], expected[results], check_dtype=False)
    for row in rows:
        weights = [api.load_model(runs.run[row], "last").state_dict() for runs in (found, expected)]
        # Another processor rounds differently, and a sign step can magnify that.
        torch.testing.assert_close(*weights, atol=2e-3, rtol=0)
        # A run that had begun again would have the same weights, but only one slice.
        training = json.loads(Path(found.run[row], "train.json").read_text())
        assert len(training["slices"]) == (2 if row in HALF_TRAINED[table] else 1)


@pytest.mark.parametrize("release", [FIRST, SECOND])
@pytest.mark.parametrize(
    ("kind", "pattern"), [(Spec, "spec.json"), (Training, "train.json"), (Score, "scores/*"), (Request, "requests/*")]
)
def test_an_old_record_is_written_in_todays_format_with_the_same_meaning(tmp_path, release, kind, pattern):
    for file in release.glob(f"results/*/runs/*/{pattern}"):
        record = kind.read(file)
        record.write(tmp_path / "again.json", durable=False)
        assert json.loads((tmp_path / "again.json").read_text())["format"] == FORMAT
        assert kind.read(tmp_path / "again.json") == record


@pytest.mark.parametrize("release", [FIRST, SECOND])
def test_a_stored_run_has_the_id_in_the_name_of_its_folder(release):
    for file in release.glob("results/*/runs/*/spec.json"):
        assert file.parent.name.endswith(Spec.read(file).id)


def test_a_new_default_changes_neither_the_meaning_nor_the_id_of_a_stored_run(monkeypatch):
    file = min(FIRST.glob("results/small/runs/n-fgsm-seed*/spec.json"))
    assert "nesterov" not in file.read_text()
    monkeypatch.setattr(Train.model_fields["nesterov"], "default", True)
    try:
        for model in (Train, Recipe, Spec):
            model.model_rebuild(force=True)
        assert Train().nesterov
        spec = Spec.read(file)
    finally:
        monkeypatch.undo()
        for model in (Train, Recipe, Spec):
            model.model_rebuild(force=True)
    assert not spec.shared.train.nesterov
    assert file.parent.name.endswith(spec.id)


def test_every_key_of_the_recipe_has_a_baseline():
    assert set(flatten_dict(RECIPE_BASELINE)) == set(dotted_keys(Recipe))
