from pathlib import Path

import pytest

from bench.core.hashing import code_digest
from bench.launch.slurm.profile import load_profile
from bench.planning.planner import make_plan
from bench.planning.protocol import load_protocol, packaged_protocols
from bench.records.published import table1
from tests.data.test_large import mixed_sizes
from tests.reporting.records import fabricate
from tests.support import ROOT, finished, tiny_plan, write


def names(plan):
    return [spec.row.name for spec in plan.specs]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--grid", "n-fgms"], "did you mean 'n-fgsm'?"),
        (["--grid", "trades+qub-static"], "no QUB rows"),
        (["--grid", "zzz*"], "unknown row"),
        (["--grid", " , "], "the grid is empty"),
        (["--grid", "trades@bta=3"], "did you mean 'methods.trades.beta'?"),
        (["--set", "train.epoch=3"], "did you mean 'train.epochs'?"),
        (["--set", "train.epochs=0"], "greater than or equal to 1"),
        (["--set", "train.epochs"], "write KEY=VALUE"),
        (["--set", "train=3"], "train"),
        (["--set", "train.lr=nan"], "finite"),
        (["--set", "threat.eps=8"], 'did you mean "8/255"?'),
        (["--set", "threat.eps=2**-5"], "not a number or a fraction"),
        (["--set", "threat.eps=1/0"], "not a number or a fraction"),
        (["--set", "eval.attacks=pdg20"], "did you mean 'pgd20'?"),
        (["--set", "eval.attacks=autoattack"], "did you mean 'aa'?"),
        (["--set", "eval.pgd_step=0.5"], "pixel units"),
        (["--set", "methods.trads.beta=3"], "did you mean 'trades'?"),
        (["--set", "methods.trades.beta=-1"], "greater than or equal to 0"),
        (["--set", "model.name=resnet-18"], "did you mean 'resnet18'?"),
        (["--set", "model.name=wrn-33-10"], "the depth is one of"),
        (["--set", "data.name=cifar-10"], "did you mean 'cifar10'?"),
        (["--set", "select.size=5000"], "holds out all"),
        (["--set", "select.split=test", "--set", "eval.split=val"], "needs held-out images"),
        (["--set", "train.milestones=0.5"], "no effect with train.schedule=triangular"),
        (["--set", "train.optimizer=adam", "--sweep", "train.momentum=0.5,0.8"], "no effect"),
        (["--seeds", "0,x"], "seeds"),
        (["--seeds", ""], "seeds"),
        (["--seeds", ",".join(map(str, range(400)))], "over the limit of 10,000"),
        (["--sweep", "eval.size=1,2"], "cannot be swept"),
        (["--sweep", "noise=1,2"], "--sweep takes methods.NAME.SETTING"),
        (["--launcher", "slurm", "--workers", "2"], "--workers is for local runs"),
        (["--protocol", "cifar-10"], "did you mean 'cifar10'?"),
        (["--protocol", "absent.toml"], "there is no file"),
        (["--plugin", "absent.py"], "is not a Python file"),
        (["--launcher", "slurm"], "SLURM is not set up"),
        (["--cluster", ROOT / "slurm" / "minimal.toml"], "no SLURM controller answers"),
        (["--debug"], "--debug runs one row"),
    ],
)
def test_bad_input_is_refused_before_any_work(cli, tmp_path, arguments, message):
    status, out, err = cli("run", "--grid", "all", "--protocol", "digits", *arguments)
    assert (status, out) == (2, "")
    assert message in err
    assert not list(tmp_path.iterdir())


def test_a_dry_run_lists_the_runs_and_writes_nothing(cli, tmp_path):
    status, out, err = cli("run", "--grid", "table1", "--protocol", "cifar10", "--launcher", "slurm", "--dry-run")
    assert (status, len(out.splitlines())) == (0, 93)
    assert "93 tasks to train 93 runs" in err
    assert "--dependency=aftercorr:" in err
    assert "GPU-hours" in err
    assert not list(tmp_path.iterdir())


def test_the_default_protocol_is_named_in_the_first_line(cli):
    assert cli("run", "--grid", "no-at", "--dry-run").err.startswith(
        "Protocol digits, since there is no usable GPU. Choose"
    )
    assert cli("run", "--grid", "no-at", "--dry-run", "--launcher", "slurm").err.startswith("Protocol cifar10")


def test_identities_never_change():
    """Users' stored runs are found by these hashes."""
    grid = "n-fgsm,trades@beta=3@variant=table1,fgsm-pgi+qub-static@variant=table1"
    plan = make_plan("digits", grid, assignments=["tuned=false", "eval.aa_size=100"])
    assert [plan.specs[0].table_id, *(spec.id for spec in plan.specs)] == [
        "ddc281d4",
        "275448cf94",
        "620fa3b507",
        "5fd9ea9c76",
    ]
    assert [measurement.key for measurement in plan.measurements] == [
        "sa-500e8816",
        "pgd10-38b004ad",
        "pgd20-e3bdeee2",
        "pgd50-10-1ab27344",
        "aa-d6fd2b46",
    ]


