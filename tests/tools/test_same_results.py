"""--same-results keeps the runs of an edited method only if the edit changes no result."""

import shutil
import subprocess

import pytest

from bench.core.snapshot import snapshot
from bench.launch import launcher
from bench.launch.prepare import missing_work
from bench.records.locks import Lock
from bench.records.run_folder import find_runs
from bench.tools.same_results import comparison, miniature
from tests.support import (
    TINY_FLAGS,
    command,
    environment,
    fingerprint,
    finished,
    in_this_process,
    tiny_plan,
    write,
)

OLD = """
import torch
from methods import Method, register

def rescue(images):
    return images.flip(0)

@register("mine", title="Mine", qub=False)
class Mine(Method):
    noise: float = 0.5

    def prepare(self, setup):
        self.head = torch.nn.Linear(setup.features, setup.classes)
        self.optimizer = torch.optim.Adam(self.head.parameters(), 1e-3)
        self.memory = setup.zeros(setup.samples, *setup.image_shape)

    def perturb(self, step):
        start = step.images + self.memory[step.indices] + step.noise.uniform(self.noise * step.eps)
        gradient = step.input_gradient(start, "eval").clamp(-50, 50)
        if gradient.isnan().any():
            return rescue(step.images)
        adversarial = step.project(start + step.eps * gradient.sign())
        self.memory[step.indices] = adversarial - step.images
        return adversarial

    def update(self, step):
        logits, features = step.logits_and_features(self.perturb(step))
        loss = step.objective(logits) + step.cross_entropy(self.head(features))
        self.optimizer.zero_grad()
        step.descend(loss)
        self.optimizer.step()
"""
SETTING = {
    "    noise: float = 0.5\n": "    noise: float = 0.5\n    head_lr: float = 1e-3\n",
    "(), 1e-3": "(), self.head_lr",
}
NO_BRANCH = {"        if gradient.isnan().any():\n            return rescue(step.images)\n": ""}
EPOCHS = "train.epochs=4"


def edited(changes):
    text = OLD
    for old, new in changes.items() if isinstance(changes, dict) else changes:
        assert old in text
        text = text.replace(old, new)
    return text


def before_descent(*lines):
    return {"        step.descend(": "".join(f"        {line}\n" for line in lines) + "        step.descend("}


class ThisProcess:
    """Stands for a child process, which takes seconds to start."""

    def __init__(self, _environment): ...

    def call(self, function, *arguments):
        return function(*arguments)

    def close(self): ...


@pytest.fixture
def launch(cli, monkeypatch, tmp_path):
    """Launches the plug-in with these edits."""
    monkeypatch.setattr(launcher, "run_locally", in_this_process)
    monkeypatch.setattr(comparison, "ChildProcess", ThisProcess)

    def call(changes, *flags):
        write(tmp_path / "mine.py", edited(changes))
        return cli("run", "--plugin", "mine.py", "--grid", "mine", *TINY_FLAGS, "--set", EPOCHS, *flags)

    return call


@pytest.fixture(scope="module")
def old_results(tmp_path_factory):
    folder = tmp_path_factory.mktemp("old")
    finished(tiny_plan(folder / "results", "mine", EPOCHS, plugins=[write(folder / "mine.py", OLD)]))
    return folder / "results"


@pytest.fixture
def results(old_results, tmp_path):
    """A finished run of the old code, copied from another folder."""
    return shutil.copytree(old_results, tmp_path / "results")


def only_run(results):
    (run,) = find_runs(results)
    return run


def contents(folder):
    return {file: file.read_bytes() for file in folder.rglob("*") if file.is_file()}


def test_a_constant_becomes_a_setting_and_nothing_is_retrained(launch, results, tmp_path):
    before = only_run(results)
    identity, old_code, result = before.spec.id, before.training().code, fingerprint(before)
    assert str(results.parent.parent) not in before.method_file.read_text()
    assert "--same-results" in launch(SETTING).err

    files = contents(results)
    assert "1 run would be kept" in launch(SETTING, "--same-results", "--dry-run").err
    assert contents(results) == files

    kept = launch(SETTING, "--same-results", "--redo")
    assert "agree bit for bit through 4 epochs" in kept.err
    assert "0 to do" in kept.err
    run = only_run(results)
    plan = tiny_plan(results, "mine", EPOCHS, plugins=[tmp_path / "mine.py"])
    assert (run.spec.id, fingerprint(run)) == (identity, result)
    assert run.spec.row.settings == {"noise": 0.5, "head_lr": 1e-3}
    assert [(each.old_code, each.new_code) for each in run.spec.same_results] == [(old_code, plan.code(run.spec))]
    assert not missing_work(plan, redo=True)
    assert "has changed" not in launch(SETTING).err
    assert "the same bits in a miniature run" in (run.experiment_dir / "leaderboard.csv").read_text()

    (retrained,) = finished(tiny_plan(tmp_path / "again", "mine", EPOCHS, plugins=[tmp_path / "mine.py"]))
    assert fingerprint(retrained) == result

    assert launch(SETTING | before_descent("step.log(loss=loss)"), "--same-results").status == 0
    first, second = only_run(results).spec.same_results
    assert first.new_code == second.old_code


