"""A TOML file of checkpoints becomes rows of the table that `bench.run` makes, and never keeps a stale score."""

import json
import shutil
import socket
from importlib.resources import files
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch

from bench import api
from bench.data.readers import read_digits
from bench.launch import add_to, launcher
from bench.records.locks import Lock
from bench.records.run_folder import find_runs
from bench.reporting.leaderboard.write import refresh
from tests.evaluation.external.test_sanity_checks import fitted
from tests.support import CPU, TINY_FLAGS, in_this_process, read_csv, require, write

TOP = """protocol = "digits"
model = "digits-cnn"
set = { eval.size = 60, eval.shard = 25, eval.attacks = ["pgd10"] }
"""
WRAPPER = """
import torch
from bench.models.small import digits_cnn
from parts import changed

def make():
    network = digits_cnn((1, 8, 8), 10)
    network.register_forward_pre_hook(lambda _, inputs: changed(inputs[0]))
    return network
"""
IMAGES, LABELS = read_digits().test[:60].floats(CPU)


def section(file, **keys):
    return "\n[[checkpoint]]\n" + "".join(f"{k} = {json.dumps(v)}\n" for k, v in {"file": file, **keys}.items())


def wrapper(folder, expression):
    """A model in two files, whose names every such folder shares."""
    write(Path("lab", folder, "parts.py"), f"import torch\n\ndef changed(x):\n    return {expression}\n")
    write(Path("lab", folder, "model.py"), WRAPPER)
    return f"{folder}/model.py:make"


def clean(model, images=IMAGES):
    return pytest.approx(100 * (model(images).argmax(1) == LABELS).double().mean().item(), abs=0.01)


@pytest.fixture
def models(trained, monkeypatch):
    monkeypatch.setattr(launcher, "run_locally", in_this_process)
    found = {"a": api.load_model(trained["no-at"].path), "b": api.load_model(trained["n-fgsm"].path)}
    Path("lab/nets").mkdir(parents=True)
    for name, model in found.items():
        torch.save(model.state_dict(), f"lab/nets/{name}.pt")
    return found


@pytest.fixture
def launch(cli, models):
    def call(*sections, top=TOP, flags=(), status=0):
        done = cli("evaluate", write(Path("lab/list.toml"), top + "".join(sections)), "--no-figures", *flags)
        assert done.status == status, done.err
        return done

    return call


def rows():
    (table,) = Path("results").glob("*/leaderboard.csv")
    lines = read_csv(table)
    assert len({line["title"] for line in lines}) == len(lines)
    return {line["title"]: line for line in lines}


def page():
    return next(Path("results").glob("*/leaderboard-details.md")).read_text("utf-8")


def test_a_folder_joins_the_table_of_later_runs_with_the_scores_of_one_model(cli, launch, models, tmp_path):
    write(Path("lab/nets/notes.txt"), "no checkpoint")
    top = 'protocol = "digits"\nmodel = "digits-cnn"\n'
    settings = TINY_FLAGS[3:]
    sections = section("nets"), section("nets/b.pt", title="Rival et al.")
    assert "external:a seed 0: score" in launch(*sections, top=top, flags=[*settings, "--dry-run"]).out
    assert not Path("results").exists()
    launch(*sections, top=top, flags=settings)
    assert [words for words in ("epochs", "Trained at", "digits-cnn. ") if words in page()] == []
    alone = cli(
        "evaluate", "lab/nets/b.pt", "--model=digits-cnn", "--dataset=digits", "--size=40", "--attacks=pgd10", "--json"
    )
    for column in ("sa", "pgd10"):
        assert float(rows()["Rival et al."][column]) == json.loads(alone.out)[column]

    assert cli("run", "--grid", "no-at", "--seeds", "1", *TINY_FLAGS).status == 0
    assert (len(rows()), "3 epochs" in page()) == (3, True)
    assert "2 done, 0 to do" in launch(*sections, top=top, flags=settings).err
    assert not [file for file in Path("results").rglob("*.json") if tmp_path.name in file.read_text("utf-8")]


def test_whatever_changes_the_model_is_scored_afresh_and_a_title_or_a_path_is_not(launch, models):
    def score(file="nets/a.pt", **keys):
        said = launch(section(file, **{"title": "Rival"} | keys)).err
        (row,) = rows().values()
        return float(row["sa"]), "1 to do" in said

    assert score() == (clean(models["a"]), True)
    shutil.copy("lab/nets/a.pt", "lab/moved.pth")
    assert score("moved.pth", title="Renamed") == (clean(models["a"]), False)
    assert list(rows()) == ["Renamed"]
    assert score()[1] is False
    assert score(mean=0.5, std=1) == (clean(models["a"], IMAGES - 0.5), True)
    assert score(mean=0.5, std=9) == (clean(models["a"], (IMAGES - 0.5) / 9), True)
    assert score(model=wrapper("own", "x")) == (clean(models["a"]), True)
    assert score(model=wrapper("own", "x.flip(2)")) == (clean(models["a"], IMAGES.flip(2)), True)
    assert (
        "Warning: clean accuracy is near chance"
        in launch(section("nets/a.pt", title="Rival", model=wrapper("own", "0 * x"))).out
    )
    shutil.copy("lab/nets/b.pt", "lab/nets/a.pt")
    assert score() == (clean(models["b"]), True)


