"""What a run shows while it trains, and what its validation measures."""

import foolbox
import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch import nn

from bench import api
from bench.core.worker_context import Stopped, WorkerContext
from bench.data.readers import read_digits
from bench.evaluation.validation import validate_model
from bench.records.history import Epoch, Validation, validations_since_overfitting
from bench.training import stage
from methods.core.threat import LinfBall
from tests.support import CPU, finished, read_csv, tiny_plan, work_here

FALLING = [
    Validation(90, fgsm, robust, 1, 1) for fgsm, robust in [(45, 40), (50, 45), (95, 1), (99, 0), (99, 0), (99, 0)]
]


@pytest.mark.parametrize(
    ("robust", "fgsm", "fall"),
    [
        ([5, 14, 13, 2, 3, 14 / 3, 2, 1], None, 4),  # a wobble up to a third of the peak
        ([30, 45, 2, 0, 16], None, 3),
        ([30, 4, 44, 45], None, None),
        ([30, 4, 44, 45, 0], None, 5),
        ([9, 8, 1, 1], None, None),
        ([3, 0, 0], [10, 80, 95], 2),  # it never had a peak to fall from
        ([0, 20, 42], [80, 45, 50], None),
        ([10, 14, 18], [45, 50, 58], None),  # a wide gap, but no fall
        ([2, 5, 9], [10, 20, 30], None),
    ],
)
def test_the_epoch_of_catastrophic_overfitting_is_that_of_the_fall(robust, fgsm, fall):
    history = [
        Epoch(epoch=index + 1, loss=1, lr=1, train_seconds=1, robust=value, fgsm=fgsm and fgsm[index])
        for index, value in enumerate(robust)
    ]
    assert next((epoch.epoch for epoch in validations_since_overfitting(history)), None) == fall


def test_the_validation_fgsm_is_foolbox_s(trained):
    model = api.load_model(trained["n-fgsm"].path)
    images = read_digits().test[:200]
    pixels, labels = images.floats(CPU)
    _, _, fooled = foolbox.attacks.FGSM()(foolbox.PyTorchModel(model, (0, 1), "cpu"), pixels, labels, epsilons=0.2)
    robust = ~fooled & (model(pixels).argmax(1) == labels)
    found = validate_model(model, images, LinfBall(0.2), "fp32", WorkerContext(CPU, 1))
    assert found.fgsm == pytest.approx(100 * robust.float().mean().item(), abs=0.51)
    assert found.robust < found.fgsm < found.clean
    assert 0 < found.gradient_alignment < 0.999


def test_a_linear_model_s_gradient_has_a_closed_form():
    images = read_digits().test[:300]
    images = images[(images.labels < 2).nonzero().flatten()]
    pixels, labels = images.floats(CPU)
    torch.manual_seed(0)
    model = nn.Sequential(nn.Flatten(), nn.Linear(64, 2))
    wrong = 1 - model(pixels).softmax(1).gather(1, labels[:, None])
    direction = model[1].weight[0] - model[1].weight[1]
    found = validate_model(model, images, LinfBall(0.2), "fp32", WorkerContext(CPU, 1))
    assert found.gradient_norm == pytest.approx((wrong.mean() * direction.norm()).item(), rel=1e-4)
    assert found.gradient_alignment == pytest.approx(1, abs=1e-5)


def test_validation_changes_no_bit_of_the_training(tmp_path):
    often, seldom = (finished(tiny_plan(tmp_path, "n-fgsm", f"select.every={every}"))[0] for every in (1, 50))
    assert often.weights_file("last").read_bytes() == seldom.weights_file("last").read_bytes()


@pytest.fixture
def falling(monkeypatch):
    def plan(*settings):
        validations = iter(FALLING)
        monkeypatch.setattr(stage, "validate_model", lambda *_: next(validations))
        return tiny_plan("results", "fgsm-rs", "train.epochs=6", "select.every=1", *settings)

    return plan


def test_a_run_can_be_watched_and_its_history_is_kept_after_a_stop(falling, cli, capsys):
    plan = falling()
    run = plan.folder(plan.specs[0])
    seen = []

    def after_three_epochs():
        if len(run.history()) == 3:
            seen.extend([capsys.readouterr().err, cli("status").out, api.histories()])
        return bool(seen)

    with pytest.raises(Stopped):
        work_here(plan, stop=after_three_epochs)
    log, status, so_far = seen
    assert "fgsm-rs seed 0: epoch 2/6: loss " in log
    assert "has overfit catastrophically at epoch 3" in log
    assert "running" in status
    accuracies = "after epoch 3: clean 90.0, FGSM 95.0, PGD10 1.0"
    assert f"loss {so_far.loss[2]:.5g}; {accuracies}; CATASTROPHIC OVERFITTING at epoch 3" in status
    assert so_far[["epoch", "fgsm", "robust"]].to_numpy().tolist() == [[1, 45, 40], [2, 50, 45], [3, 95, 1]]
    assert "CATASTROPHIC OVERFITTING at epoch 3" in cli("status").out

    finished(plan)
    assert not run.history_file.exists()
    assert "done     CATASTROPHIC OVERFITTING at epoch 3" in cli("status").out
    events = EventAccumulator(str(run.tensorboard_folder)).Reload()
    assert [(event.step, event.value) for event in events.Scalars("robust")] == [
        (epoch, each.robust) for epoch, each in enumerate(FALLING, 1)
    ]


def test_without_tensorboard_nothing_is_written_for_it(monkeypatch, tmp_path):
    monkeypatch.setattr("bench.training.metrics.find_spec", lambda _: None)
    assert not finished(tiny_plan(tmp_path))[0].tensorboard_folder.exists()


def test_an_overfit_run_stops_early_and_the_table_says_so(falling, cli):
    (run,) = finished(falling("select.stop_collapsed=2"))
    training = run.training()
    assert (len(training.history), training.best_epoch, training.cost) == (4, 2, 5)
    assert "a run was stopped early" in cli("report", "--no-figures").out
    shown = (run.experiment_dir / "leaderboard-details.md").read_text("utf-8")
    assert "A run stops after 2 validations with catastrophic overfitting." in shown
    assert "make this time too short" in shown
    (line,) = read_csv(run.experiment_dir / "leaderboard.csv")
    assert "overfit catastrophically, at epoch 3. 1 stopped early, after epoch 4." in line["notes"]
    assert "was stopped after epoch 4" in cli("status").out