@pytest.mark.parametrize(
    "changes",
    [
        {"    noise:": "    doubled: bool = False\n    noise:"}
        | before_descent("if self.doubled:", "    loss = 2 * loss"),
        {"    noise:": "    late: float = 0.0\n    noise:"}
        | before_descent("if self.late > 0 and loss > 3:", "    loss = self.late * loss"),
        {"    noise:": "    limit: float = 100 / 2\n    noise:", "(-50, 50)": "(-self.limit, self.limit)"},
        before_descent("step.log(loss=loss)") | {'"Mine"': '"Ours"'},
        before_descent("if loss < 0:", "    raise ValueError('negative')"),
        {"def rescue": "class Other(Method):\n    def loss(self, step):\n        return 7\n\ndef rescue"},
    ],
    ids=["switch", "weight-of-zero", "bound-as-setting", "log-and-title", "new-check", "another-class"],
)
def test_edits_that_change_nothing_are_kept(launch, results, changes):
    result = launch(changes, "--same-results")
    assert result.status == 0, result.err
    assert len(only_run(results).spec.same_results) == 1


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        (SETTING | {"head_lr: float = 1e-3": "head_lr: float = 1.001e-3"}, "differ in epoch 1 of 4"),
        (before_descent("if step.epoch == step.epochs - 1:", "    loss = loss * 1.000001"), "differ in epoch 4 of 4"),
        (before_descent("if (step.epoch, step.batch_index) == (2, 3):", "    self.memory.zero_()"), "epoch 4 of 4"),
        (before_descent("loss = 2 * loss - loss.detach()"), "gradients"),
        (before_descent("step.logits(step.images, 'eval')"), "in their cost"),
        ({'start, "eval"': 'start, "train"'}, "differ in epoch 1"),
        ({"noise: float = 0.5": "noise: float = 0.25"}, "noise = 0.5 and the new code noise = 0.25"),
        ({"    noise:": "    selects_on = 'clean'\n    noise:"}, "selects_on = robust"),
        ({"(-50, 50)": "(-5, 5)"}, "the old code has -50, 50 and the new code -5, 5"),
        ({"    noise:": "    limit: float = 5\n    noise:", "(-50, 50)": "(-self.limit, 50)"}, "has -50 and the new"),
        ({"images.flip(0)": "images"}, "line 21 of mine.py in the new code, which the miniature never reached"),
        (before_descent("if loss < 0.01:", "    loss = -loss"), "never reached"),
        (NO_BRANCH, "in the old code"),
        (before_descent("step.weights()['layer4']"), "the new code fails in a miniature: KeyError"),
        (before_descent("loss = loss * float('nan')"), "the new code fails in a miniature: Diverged"),
        (SETTING | {"qub=False": "qub=False, defaults={'data=digits': {'head_lr': 0.1}}"}, "makes it another run"),
    ],
)
def test_an_edit_that_may_change_results_is_refused_and_nothing_is_touched(launch, results, changes, cause):
    files = contents(results)
    result = launch(changes, "--same-results")
    assert result.status == 2
    assert cause in result.err
    assert contents(results) == files


SIZE = "size = logits.abs().mean()"
PENALTY = "loss = loss + logits.pow(2).mean()"
LARGEST = {"abs().mean()": "abs().max()"}
LIMIT = {
    "    noise:": "    limit: PositiveFloat = 60\n    noise:",
    "import torch": "import torch\nfrom pydantic import PositiveFloat",
}
HELPER = {"def rescue": "def size_of(logits):\n    return logits.abs().mean()\n\ndef rescue"}