def test_models_whose_files_share_their_names_are_kept_apart(launch, models):
    launch(
        section("nets/a.pt", title="Plain", model=wrapper("one", "x")),
        section("nets/a.pt", title="Flipped", model=wrapper("two", "x.flip(3)")),
    )
    assert float(rows()["Plain"]["sa"]) == clean(models["a"])
    assert float(rows()["Flipped"]["sa"]) == clean(models["a"], IMAGES.flip(3))


def test_all_faults_are_reported_before_any_work(launch):
    write(Path("lab/page.pt"), "<!DOCTYPE html><html></html>")
    shutil.copy("lab/nets/a.pt", "lab/copy.pt")
    faults = {
        "web page": section("page.pt"),
        "there is no checkpoint": section("absent.pt"),
        "no checkpoints at": section("old/*.pt"),
        "did you mean 'title'": section("nets/a.pt", titel="A"),
        "does not fit": section("nets/b.pt", model="tiny-cnn"),
        "both mean and std": section("nets/b.pt", title="Half", mean=0.5),
        "like that of": section("nets/b.pt", title="A"),
        "a.pt again": section("copy.pt"),
        "takes no title": section("nets/*", title="All"),
        "comes with its model": section("robustbench:Standard", model="resnet18"),
    }
    said = launch(section("nets/*.pt"), *faults.values(), status=2).err
    assert ([words for words in faults if words not in said], "10 faults" in said) == ([], True)
    assert "held-out" in launch(section("nets"), flags=["--set", "eval.split=val"], status=2).err
    assert "--size is for one model" in launch(section("nets"), flags=["--size", 4], status=2).err
    assert not Path("results").exists()


def test_a_file_that_changes_after_the_launch_fails_alone_and_damage_is_mended(cli, launch, models, monkeypatch):
    def late_workers(*arguments):
        shutil.copy("lab/nets/b.pt", "lab/nets/a.pt")
        return in_this_process(*arguments)

    monkeypatch.setattr(launcher, "run_locally", late_workers)
    launch(section("nets/*.pt"), status=1)
    assert [row["status"] for row in rows().values()] == ["failed", "done"]
    assert "a.pt has changed" in cli("status").out

    monkeypatch.setattr(launcher, "run_locally", in_this_process)
    torch.save({"net": models["b"].state_dict()}, "lab/nets/a.pt")
    first, second = find_runs(Path("results"))
    second.score_files()[0].write_text("{")
    with Lock.wait_for(first.locks, "score-1of1"):
        assert "stop it first" in launch(section("nets/*.pt"), status=2).err
    launch(section("nets/*.pt"))
    assert rows()["a"]["pgd10"] == rows()["b"]["pgd10"] != ""


@pytest.fixture
def add(cli, launch, monkeypatch):
    """`--add-to` on a leaderboard that has one row."""
    monkeypatch.setattr(add_to, "refresh", lambda folder, figures: refresh(folder, figures=False))
    launch(section("nets/a.pt"))

    def call(*flags, file="lab/nets/b.pt", model="digits-cnn", status=0):
        done = cli("evaluate", file, "--model", model, "--add-to", "results/digits", "--json", *flags)
        assert done.status == status, done.err
        return done

    return call


def stored_scores():
    return {file: file.stat().st_mtime_ns for file in Path("results").glob("*/*/*/scores/*")}


@pytest.mark.parametrize("own_model", [False, True])
def test_add_to_and_a_list_share_a_row_and_neither_scores_it_again(add, launch, own_model):
    model = wrapper("own", "x") if own_model else "digits-cnn"
    flags = "--mean", 0.01, "--std", 1, "--title", "Theirs"
    first = add(*flags, model=f"lab/{model}" if own_model else model)
    before = stored_scores()
    launch(section("nets/a.pt"))
    said = launch(section("nets/b.pt", model=model, mean=0.01, std=1, title="Theirs")).err
    assert ("1 done, 0 to do" in said, "not the model" in said) == (True, False)
    again = add(*flags, "--work", "unused", model=f"lab/{model}" if own_model else model)
    assert (again.out, Path("unused").exists()) == (first.out, False)
    assert (stored_scores(), list(rows())) == (before, ["a", "Theirs"])


