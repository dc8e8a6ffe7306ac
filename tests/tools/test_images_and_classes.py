"""The images behind the scores, and each class's share of them."""

import numpy as np
import pytest
import torch
from sklearn.datasets import load_digits
from sklearn.metrics import recall_score
from torch import nn
from torch.utils.data import TensorDataset

from bench import api
from bench.core.errors import BadInput
from bench.evaluation.attacks.autoattack import FULL, Budget
from bench.evaluation.measure import bits
from tests.reporting.records import fabricate
from tests.support import finished, read_csv, tiny_plan, write

SHORT = "train.epochs=6", "data.train_size=none"


def assert_genuine(found, model, eps):
    """Judge the examples with plain torch."""
    assert (found.adversarial - found.clean).abs().max() <= eps + 1e-6
    assert 0 <= found.adversarial.min() <= found.adversarial.max() <= 1
    assert found.correct.equal(model(found.clean).argmax(1) == found.labels)
    assert found.predictions.equal(model(found.adversarial).argmax(1))
    assert found.robust.equal(found.predictions == found.labels)
    assert found.adversarial[~found.correct].equal(found.clean[~found.correct])


def test_the_images_are_in_the_order_of_the_stored_verdicts(trained):
    run = trained["n-fgsm"]
    images, labels, names, _ = api.dataset(run.path, size=100)
    right = api.load_model(run.path)(images).argmax(1) == labels
    assert bits(right.tolist()) == run.score(run.requested()[0]).correct != "1" * 100
    assert names == tuple("0123456789")
    assert api.dataset("digits").images[:100].equal(images)


def test_a_run_s_splits_are_the_whole_data_set(trained):
    parts = [api.dataset(trained["no-at"].path, split) for split in ("train", "val", "test")]
    assert [len(part.labels) for part in parts] == [1405, 32, 360]
    levels = (torch.cat([part.images for part in parts]) * 16).round().flatten(1)
    assert sorted(levels.tolist()) == sorted(load_digits().data.tolist())


@pytest.mark.parametrize("search", ["fp32", "fast"])
def test_every_attack_gives_images_with_the_stored_verdicts(monkeypatch, tmp_path, capsys, search):
    # The scorer's default budget is bound when its class is made, so the object itself is changed.
    for key, value in vars(Budget(iterations=10, targets=2, queries=30)).items():
        monkeypatch.setitem(vars(FULL), key, value)
    own = write(tmp_path / "own.py", "def darken(model, x, y, eps):\n    return (x - eps).clamp(0, 1)\n")
    attacks = ["fgsm", "pgd5-2", "margin", "aa", f"{own}:darken"] if search == "fp32" else ["pgd5-2"]
    settings = "eval.shard=16", "eval.size=30", "eval.aa_size=20", "eval.pgd_step=0.07", "eval.checkpoint=last"
    plan = tiny_plan(
        tmp_path, "n-fgsm", *SHORT, *settings, f"eval.attacks={','.join(attacks)}", f"eval.search={search}"
    )
    (run,) = finished(plan)
    model = api.load_model(run.path, "last")
    stored = {measurement.name: run.score(measurement) for measurement in run.requested()}
    for attack in attacks:
        found = api.attack(run.path, attack)
        assert_genuine(found, model, 0.2)
        score = stored[attack if attack in stored else next(name for name in stored if "darken" in name)]
        assert (bits(found.correct.tolist()), bits(found.robust.tolist())) == (score.correct, score.robust)
        assert found.adversarial[found.robust].equal(found.clean[found.robust]) == (attack == "aa")
    assert "the verdict on" not in capsys.readouterr().err

    score = stored["pgd5-2"]
    run.save_score(score.model_copy(update={"robust": "10"[int(score.robust[0])] + score.robust[1:]}))
    api.attack(run.path, "pgd5-2")
    assert "the verdict on 1 image is not that of the stored PGD5-2 score" in capsys.readouterr().err


