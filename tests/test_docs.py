"""The docs' commands, run in order on protocols that are shrunk to a few steps."""

import re
import shlex
import shutil
import socket
from importlib.resources import files
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest
import torch

import methods
from bench import api
from bench.core.config import Model, Protocol
from bench.core.parsing import dotted_keys
from bench.data.sources import DataSource
from bench.launch import launcher
from bench.launch.slurm.profile import Profile
from bench.models.zoo import build_model
from bench.planning import checkpoint_list, protocol
from bench.reporting.paper import config
from bench.tools.doctor.checks import Doctor
from bench.tools.speed import benchmark
from tests.support import ROOT, in_this_process, require, write

PAGES = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/*.md"))]
TUTORIAL = ROOT / "docs" / "tutorial.md"  # it has a test of its own
LISTS = ROOT / "docs" / "checkpoints.md"  # its TOML is a list of checkpoints, which its commands run
WITH_A_METHOD = ROOT / "README.md", ROOT / "docs" / "plugins.md"  # their first Python block is half_step.py
SHRUNK = """
data = { name = "digits", train_size = 64 }
model.name = "digits-cnn"
threat.eps = 0.2
train = { epochs = 1, batch_size = 32, lr = 0.05, precision = "fp32" }
select = { split = "val", size = 16 }
eval = { size = 8, aa_size = 1, attacks = ["pgd10", "aa"] }
"""
# Later flags win.
SMALLER = {
    "evaluate": "--size 4 --attacks pgd10",
    "speed": "--protocol digits --rounds 1 --images 4 --only scoring",
    "masking": "--size 4",
    "sparsity": "--size 2",
    "tightness": "--lambdas 3 --epochs 1",
    "transfer": "--size 8",
    "run": "--no-figures",
    "tune": "--trials 2 --images 8 --no-figures",
}
REAL_DATA = ("--dataset cifar10", "robustbench:", "tightness", "mnist", "data/checkpoints")


def test_contributing_names_only_files_that_exist():
    paths = re.findall(r"`((?:bench|methods|tests|docs)/[a-z_0-9/.-]+)`", (ROOT / "CONTRIBUTING.md").read_text("utf-8"))
    assert paths
    assert [path for path in paths if not (ROOT / path).exists()] == []


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text("utf-8"), re.DOTALL | re.MULTILINE)


def commands(page):
    lines = "".join(blocks(page, "sh")).replace("\\\n", " ").splitlines()
    return [found[1] for line in lines if (found := re.fullmatch(r"(?:python -m bench\.|fatbench )(.*)", line))]


@pytest.fixture
def docs_workdir(tmp_path, monkeypatch):
    """With the files that the docs take for granted."""
    for name in protocol.packaged_protocols():
        write(tmp_path / "protocols" / f"{name}.toml", SHRUNK)
    mnist = SHRUNK.replace("digits-cnn", "fast-mnist").replace("digits", "mnist").replace("eps = 0.2", "eps = 0.3")
    write(tmp_path / "protocols" / "mnist.toml", mnist)
    monkeypatch.setattr(protocol, "PACKAGED", tmp_path / "protocols")
    monkeypatch.setattr(benchmark, "MIN_TURN_SECONDS", 0)
    monkeypatch.setattr("bench.tools.analysis.tightness.STEPS", 1)
    monkeypatch.setattr(socket, "getaddrinfo", None)  # so that nothing can be downloaded

    def no_checks(examination):  # tests/tools and tests/launch/slurm run them
        return examination.report

    monkeypatch.setattr(launcher, "run_locally", in_this_process)
    monkeypatch.setattr(Doctor, "run_checks", no_checks)
    shutil.copytree(ROOT / "docs" / "examples", "docs/examples")
    shutil.copy(ROOT / "slurm" / "minimal.toml", "cluster.toml")
    (tmp_path / "models/cifar10/Linf").mkdir(parents=True)
    for name in ("rival.pt", "models/cifar10/Linf/Addepalli2022Efficient_RN18.pt"):
        (tmp_path / name).symlink_to(files("pyautoattack") / "examples" / "model_test.pt")
    torch.save(build_model(Model(name="digits-cnn"), (1, 8, 8), 10).state_dict(), "rival-digits.pt")
    Path("rivals").mkdir()
    for name in ("jones", "smith"):
        shutil.copy("rival-digits.pt", f"rivals/{name}.pt")
    write(tmp_path / "rivals.toml", blocks(LISTS, "toml")[0])
    x, y = np.random.default_rng(0).integers(256, size=(40, 32, 32, 3), dtype=np.uint8), np.arange(40) % 4
    np.savez("my-images.npz", x_train=x, y_train=y, x_test=255 - x, y_test=y)
    assert DataSource.find("my-images.npz", tmp_path).is_present


def shrunk(line):
    line = re.sub(r"--grid (all|table1)", "--grid 'n-fgsm*'", line)
    line = re.sub(r"--seeds 0,1,2,[\d,]+", "--seeds 0,1", line)
    if "crown_resnets" in line and line.startswith("run"):
        line += " --set data.name=my-images.npz"
    if "--protocol mnist" in line:
        line += " --set data.train_size=64 --set eval.size=8 --set eval.aa_size=1"
    line = re.sub(r",n-fgsm@train.compile=true|--set train.compile=true", "", line)  # tests/training compiles
    line = re.sub(r"--set eval.(aa_)?size=10+\b", "", line)
    if line.startswith("doctor"):
        line = line.replace("--cluster cluster.toml", "")
    if "--cluster" in line and "--emit-sbatch" not in line:
        line += " --launcher local"  # tests/launch/slurm has the real thing
    words = []
    for word in shlex.split(line, comments=True):
        words += sorted(map(str, Path().glob(word))) if "/" in word and "*" in word else [word]
    extra = SMALLER.get(words[1] if words[0] == "analyze" else words[0], "")
    if words[0] == "speed" and "--grid" in words:
        extra = "--rounds 1"
    if words[0] == "evaluate" and words[1].endswith(".toml"):
        extra = SMALLER["run"]
    return words + ([] if "--add-to" in words else extra.split())


@pytest.mark.slow
@pytest.mark.usefixtures("docs_workdir")
@pytest.mark.parametrize(
    "page", [page for page in PAGES if commands(page) and page != TUTORIAL], ids=lambda page: page.name
)
def test_commands(cli, request, tmp_path, page):
    if any(sign in line for line in commands(page) for sign in REAL_DATA):
        (tmp_path / "data").symlink_to(request.getfixturevalue("real_data"))
    if any("robustbench:" in line for line in commands(page)):
        require(find_spec("robustbench"), "the robustbench extra is not installed")
    if page in WITH_A_METHOD:
        write(tmp_path / "half_step.py", blocks(page, "python")[0])
    for line in commands(page):
        status, _, err = cli(*shrunk(line))
        assert status == 0 or ("--cancel" in line and "no SLURM controller" in err), f"{line}\n{err}"


@pytest.mark.slow
@pytest.mark.usefixtures("docs_workdir")
def test_python_and_toml_blocks(tmp_path):
    for page in PAGES:
        for source in blocks(page, "python") if page not in WITH_A_METHOD else []:
            exec(source, {})
        for source in blocks(page, "toml") if page != LISTS else []:
            assert protocol.load_protocol(write(tmp_path / "mine.toml", source)).from_files.settings
    assert (tmp_path / "results" / "digits" / "leaderboard.md").exists()


@pytest.mark.parametrize(("page", "settings"), [("protocols.md", Protocol), ("slurm.md", Profile)])
def test_every_key_is_documented(page, settings):
    text = (ROOT / "docs" / page).read_text("utf-8")
    assert [key for key in dotted_keys(settings) if f"`{key}`" not in text and f"`[{key}]`" not in text] == []


def test_every_key_of_a_list_is_documented():
    keys = {*checkpoint_list.Top.model_fields, *checkpoint_list.Section.model_fields} - {"checkpoint"}
    assert [key for key in keys if f"`{key}`" not in LISTS.read_text("utf-8")] == []


def test_every_key_of_a_paper_s_file_is_documented():
    text = (ROOT / "docs" / "paper.md").read_text("utf-8")
    sections = config.Common, config.Experiment, config.NamedRow, config.TableConfig, *config.FIGURES.values()
    keys = {key for section in sections for key in section.model_fields}
    assert [key for key in keys if f"`{key}`" not in text and f"`[{key}." not in text] == []


def test_every_page_has_something_to_run():
    without = [page.name for page in PAGES if not blocks(page, "sh") + blocks(page, "python")]
    assert without == ["CHANGELOG.md", "glossary.md"]


def test_the_reference_has_the_whole_public_api():
    entries = re.findall(r"^::: (\S+)", (ROOT / "docs" / "api.md").read_text("utf-8"), re.MULTILINE)
    assert set(entries) == {f"{module.__name__}.{name}" for module in (api, methods) for name in module.__all__}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for link in re.findall(r"\]\((?!http)([^)]+)\)", page.read_text("utf-8")):
        name, _, anchor = link.partition("#")
        target = page.parent / name if name else page
        assert target.exists(), link
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in headings], link
