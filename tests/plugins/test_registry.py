import subprocess
import sys

import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy

import methods
from bench import api
from bench.core.config import Train
from bench.core.errors import BadInput
from bench.core.migrate import LATER_BUILT_INS
from bench.planning.grid import registered_rows
from bench.plugins.registry import load_methods, read_plugins
from bench.records.published import table1
from bench.training.learner import NetworkLearner
from bench.training.randomness import NoiseSource
from methods import Noise, Step
from tests.support import CPU, ROOT, environment, finished, tiny_plan, work_here, write

ZEROGRAD = ROOT / "docs" / "examples" / "zerograd.py"
HEAD = "import torch\nfrom methods import Method, register\n"
MINIMAL = HEAD + "@register({name!r})\nclass Mine(Method):\n    def perturb(self, step): return step.images\n"


def test_the_packaged_rows_begin_with_table_1():
    rows = registered_rows(load_methods())
    assert list(rows)[:31] == list(table1())
    assert all(rows[name].entry.method.steps == figures.get("steps", 0) for name, figures in table1().items())


def test_every_later_method_yields_its_name_and_marks_its_qub_rows():
    registry = load_methods()
    assert {entry.name for entry in registry.values()} - table1().keys() == LATER_BUILT_INS
    assert {name for name, entry in registry.items() if entry.qub_is_extension} == LATER_BUILT_INS - {"trades-awp"}


def test_a_subclass_is_not_taken_to_be_defined_for_its_parent_s_norms(tmp_path):
    source = HEAD + "from methods.pgd_at import PGDAT\n@register('mine')\nclass Mine(PGDAT): pass\n"
    registry = load_methods(read_plugins([write(tmp_path / "mine.py", source)]))
    assert (registry["mine"].norms, registry["pgd-at"].norms) == (("linf",), ("linf", "l2"))


def test_methods_never_import_the_harness():
    code = (
        "import importlib, pkgutil, sys, methods\n"
        "for m in pkgutil.walk_packages(methods.__path__, 'methods.'): importlib.import_module(m.name)\n"
        "assert 'bench' not in sys.modules"
    )
    assert subprocess.run([sys.executable, "-c", code], env=environment()).returncode == 0


@pytest.mark.parametrize("plugins", [[], [ZEROGRAD]])
def test_zerograd_is_what_its_paper_says(plugins):
    model, images, labels, eps = (
        nn.Sequential(nn.Flatten(), nn.Linear(100, 5)),
        torch.rand(4, 1, 10, 10),
        torch.arange(4),
        0.1,
    )
    step = Step(
        images=images, labels=labels, indices=labels, eps=eps, epoch=0, epochs=1, batch_index=0,
        noise=Noise(NoiseSource.seeded(0, CPU), images.shape), crops=None, _norm="linf",
        _learner=NetworkLearner(model, images, Train(), "fp32"), _smoothing=0, _qub_share=None,
    )  # fmt: skip
    found = load_methods(read_plugins(plugins))["zerograd"].method().perturb(step)

    start = (images + eps * (2 * NoiseSource.seeded(0, CPU).rand(images.shape) - 1)).clamp(0, 1).requires_grad_()
    gradient = torch.autograd.grad(cross_entropy(model(start), labels), start)[0].flatten(1)
    gradient.scatter_(1, gradient.abs().argsort(1)[:, :35], 0)
    expected = (images + (start + 2 * eps * gradient.sign().view_as(images) - images).clamp(-eps, eps)).clamp(0, 1)
    torch.testing.assert_close(found, expected)


def test_a_plugin_gets_its_qub_rows_free(tmp_path):
    runs = finished(tiny_plan(tmp_path, "zerograd*", plugins=[ZEROGRAD]))
    assert [(run.spec.row.name, run.training().cost) for run in runs] == [
        ("zerograd", 5),
        ("zerograd+qub-static", 8),
        ("zerograd+qub-decreasing", 8),
    ]


def test_a_file_dropped_in_methods_joins(tmp_path, monkeypatch):
    write(tmp_path / "more" / "dropped.py", MINIMAL.format(name="dropped"))
    monkeypatch.setattr(methods, "__path__", [*methods.__path__, str(tmp_path / "more")])
    assert "dropped+qub-static" in registered_rows(load_methods())


