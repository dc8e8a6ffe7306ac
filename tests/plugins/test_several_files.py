"""A user's method, model or attack may be several files. All are hashed, and workers run them as they were."""

import json
import shutil
import subprocess
import sys

import pytest
import safetensors.torch
import torch

from bench import api
from bench.core.errors import BadInput
from bench.core.hashing import code_digest
from bench.plugins.code_hash import code_hash
from bench.plugins.importer import UserFunction, modules_of
from bench.plugins.registry import load_methods, read_plugins
from tests.support import TINY_FLAGS, fingerprint, finished, tiny_plan, work_here, write

METHOD = """
from methods import Method, register

@register("mine", qub=False)
class Mine(Method):
    def perturb(self, step):
        from sizes import SIZE
        return step.project(step.images + SIZE * step.eps)
"""
ATTACK = """
import torch, sizes

def hit(model, images, labels, eps):
    images = images.requires_grad_()
    (gradient,) = torch.autograd.grad(torch.nn.functional.cross_entropy(model(images), labels), images)
    return (images + sizes.SIZE * eps * gradient.sign()).clamp(0, 1)
"""
MODEL = """
from torch import nn
from sizes import SIZE

def make():
    return nn.Sequential(nn.Flatten(), nn.Linear(64, 16), nn.LeakyReLU(SIZE / 2), nn.Linear(16, 10))
"""
LOADING_MODEL = """
import json, safetensors.torch, torch
from pathlib import Path

HERE = Path(__file__).parent
SLOPE = json.loads((HERE / "net.json").read_text())

def make():
    model = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(64, 10), torch.nn.LeakyReLU(SLOPE))
    model[1].weight.data += {load}["weight"]
    return model
"""


@pytest.fixture
def code(tmp_path):
    """A folder that is neither the working one nor on Python's path."""
    for name, text in {"mine": METHOD, "atk": ATTACK, "net": MODEL, "sizes": "SIZE = 1"}.items():
        write(tmp_path / "code" / f"{name}.py", text)
    return tmp_path / "code"


def plan_of(code, results="results", *settings):
    own = f"model.name={code}/net.py:make", f"eval.attacks={code}/atk.py:hit"
    return tiny_plan(results, "mine", *own, *settings, plugins=[code / "mine.py"])


def hashes_of(plan):
    return plan.code(plan.specs[0]), plan.specs[0].model_code, plan.measurements[-1].code


def test_every_hash_follows_the_helper_s_code_but_not_its_comments_or_its_folder(code, tmp_path):
    before = hashes_of(plan_of(code))
    write(code / "sizes.py", "# a remark\nSIZE = 1")
    assert hashes_of(plan_of(shutil.copytree(code, tmp_path / "moved"))) == before
    write(code / "sizes.py", "SIZE = 0")
    assert all(old != new for old, new in zip(before, hashes_of(plan_of(code)), strict=True))


def test_edits_after_the_launch_change_no_result(code, tmp_path):
    (calm,) = finished(plan_of(code, "calm"))
    plan = plan_of(code)
    for file in code.glob("*.py"):
        file.write_text("SIZE = 0")
    (run,) = finished(plan)
    assert fingerprint(run) == fingerprint(calm)
    clean, attacked = (run.score(measurement).accuracy for measurement in plan.measurements)
    assert attacked < clean
    shutil.rmtree(code)
    assert api.load_model(run.path)[2].negative_slope == 0.5
    assert str(tmp_path) not in "".join(file.read_text() for file in run.path.glob("model*"))


@pytest.mark.slow
def test_local_workers_run_the_harness_and_the_attack_as_they_were_at_launch(code, cli, tmp_path):
    # The attack edits its own helper once seed 0 is being scored, and notes where the harness comes from.
    edit = f"    open({str(code / 'sizes.py')!r}, 'w').write('SIZE = 0')\n    open('seen', 'w').write(bench.__file__)\n"
    write(code / "atk.py", ATTACK.replace("sizes\n", "sizes, bench\n").replace("    images = ", edit + "    images = "))
    flags = "--grid", "no-at", *TINY_FLAGS, "--seeds", "0,1", "--workers", 1, f"--set=eval.attacks={code}/atk.py:hit"
    assert cli("run", *flags).status == 0
    (table,) = tmp_path.glob("results/*/leaderboard.json")
    (row,) = json.loads(table.read_text())["rows"]
    assert [run["atk_py_hit"] < run["sa"] for run in row["runs"]] == [True, True]
    assert "fatbench-code-" in (tmp_path / "seen").read_text()