def test_what_changes_an_identity(tmp_path):
    def identity(*settings, grid="trades"):
        plan = make_plan("digits", grid, assignments=["tuned=false", *settings], results=tmp_path)
        return plan.experiment_dir.name, plan.specs[0].id

    usual = identity()
    assert usual[0] == "digits"
    for same in ("eval.size=7", "eval.eps=0.1", "threat.eps=1/5", "methods.trades.beta=6", "data.train_size=99999"):
        assert identity(same)[1] == usual[1], same
    for shared in ("train.lr=0.2", "select.every=3", "train.precision=auto", "threat.eps=0.1"):
        folder, run = identity(shared)
        assert folder.startswith("digits-")
        assert run != usual[1]
    assert identity("methods.trades.beta=3") == identity(grid="trades@beta=3.0") != usual
    assert identity("methods.trades.beta=3")[0] == "digits"


def test_an_edited_protocol_file_gets_a_new_folder(tmp_path):
    file = write(tmp_path / "mine.toml", 'extends = "digits"\ntrain.epochs = 1\neval.attacks = []')
    (first,) = finished(make_plan(file, "no-at"))
    write(file, 'extends = "digits"\ntrain.epochs = 2')
    assert first.experiment_dir.name == "mine" != make_plan(file, "no-at").experiment_dir.name


def test_grids_and_sweeps(tmp_path):
    assert names(tiny_plan(tmp_path, "table1")) == list(table1())
    assert names(tiny_plan(tmp_path, "n-fgsm+*, no-at,no-at")) == [
        "n-fgsm+qub-static",
        "n-fgsm+qub-decreasing",
        "no-at",
    ]
    swept = tiny_plan(tmp_path, "trades,no-at", sweeps=["methods.trades.beta=1,6", "train.lr=0.05,0.2"])
    assert names(swept) == [
        *("trades@beta=1", "trades@beta=1@train.lr=0.2", "trades", "trades@train.lr=0.2"),
        *("no-at", "no-at@train.lr=0.2"),
    ]
    assert swept.specs[1].recipe.train.lr == 0.2
    assert names(tiny_plan(tmp_path, ",".join(names(swept)))) == names(swept)


def test_qub_cifar10_is_the_paper_s_protocol():
    plan = make_plan("qub-cifar10", "table1")
    rows = {spec.row.name: spec for spec in plan.specs}
    assert {name: spec.row.changes for name, spec in rows.items() if spec.row.changes} == {
        "free-at": {"train.lr": 0.04},
        "free-at+qub-static": {"train.lr": 0.04},
        "free-at+qub-decreasing": {"train.lr": 0.04},
        "fgsm-pgi+qub-static": {"weight": 12.5},
        "fgsm-uap+qub-static": {"weight": 15},
    }
    assert sorted({spec.seed for spec in plan.specs}) == [0, 508, 706]
    assert [(m.name, m.size) for m in plan.measurements] == [
        (n, 10_000) for n in ("sa", "pgd10", "pgd20", "pgd50-10", "aa")
    ]
    assert all(spec.published_in == "qub-cifar10" for spec in plan.specs)
    assert make_plan("qub-cifar10", "gat", assignments=["train.precision=fp32"]).specs[0].published_in
    assert not make_plan("qub-cifar10", "gat", assignments=["train.epochs=30"]).specs[0].published_in
    assert not any(spec.published_in for spec in make_plan("qub-cifar10", "gat@weight=1,gat@variant=official").specs)


@pytest.mark.parametrize("name", packaged_protocols())
def test_every_protocol_plans(name):
    mixed_sizes(Path("data/imagenet100"))  # the user's own folder, which is too small to hold out 1,000 images
    plan = make_plan(
        name, "table1", assignments=["select.size=4", "data.classes=none"] if name == "imagenet100" else []
    )
    assert len(plan.specs) == (5 if plan.protocol.settings.threat.norm == "l2" else 31) * len(
        plan.protocol.settings.seeds
    )
    assert plan.specs[0].published_in == (name if name == "qub-cifar10" else None)


def test_a_warning_names_its_rows_once_for_all_seeds(cli):
    flags = (
        "--protocol",
        "digits",
        "--grid",
        "free-at*@variant=table1",
        "--seeds",
        "0,1",
        "--set",
        "train.epochs=5",
        "--dry-run",
    )
    warned = [line.split(": ")[1] for line in cli("run", *flags).err.splitlines() if line.startswith("warning")]
    assert warned == ["free-at@variant=table1 and 1 more row", "free-at+qub-decreasing@variant=table1"]