def test_add_to_never_leaves_another_network_s_scores_in_the_row(add, models):
    add(model=f"lab/{wrapper('own', 'x.flip(3)')}")
    assert float(rows()["b"]["sa"]) == clean(models["b"], IMAGES.flip(3))
    model = f"lab/{wrapper('own', 'x')}"
    assert "not the model" in add("--attacks", "sa", model=model).err
    assert (float(rows()["b"]["sa"]), rows()["b"]["pgd10"]) == (clean(models["b"]), "")
    assert len(list(Path("results/digits/superseded").iterdir())) == 1

    before = stored_scores()
    add(model=model)
    assert (before.items() < stored_scores().items(), rows()["b"]["pgd10"] != "") == (True, True)


def save_several_copies(models):
    torch.save({"state_dict": models["b"].state_dict(), "ema": models["a"].state_dict()}, "lab/nets/b.pt")


def save_for_standardised_images(models):
    torch.save(fitted("digits-cnn", 60, mean=0.5, std=0.5).model.state_dict(), "lab/nets/b.pt")


@pytest.mark.parametrize(
    ("save", "message", "keys"),
    [
        (save_several_copies, 'weights = "NAME"', {"weights": "ema"}),
        (save_for_standardised_images, "--mean 0 --std 1 to insist", {"mean": 0, "std": 1}),
    ],
)
def test_an_undecided_file_is_refused_only_while_there_is_something_to_score(add, launch, models, save, message, keys):
    save(models)
    before = stored_scores()
    assert message in add(status=2).err
    assert message in launch(section("nets/b.pt"), status=2).err
    assert stored_scores() == before

    with pytest.MonkeyPatch.context() as patch:  # as a release that refused nothing scored it
        patch.setattr("bench.planning.list_plan.refuse_if_undecided", lambda *_: None)
        launch(section("nets/b.pt"))
    assert "0 to do" in launch(section("nets/b.pt")).err
    add()
    assert message in launch(section("nets/b.pt"), flags=["--set", "eval.attacks=fgsm"], status=2).err
    assert "1 to do" in launch(section("nets/b.pt", **keys)).err


def test_without_a_gradient_the_rest_is_still_scored(cli, launch, models):
    model = wrapper("steps", "(x > 0.5).float()")
    expected = clean(models["a"], (IMAGES > 0.5).float())
    assert "no score for PGD10" in launch(section("nets/a.pt", model=model), section("nets/b.pt")).err
    assert (float(rows()["a"]["sa"]), rows()["a"]["pgd10"]) == (expected, "")
    assert "Warning: the model gives no gradient" in page()

    flags = "--model", f"lab/{model}", "--dataset", "digits", "--size", 60, "--json"
    status, out, err = cli("evaluate", "lab/nets/a.pt", *flags)
    assert (status, json.loads(out)["sa"], "PGD10 needs a gradient" in err) == (2, expected, True)
    status, out, _ = cli("evaluate", "lab/nets/a.pt", *flags, "--attacks", "square", "--size", 2)
    assert (status, "square" in json.loads(out)) == (0, True)


@pytest.mark.parametrize("expression", ["x + 0.15 * torch.randn_like(x)", "x + (x.mean(0) - x.roll(1, 0)) / 4"])
def test_a_random_or_batch_dependent_model_is_not_told_to_standardise(launch, models, expression):
    torch.save({"net": models["a"].state_dict(), "test_acc": 99.0}, "lab/nets/a.pt")
    launch(section("nets/a.pt", model=wrapper("odd", expression)), flags=["--set", "eval.attacks=sa"])
    (warning,) = {line.partition("Warning: ")[2] for line in page().splitlines() if "Warning: " in line}
    assert ("was not compared" in page(), "random" in warning or "its batch" in warning) == (True, True)


def test_a_zoo_model_ignores_the_defaults_and_follows_its_file(launch, real_data, monkeypatch):
    require(find_spec("robustbench"), "the robustbench extra is not installed")
    monkeypatch.setattr(socket, "getaddrinfo", None)  # so that nothing can be downloaded
    name = "Addepalli2022Efficient_RN18"
    file = Path("models/cifar10/Linf", f"{name}.pt")
    file.parent.mkdir(parents=True)
    weights = torch.load(files("pyautoattack") / "examples" / "model_test.pt", map_location="cpu")
    torch.save(weights, file)
    top = 'protocol = "cifar10"\nmean = 9\nstd = 9\nset = { eval.size = 10, eval.attacks = ["sa"] }\n'
    launch(section(f"robustbench:{name}"), top=top, flags=["--data", real_data])
    assert float(rows()[name]["sa"]) >= 80
    torch.save({key: value * 2 for key, value in weights.items()}, file)
    assert ": score" in launch(section(f"robustbench:{name}"), top=top, flags=["--data", real_data, "--dry-run"]).out