@pytest.mark.parametrize("file", ["a_dropped_one", "z_dropped_one"])
def test_a_file_dropped_in_methods_keeps_its_name_and_its_runs(tmp_path, monkeypatch, file):
    write(tmp_path / "more" / f"{file}.py", MINIMAL.format(name="mart"))
    monkeypatch.setattr(methods, "__path__", [*methods.__path__, str(tmp_path / "more")])
    plan = tiny_plan(tmp_path, "mart")
    assert (plan.registry["mart"].method.__name__, plan.specs[0].row.built_in) == ("Mine", False)


def test_an_entry_point_joins(tmp_path, monkeypatch):
    write(tmp_path / "theirs.py", MINIMAL.format(name="installed"))
    write(tmp_path / "theirs-1.dist-info" / "METADATA", "Metadata-Version: 2.1\nName: theirs\nVersion: 1\n")
    write(tmp_path / "theirs-1.dist-info" / "entry_points.txt", "[fatbench.methods]\ntheirs = theirs\n")
    monkeypatch.syspath_prepend(tmp_path)
    assert "installed+qub-decreasing" in registered_rows(load_methods())


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (MINIMAL.format(name="trades"), "'trades' is already taken"),
        (MINIMAL.format(name="My Method"), "lower-case"),
        ("import torch\nimport nothing_like_it\n", "at line 2: ModuleNotFoundError"),
        ("def broken(:\n", "SyntaxError"),
        ("import sys; sys.exit(3)", "SystemExit"),
        (HEAD + "register('mine', norms='l2')", "give a list"),
        (HEAD, "registers no method"),
        (HEAD + "@register('idle')\nclass Idle(Method): pass\n", "must define perturb"),
    ],
)
def test_a_bad_plugin_is_refused(tmp_path, source, message):
    with pytest.raises(BadInput, match=message):
        load_methods(read_plugins([write(tmp_path / "mine.py", source)]))


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ("def loss(self, step): return step.cross_entropy(step.logits(step.images))", "would train without QUB"),
        ("def perturb(self, step): self.late = torch.nn.Linear(1, 1); return step.images", "that prepare() assigns"),
        ("def update(self, step): pass", "must call step.descend"),
        ("def perturb(self, step): self.seen = {1}; return step.images", "self.seen holds a set"),
        ("def loss(self, step): return step.objective(step.logits(step.images, 'test'))", '"train" or "eval"'),
    ],
)
def test_a_mistake_that_would_give_wrong_numbers_fails_the_run(tmp_path, body, cause):
    plugin = write(tmp_path / "mine.py", f"{HEAD}@register('mine')\nclass Mine(Method):\n    {body}\n")
    assert cause in work_here(tiny_plan(tmp_path, "mine+qub-static", plugins=[plugin]))[0]


def test_a_plugin_stays_out_of_the_next_plan(tmp_path):
    plugin = write(tmp_path / "mine.py", MINIMAL.format(name="mine"))
    assert len(tiny_plan(tmp_path, "all", plugins=[plugin]).specs) == 77
    assert len(tiny_plan(tmp_path, "all").specs) == 74


def test_two_plans_may_have_two_methods_of_one_name(tmp_path):
    other = write(tmp_path / "other.py", MINIMAL.format(name="zerograd"))
    plans = [tiny_plan(tmp_path / file.stem, "zerograd", plugins=[file]) for file in (ZEROGRAD, other)]
    assert [finished(plan)[0].training().cost for plan in plans] == [5, 3]
    with pytest.raises(BadInput, match="already taken"):
        load_methods(read_plugins([ZEROGRAD, other]))


def test_a_method_of_the_calling_script_is_refused_with_the_reason(tmp_path):
    @methods.register("in-a-cell")
    class InACell(methods.Method):
        def perturb(self, step):
            return step.images

    with pytest.raises(BadInput, match="keep the class in a file of its own"):
        tiny_plan(tmp_path, "in-a-cell+qub-static")


def test_a_plugin_wins_over_a_later_built_in_and_their_runs_stay_apart(tmp_path):
    plugins = [write(tmp_path / "mine.py", MINIMAL.format(name="zerograd"))]
    (stored,) = finished(tiny_plan(tmp_path, "zerograd", plugins=plugins))
    finished(tiny_plan(tmp_path, "zerograd"))
    assert work_here(tiny_plan(tmp_path, "zerograd", plugins=plugins)) == []
    (board,) = api.leaderboards(stored.experiment_dir).values()
    assert board.cost.to_dict() == {"zerograd": 3, "zerograd@built-in": 5}