def test_margin_gives_square_s_images_where_the_gradient_is_hidden(monkeypatch, trained):
    monkeypatch.setitem(vars(FULL), "queries", 100)
    model = api.load_model(trained["no-at"].path)
    model.register_forward_pre_hook(lambda _, inputs: (inputs[0] * 255).round() / 255)
    arguments = {"dataset": "digits", "eps": 0.2, "size": 50}
    found = api.attack(model, "margin", **arguments)
    assert_genuine(found, model, 0.2)
    scores = api.evaluate(model, attacks=["margin", "pgd10"], **arguments)
    assert 2 * int(found.robust.sum()) == scores["margin"] < scores["pgd10"] - 20


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda run: api.attack(run, "aa-audited"), "use margin or aa"),
        (lambda run: api.attack(run, "sa"), "not an attack"),
        (lambda run: api.attack(run, dataset="digits"), "leave out dataset"),
        (lambda run: api.attack(run, checkpoint="first"), "checkpoint"),
        (lambda run: api.attack(run.parent), "not a run"),
        (lambda run: api.attack(nn.Flatten(), dataset="digits"), "both dataset and eps"),
        (lambda run: api.dataset("digits", "val"), "give a run's folder"),
        (lambda run: api.dataset(run, "tests"), "did you mean 'test'"),
        (lambda run: api.dataset(run, size=0), "size"),
    ],
)
def test_what_has_no_images_is_refused(trained, call, words):
    with pytest.raises(BadInput, match=words):
        call(trained["no-at"].path)


def test_an_attack_that_leaves_the_ball_returns_nothing(tmp_path, trained):
    cheat = write(tmp_path / "cheat.py", "def invert(model, x, y, eps):\n    return 1 - x\n")
    with pytest.raises(BadInput, match="beyond eps"):
        api.attack(trained["no-at"].path, f"{cheat}:invert")


def test_the_figure_of_examples_has_the_stored_verdicts(cli, tmp_path, trained):
    runs = trained["no-at"], trained["n-fgsm"]
    assert cli("analyze", "examples", *(run.path for run in runs), "--size", 4).status == 0
    lines = read_csv(tmp_path / "results" / "analysis" / "examples.csv")
    assert "".join(line["robust"] for line in lines) == "".join(
        run.score(run.requested()[-1]).robust[:4] for run in runs
    )
    assert all((line["label"] == line["prediction"]) == (line["robust"] == "1") for line in lines)


def test_each_class_s_accuracy_is_its_recall(trained):
    run = trained["n-fgsm"]
    found = api.attack(run.path, "pgd20")
    lines = api.classes(run.experiment_dir).query("row == 'n-fgsm'")
    assert set(lines.score) == {"sa", "pgd10", "pgd20", "worst"}
    own = lines[lines.score == "pgd20"]
    assert own.accuracy.tolist() == pytest.approx(100 * recall_score(found.labels, found.predictions, average=None))
    assert own.images.tolist() == run.score(run.requested()[0]).labelled
    worst = lines[lines.score == "worst"]
    board = api.leaderboards(run.experiment_dir)[run.experiment_dir.name]
    assert np.average(worst.accuracy, weights=worst.images) == pytest.approx(board.worst["n-fgsm"])


def test_held_out_scores_are_joined_with_held_out_labels_of_the_right_data(cli, tmp_path):
    x, y = load_digits(return_X_y=True)
    names = np.array(["even", "odd"])[y % 2]
    arrays = {"x_train": x[:300].reshape(-1, 8, 8) / 16, "x_test": x[300:340].reshape(-1, 8, 8) / 16}
    np.savez("own.npz", y_train=names[:300], y_test=names[300:340], **arrays)
    (run,) = finished(tiny_plan("results", "no-at", "data.name=own.npz", "eval.split=val", "seeds=0"))
    images, labels, *_ = api.dataset(run.path, "val")
    recalls = 100 * recall_score(labels, api.load_model(run.path)(images).argmax(1), average=None)
    for file in run.weights_files:
        file.unlink()
    clean = api.classes().query("score == 'sa_val'")
    assert (clean["name"].tolist(), clean.accuracy.tolist()) == (["even", "odd"], pytest.approx(recalls))

    np.savez("own.npz", y_train=names[1:301], y_test=names[300:340], **arrays)
    status, _, err = cli("analyze", "classes", run.path)
    assert (status, "is not the data that no-at seed 0 was scored on" in err) == (2, True)