@pytest.mark.parametrize(
    "files",
    [
        {"p/main.py": "from .h import f", "p/h.py": "f = lambda: 7"},
        {"p/main.py": "from . import h\nf = h.f", "p/h.py": "from p import f", "p/__init__.py": "f = lambda: 7"},
        {"p/q/main.py": "from ..h import f", "p/h.py": "f = lambda: 7"},
        {"p/main.py": "import sub.h\nf = sub.h.f", "p/sub/h.py": "f = lambda: 7"},
        {"p/main.py": "X = 1\nimport h\nf = h.f", "p/h.py": "import main\nf = lambda: 7 * main.X"},
        {"p/main.py": "import sys\nsys.path.append('far')\nfrom h import f", "far/h.py": "f = lambda: 7"},
        {"p/main.py": "import sys\nsys.path.insert(0, 'p')\nfrom h import f", "h.py": "", "p/h.py": "f = lambda: 7"},
        {"p/main.py": "from importlib import import_module\nf = import_module('a.h').f", "p/a/h.py": "f = lambda: 7"},
        {"p/main.py": "from importlib import *\nf = import_module(f'a.{chr(104)}').f", "p/a/h.py": "f = lambda: 7"},
        {"r/nets/main.py": "from nets.h import f", "nets/cache.py": "", "r/nets/h.py": "f = lambda: 7"},
        {"r/nets/main.py": "from nets import f", "r/nets/__init__.py": "f = lambda: 7"},
        {"r/src/nets/main.py": "from tools.h import f", "r/tools/h.py": "f = lambda: 7"},
        {"p/main.py": "from h import f", "h.py": "f = lambda: 7"},
        {"p/main.py": "import torch\nfrom h import f", "p/torch.py": "1 / 0", "p/h.py": "f = lambda: 7"},
    ],
)  # fmt: skip
def test_each_way_to_import_a_helper_is_followed(tmp_path, monkeypatch, files):
    monkeypatch.setattr(sys, "path", [str(tmp_path), *sys.path])
    for name, text in files.items():
        write(tmp_path / name, text)
    reference = f"{next(iter(files))}:f"
    function = UserFunction.read(reference)
    write(tmp_path / list(files)[-1], list(files.values())[-1].replace("7", "88"))
    edited = UserFunction.read(reference)
    assert (function.load()(), edited.load()()) == (7, 88)
    assert function.code.hash != edited.code.hash


def test_a_method_s_hash_leaves_out_its_neighbours_and_one_file_may_be_named_twice(tmp_path):
    first = write(tmp_path / "code" / "first.py", METHOD.replace("from sizes import SIZE", "SIZE = 1"))
    second = write(tmp_path / "code" / "second.py", METHOD.replace("mine", "other"))
    both = write(tmp_path / "code" / "both.py", "import first, second")
    registry = load_methods(read_plugins([both, first, second]))
    assert code_hash(registry["mine"].method) == code_digest(first)


def test_two_attack_files_of_one_name_are_two_columns(code, tmp_path):
    other = shutil.copytree(code, tmp_path / "weak")
    attacks = f"eval.attacks={code}/atk.py:hit,{other}/atk.py:hit"
    write(other / "sizes.py", "SIZE = 0")
    with pytest.raises(BadInput, match="both imported as sizes: rename one"):
        tiny_plan("results", "no-at", attacks)
    write(other / "atk.py", ATTACK.replace(", sizes", "").replace("sizes.SIZE", "0"))
    finished(tiny_plan("results", "no-at", attacks))
    row = api.leaderboards("results").popitem()[1].iloc[0]
    assert row.code_atk_py_hit < row.weak_atk_py_hit == row.sa