def test_a_run_is_found_again_when_its_setting_moves_into_the_protocol(tmp_path):
    file = write(tmp_path / "mine.toml", 'extends = "digits"\ntrain.epochs = 1\neval.attacks = []')
    (swept,) = finished(make_plan(file, "n-fgsm@noise=1"))
    write(file, file.read_text() + "\nmethods.n-fgsm.noise = 1")
    for settings in ([], ["data.train_size=99999"]):
        assert finished(make_plan(file, "n-fgsm", assignments=settings)) == [swept]


@pytest.mark.parametrize("save", [lambda text: text.replace("\n", "\r\n"), lambda text: "\ufeff" + text, str])
def test_files_as_users_save_them(tmp_path, save):
    folder = tmp_path / "données d'été"
    folder.mkdir()
    for original in (packaged_protocols()["cifar10"], ROOT / "slurm" / "full.toml"):
        (folder / original.name).write_bytes(save(original.read_text()).encode())
    assert load_protocol(folder / "cifar10.toml") == load_protocol("cifar10")
    assert load_profile(folder / "full.toml") == load_profile(ROOT / "slurm" / "full.toml")


def test_an_empty_file_does_not_pass_for_the_paper_s_protocol(cli, tmp_path):
    assert "sets nothing" in cli("run", "--grid", "all", "--protocol", write(tmp_path / "mine.toml", "")).err


def test_extending_and_its_loop(cli, tmp_path):
    write(tmp_path / "sub" / "base.toml", 'extends = "cifar10"\n[train]\nepochs = 30')
    child = load_protocol(write(tmp_path / "sub" / "child.toml", 'extends = "base.toml"\n[train]\nlr = 0.2'))
    assert (child.settings.train.epochs, child.settings.train.lr, child.settings.seeds) == (30, 0.2, (0, 508, 706))
    write(tmp_path / "sub" / "base.toml", 'extends = "child.toml"')
    assert "extending itself" in cli("run", "--grid", "all", "--protocol", "sub/child.toml").err


def test_the_code_hash_ignores_comments_only(tmp_path):
    def hashed(source):
        return code_digest(write(tmp_path / "code.py", source))

    assert hashed('"""One."""\nx = (1)  # why\n') == hashed("x = 1") != hashed("x = 2")
    assert len({hashed(f"x = {value}") for value in ("0", "None", "False", "''", "[]")}) == 5


def test_replays_that_miss_the_schedule_are_noted(tmp_path):
    def warnings(epochs, grid="free-at*@variant=table1"):
        return [spec.row.caveat for spec in tiny_plan(tmp_path, grid, f"train.epochs={epochs}").specs]

    assert warnings(100) == warnings(30, "free-at*") == [None] * 3
    assert all("updates of 24 epochs, not 30" in warning for warning in warnings(30))
    assert [warning and "keeps its first weight" in warning for warning in warnings(8)] == [None, None, True]


@pytest.mark.parametrize(
    ("row", "length", "setting"),
    [
        ("trades-awp", "train.epochs=9", "awp_warmup = 9"),
        ("trades-awp", "train.epochs=10", None),
        ("atas", "train.epochs=5", "warmup_epochs = 5"),
        ("atas", "train.budget=25", "warmup_epochs = 5"),
        ("atas", "train.budget=30", None),
        ("atas@warmup_epochs=0", "train.epochs=1", None),
    ],
)
def test_a_run_that_never_gets_past_its_warm_up_is_noted(tmp_path, row, length, setting):
    caveat = make_plan("digits", row, assignments=[length, "tuned=false"], results=tmp_path).specs[0].row.caveat
    assert (caveat and caveat.partition(",")[0]) == (setting and f"With {setting}")


def test_runs_that_another_folder_already_has_are_named(cli, tmp_path):
    fabricate(make_plan("digits", "gat,nuat"))
    file = write(tmp_path / "mine.toml", 'extends = "digits"\nmethods.nuat.weight = 1')
    err = cli("run", "--protocol", file, "--grid", "gat,nuat", "--dry-run").err
    assert "already has 1 run that this would train again" in err


def test_a_protocol_file_keeps_its_folder_when_it_is_renamed_but_a_copy_gets_its_own(tmp_path):
    file = write(tmp_path / "draft.toml", 'extends = "digits"')
    folder = fabricate(make_plan(file, "gat"))
    copy = write(tmp_path / "final.toml", 'extends = "digits"')
    assert make_plan(copy, "gat").experiment_dir.name == "final"
    file.unlink()
    assert make_plan(copy, "gat").experiment_dir == folder


def test_the_pgd_step_is_in_pixel_units_at_any_eps(tmp_path):
    pgd = tiny_plan(tmp_path, "no-at", "eval.pgd_step=0.01", "eval.eps=0.1").measurements[-1]
    assert pgd.pgd_step * pgd.eps == pytest.approx(0.01)
