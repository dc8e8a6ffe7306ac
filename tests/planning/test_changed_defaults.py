"""A launch never trains stored runs anew, only because a default has changed, without being told to."""

import json
import shlex
import shutil
from pathlib import Path

import pytest

from bench import api
from bench.core.errors import BadInput
from bench.records.run_folder import find_runs
from tests.support import ROOT

# What fbd673c planned for some launches, as the text of each spec.json by its path. See the README there.
PLANNED = json.loads((ROOT / "tests" / "released" / "fbd673c" / "planned.json").read_text("utf-8"))


def store(launch):
    """Lay out the runs of an old launch as if they had begun, and return the names of their folders."""
    for path, spec in PLANNED[launch].items():
        run = Path("results", path)
        run.mkdir(parents=True)
        (run / "spec.json").write_text(json.dumps(spec))
        shutil.copy(next(ROOT.glob("tests/released/fbd673c/results/defaults/runs/*/resume.pt")), run)
    return {Path(path).name for path in PLANNED[launch]}


def folders_of(cli, command):
    status, out, err = cli("run", *command)
    assert status == 0, err
    return {line.rpartition(" (")[2].removesuffix(")") for line in out.splitlines()}


@pytest.mark.parametrize("launch", PLANNED)
def test_one_command_goes_on_with_the_stored_runs_and_the_other_starts_new_ones(cli, monkeypatch, launch):
    monkeypatch.setattr("bench.launch.launcher._estimate", lambda *_: "")
    stored = store(launch)
    status, _, err = cli("run", *shlex.split(launch), "--dry-run")
    assert status == 2
    old, new = (shlex.split(line)[3:] for line in err.splitlines() if line.startswith("  python -m bench.run"))
    assert folders_of(cli, old) == stored
    assert not folders_of(cli, new) >= stored


def test_the_paper_s_protocol_finds_the_folder_that_cifar10_had(cli):
    stored = store("--protocol cifar10 --grid table1 --seeds 0")
    _, _, err = cli("run", "--protocol", "cifar10", "--grid", "table1", "--seeds", 0, "--dry-run")
    assert "python -m bench.run --grid table1 --seeds 0 --dry-run --protocol qub-cifar10\n" in err
    assert len(stored) == 31
    for run in find_runs(Path("results")):
        assert run.spec.published_in == "qub-cifar10"
        assert run.path.name.startswith(f"{run.spec.row.name}-seed0")
        assert ("You & Lee's version" in run.spec.row.title) == (
            run.spec.row.method not in ("no-at", "n-fgsm", "elle-a")
        )


@pytest.mark.parametrize("more", ["--grid nuat --seeds 1,2", "--grid sora --seeds 0"])
def test_more_seeds_or_rows_do_not_start_another_table_unasked(cli, more):
    store("--protocol cifar10 --grid table1 --seeds 0")
    status, _, err = cli("run", "--protocol", "cifar10", *more.split(), "--dry-run")
    assert status == 2
    assert f"{more} --dry-run --protocol qub-cifar10\n" in err


def test_the_trade_off_s_sweep_is_checked_as_any_launch(cli):
    settings = "--set", "train.epochs=1", "--set", "train.weight_averaging=0.9995"
    status, _, err = cli("analyze", "tradeoff", "--betas", 1, *settings)
    assert (status, "its initial weights would still make up" in err) == (2, True)


def test_the_python_api_gives_its_own_arguments():
    store("--protocol digits --grid nuat,fgsm-rs+qub-static,n-fgsm,gat@weight=3")
    with pytest.raises(
        BadInput, match=r"settings=\{'tuned': 'false', 'methods.nuat.variant': 'table1'\}.*new_defaults=True"
    ):
        api.run("nuat", protocol="digits")