@pytest.mark.parametrize(
    ("old", "edit", "is_kept"),
    [
        (before_descent(SIZE, "if size > 60:", f"    {PENALTY}"), LARGEST, False),
        (before_descent(SIZE, "if size < 60:", f"    {PENALTY}"), LARGEST, False),
        (before_descent(SIZE, f"if size > 60: {PENALTY}"), LARGEST, False),
        (before_descent(SIZE, "loss = 2 * loss if size > 60 else loss"), LARGEST, False),
        (before_descent("if size_of(logits) > 60:", f"    {PENALTY}") | HELPER, LARGEST, False),
        (before_descent(SIZE, "if step.batch_index % 2:", f"    {PENALTY}"), LARGEST, True),
        (before_descent(SIZE, "if size > 60:", f"    {PENALTY}"), {"> 60": "> self.limit"} | LIMIT, True),
        (
            before_descent(SIZE, "if size > LIMIT:", f"    {PENALTY}") | {"def rescue": "LIMIT = 60\ndef rescue"},
            {"LIMIT = 60": "", "LIMIT": "self.limit"} | LIMIT,
            True,
        ),
    ],
    ids=["never", "always", "one-line", "expression", "helper", "both-sides", "to-setting", "named-to-setting"],
)
def test_what_feeds_a_branch_must_stay_unless_the_miniature_takes_both_sides(launch, old, edit, is_kept):
    launch(NO_BRANCH | old, "--stop-after", 1)
    result = launch([*(NO_BRANCH | old).items(), *edit.items()], "--stop-after", 1, "--same-results")
    assert ("will be kept" if is_kept else "which the miniature never reached") in result.err


def test_a_shortened_miniature_has_every_epoch_and_every_batch_index(launch, monkeypatch):
    monkeypatch.setattr(miniature, "BATCHES", 1)
    flags = "--set", "train.batch_size=16", "--stop-after", 1
    launch({}, *flags)
    for condition, epoch in (("step.epoch == 2", 3), ("step.epoch and step.batch_index == 9", 4)):
        result = launch(before_descent(f"loss = loss * (2 if {condition} else 1)"), *flags, "--same-results")
        assert f"differ in epoch {epoch} of 4" in result.err


def test_with_redo_a_run_that_differs_is_trained_again(launch, results):
    result = launch({'start, "eval"': 'start, "train"'}, "--same-results", "--redo")
    assert result.status == 0
    assert "1 to do" in result.err
    assert not only_run(results).spec.same_results


def test_a_half_trained_run_goes_on_to_the_undisturbed_result(launch, old_results, tmp_path):
    launch(NO_BRANCH, "--stop-after", 2)
    renamed = launch(NO_BRANCH | {"self.memory": "self.store"}, "--same-results")
    assert renamed.status == 2
    assert "differs in self.memory, self.store" in renamed.err

    assert launch(NO_BRANCH | SETTING | {"adversarial": "attacked"}, "--same-results").status == 0
    run = only_run(tmp_path / "results")
    assert fingerprint(run) == fingerprint(only_run(old_results))
    assert len(run.training().slices) == 2
    assert len(run.spec.same_results) == 1


def test_a_run_without_a_copy_of_its_code_gets_one_from_a_launch_of_that_code(launch, results):
    only_run(results).method_file.unlink()
    launch(SETTING)
    assert "has no copy of its code" in launch(SETTING, "--same-results").err
    launch({})
    assert launch(SETTING, "--same-results").status == 0


def test_a_copy_that_is_not_the_runs_code_is_refused(launch, results):
    run = only_run(results)
    code = run.training().code
    for file in (run.method_file, run.training_file):
        file.write_text(file.read_text().replace(code, "0123456789"))
    assert "does not give the code that was hashed" in launch(SETTING, "--same-results").err


def test_a_running_run_is_refused(launch, results):
    with Lock.wait_for(only_run(results).locks, "train"):
        assert "queued or running" in launch(SETTING, "--same-results").err


def test_a_paper_takes_the_kept_runs(launch, results, cli, tmp_path):
    settings = dict(setting.split("=") for setting in (*TINY_FLAGS[4::2], EPOCHS))
    lines = "\n".join(f'{key} = "{value}"' for key, value in settings.items())
    experiment = f'[experiments.main]\nprotocol = "digits"\n[experiments.main.set]\n{lines}'
    table = '[tables.main]\nrows = ["mine"]\ncolumns = ["sa", "pgd10"]'
    write(tmp_path / "paper.toml", f'plugins = ["mine.py"]\n{experiment}\n{table}')
    launch(SETTING)
    assert "--redo" in "".join(cli("paper", "paper.toml")[1:])
    launch(SETTING, "--same-results")
    built = cli("paper", "paper.toml")
    assert built.status == 0, built.err


def test_an_edit_of_a_file_that_the_harness_imports_is_seen(tmp_path):
    """`methods` imports awp.py itself, so the old version must be in place before anything else is loaded."""
    finished(tiny_plan(tmp_path / "results", "pgd-at-awp@steps=1"))
    snapshot(tmp_path / "code")
    file = tmp_path / "code" / "methods" / "awp.py"
    write(file, file.read_text().replace("step.epoch >= self.awp_warmup", "step.epoch == self.awp_warmup"))
    words = command("run", "--grid", "pgd-at-awp@steps=1", *TINY_FLAGS, "--same-results")
    result = subprocess.run(words, env=environment(tmp_path / "code"), capture_output=True, text=True)
    assert result.returncode == 2
    assert "the miniatures differ in epoch 2 of 3" in result.stderr