@pytest.fixture(params=["torch.load(HERE / 'init')", "safetensors.torch.load_file(HERE / 'init')"])
def loading(request, tmp_path):
    def start_from(value, slope=0.1):
        model = write(tmp_path / "code" / "net.py", LOADING_MODEL.format(load=request.param) + f"# {slope}")
        save = safetensors.torch.save_file if "safetensors" in request.param else torch.save
        save({"weight": torch.full((10, 64), value)}, model.with_name("init"))
        write(model.with_name("net.json"), str(slope))
        return tiny_plan("results", "no-at", f"model.name={model}:make")

    return start_from


def test_two_starting_points_never_share_a_table(loading):
    tables = [loading(*start).experiment_dir for start in [(0.0,), (0.1,), (0.0, 0.2), (0.0,)]]
    assert len(set(tables)) == 3
    assert tables[0] == tables[3]


def test_a_run_fails_while_a_loaded_file_is_not_that_of_its_launch(loading):
    plan = loading(0.0)
    loading(0.1)
    assert "which the model loads, has changed" in work_here(plan)[0]
    loading(0.0)
    assert work_here(plan) == [None]


def test_a_model_and_an_attack_share_the_file_that_both_import(code):
    write(code / "sizes.py", "from torch import nn\nSIZE = 1\nclass Layer(nn.Linear): pass")
    write(code / "net.py", MODEL.replace("import SIZE", "import SIZE, Layer").replace("nn.Linear(16", "Layer(16"))
    check = "    assert any(isinstance(each, sizes.Layer) for each in model.modules())\n    images = "
    write(code / "atk.py", ATTACK.replace("    images = ", check))
    assert work_here(plan_of(code)) == [None]


def test_a_seed_that_is_set_on_import_leaves_runs_their_own_weights(code, monkeypatch):
    write(code / "sizes.py", "import torch\ntorch.manual_seed(0)\nSIZE = 1")
    starts = []
    for seed in (0, 1):
        plan = plan_of(code, "results", f"seeds={seed}", "train.lr=1e-20")
        for name in modules_of(plan.model_source.code):  # as in a new worker
            del sys.modules[name]
        starts.append(api.load_model(finished(plan)[0].path)[1].weight)
    assert not starts[0].allclose(starts[1])


def test_a_plugin_may_put_its_library_on_the_path(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    write(tmp_path / "lib" / "far_sizes.py", "SIZE = 1")
    head = "import sys\nsys.path.append('lib')\nimport far_sizes\n"
    plugin = write(tmp_path / "code" / "mine.py", head + METHOD.replace("from sizes", "from far_sizes"))
    assert code_hash(load_methods(read_plugins([plugin]))["mine"].method) != code_digest(plugin)


def test_a_model_that_loads_nothing_keeps_the_hash_of_its_file(tmp_path):
    source = MODEL.replace("from sizes import SIZE", "SIZE = 1").replace(
        "nn.Flatten(),", "nn.Flatten(), nn.BatchNorm1d(64),"
    )
    plan = tiny_plan("results", "no-at", f"model.name={write(tmp_path / 'net.py', source)}:make")
    assert plan.specs[0].model_code == code_digest(tmp_path / "net.py")


@pytest.mark.parametrize("statement", ["from sizes", "from .sizes"])
def test_an_exported_model_takes_its_helpers_along(code, cli, tmp_path, statement):
    write(code / "net.py", MODEL.replace("from sizes", statement))
    code = code.rename(tmp_path / "nets")
    (run,) = finished(tiny_plan("results", "no-at", f"model.name={code}/net.py:make"))
    shutil.rmtree(code)
    assert cli("evaluate", run.path, "--attacks", "sa", "--export", "out").status == 0
    script = "import model; assert model.load_model()[2].negative_slope == 0.5"
    assert subprocess.run([sys.executable, "-c", script], cwd="out").returncode == 0