def test_the_worst_class_is_found_for_each_seed(cli, tmp_path):
    plan = tiny_plan("results", "no-at", "seeds=0,1", "train.epochs=1", "eval.size=100")
    labels = api.dataset("digits", size=100).labels
    for run, lost in zip(finished(plan), (3, 8), strict=True):
        score = run.score(run.requested()[-1])
        run.save_score(score.model_copy(update={"robust": bits((labels != lost).tolist())}))
    assert cli("analyze", "classes", plan.experiment_dir).status == 0
    assert "| 0.0 ± 0.0 | 3, 8 |" in (tmp_path / "results" / "analysis" / "classes.md").read_text("utf-8")
    assert cli("analyze", "classes", run.path).status == 0
    assert "| 0.0 | 8 |" in (tmp_path / "results" / "analysis" / "classes.md").read_text("utf-8")
    assert "choose from pgd10, worst" in cli("analyze", "classes", run.path, "--attack", "aa").err


def test_the_classes_have_the_worst_case_that_ranks(cli, tmp_path):
    def records(grid, attacks):
        plan = tiny_plan("results", grid, "eval.size=100", f"eval.attacks={attacks}")
        return fabricate(plan, lambda _, name: {"sa": 90, "pgd10": 60, "pgd20": 50, "fgsm": 10}[name])

    records("gat,tdat,n-fgsm", "pgd10,pgd20")
    folder = records("gat", "fgsm")
    worst = api.classes().query("score == 'worst'")
    robust = (worst.accuracy * worst.images / 100).groupby(worst.row).sum()
    assert robust.to_dict() == pytest.approx({"gat": 50, "tdat": 50, "n-fgsm": 50})
    assert cli("analyze", "classes", *folder.glob("runs/gat-*")).status == 0
    assert "the worst case over PGD10, PGD20." in (tmp_path / "results" / "analysis" / "classes.md").read_text("utf-8")


def test_indices_lead_back_to_the_user_s_own_images():
    images, labels = torch.rand(90, 1, 8, 8), torch.arange(90) % 3
    images[20] = images[3]
    own = TensorDataset(images, labels)
    shown = api.dataset(own, size=20)
    found = api.attack(nn.Sequential(nn.Flatten(), nn.Linear(64, 3)), "fgsm", dataset=own, eps=0.1, size=20)
    assert shown.images.equal(images[shown.indices])
    assert found.clean.equal(images[found.indices])
    assert api.dataset("digits", size=3).indices.tolist() == [0, 1, 2]

    parts = {"train": slice(0, 70), "test": slice(70, 90)}
    np.savez(
        "own.npz",
        **{
            f"{x}_{name}": each[part]
            for name, part in parts.items()
            for x, each in (("x", images[:, 0]), ("y", labels))
        },
    )
    plan = tiny_plan(
        "results", "no-at", "data.name=own.npz", "data.drop_copies=true", "data.train_size=none", "eval.size=20"
    )
    (run,) = fabricate(plan).glob("runs/*")
    for split, start in (("train", 0), ("val", 0), ("test", 70)):
        shown = api.dataset(run, split)
        assert shown.images.equal(images[start + shown.indices])


def test_published_data_sets_have_their_class_names(real_data):
    _, labels, names, _ = api.dataset("cifar10", size=3, data=real_data)
    assert [names[label] for label in labels] == ["cat", "ship", "ship"]
    assert api.dataset("tiny-imagenet", size=1, data=real_data).class_names[0] == "goldfish"
