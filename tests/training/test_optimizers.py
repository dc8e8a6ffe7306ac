"""Optimisers and schedules against torch's own, and the rest of FastAT Benchmark's recipe against a plain loop."""

import copy

import pytest
import torch
from safetensors.torch import load_file
from torch import nn
from torch.nn import functional
from torch.optim import lr_scheduler

from bench.core.config import Data, Train
from bench.planning.planner import make_plan
from bench.planning.protocol import load_protocol
from bench.records.history import Validation
from bench.records.specs import ExtraImages
from bench.reporting.leaderboard.captions import data_sentences
from bench.reporting.paper.settings_paragraph import _recipe
from bench.training import stage
from bench.training.graphs.verification import try_graphs
from bench.training.optim import Schedule
from bench.training.trainer_copy import TrainerCopy, distance, outcome_after
from tests.support import CUDA, finished, tiny_plan
from tests.training.trainers import trainer_for

FASTAT = load_protocol("fastat").settings.train
CYCLE = {"schedule": "one-cycle", "momentum": 0.95, "peak_momentum": 0.85}
RECIPES = [
    {"optimizer": "adamw", "schedule": "cosine", "warmup": 0.3, "clip_norm": 0.1, "weight_decay": 0.05},
    {"nesterov": True, "schedule": "cosine", "clip_norm": 0.1},
    {**CYCLE, "schedule_every": "epoch", "weight_averaging": 0.9, "average_from": "first-update"},
]


def smooth():
    return nn.Sequential(nn.Conv2d(1, 3, 3), nn.BatchNorm2d(3), nn.Tanh(), nn.Flatten(), nn.Linear(108, 5))


@pytest.mark.parametrize(("every", "steps", "stride"), [("epoch", 100, 3), ("update", 300, 1)])
def test_fastat_s_schedule_is_one_cycle_lr(every, steps, stride):
    schedule = Schedule(FASTAT.model_copy(update={"schedule_every": every}), batches=3)
    optimizer = torch.optim.SGD([torch.zeros(1)], 0.1, momentum=0.9)
    reference = lr_scheduler.OneCycleLR(optimizer, 0.1, steps)
    for update in range(300):
        (group,) = optimizer.param_groups
        ours = schedule.rate(update), schedule.momentum(update)
        assert ours == pytest.approx((group["lr"], group["momentum"]), rel=1e-9)
        optimizer.step()
        if (update + 1) % stride == 0:
            reference.step()


def test_the_schedule_of_cifar10_fast_is_cyclic_lr():
    schedule = Schedule(load_protocol("cifar10-fast").settings.train, batches=7)
    optimizer = torch.optim.SGD([torch.zeros(1)], 0.2, momentum=0.9)
    reference = lr_scheduler.CyclicLR(optimizer, 0, 0.2, step_size_up=105 / 2, step_size_down=105 / 2)
    for update in range(105):
        (group,) = optimizer.param_groups
        assert (schedule.rate(update), schedule.momentum(update)) == pytest.approx((group["lr"], group["momentum"]))
        optimizer.step()
        reference.step()


@pytest.mark.parametrize("rising", [0, 20])
def test_cosine_decay_is_torch_s_after_a_linear_rise(rising):
    optimizer = torch.optim.SGD([torch.zeros(1)], 0.1)
    parts = [lr_scheduler.LinearLR(optimizer, 1 / (rising + 1), total_iters=rising)] if rising else []
    parts.append(lr_scheduler.CosineAnnealingLR(optimizer, 200 - rising))
    reference = lr_scheduler.SequentialLR(optimizer, parts, [rising] if rising else [])
    schedule = Schedule(Train(epochs=20, schedule="cosine", warmup=rising / 200), batches=10)
    for update in range(200):
        assert schedule.rate(update) == pytest.approx(optimizer.param_groups[0]["lr"])
        optimizer.step()
        reference.step()


def test_a_step_schedule_by_epochs_drops_between_passes():
    schedule = Schedule(Train(epochs=8, milestones=(0.3,), schedule_every="epoch"), batches=5, replays=2)
    assert [schedule.rate(update) for update in (12, 19, 20)] == pytest.approx([0.1, 0.1, 0.01])
    assert schedule.lr_drops == (2,)


def test_fastat_s_training_is_that_of_a_plain_loop():
    recipe = FASTAT.model_dump(exclude={"batch_size", "lr", "precision"}) | {"epochs": 10, "weight_averaging": 0.8}
    trainer = trainer_for("fgsm", smooth, batch_size=4, samples=8, **recipe)
    model = copy.deepcopy(trainer.learner.model)
    optimizer = torch.optim.SGD(model.parameters(), 0.01, momentum=0.9, weight_decay=5e-4)
    scheduler = lr_scheduler.OneCycleLR(optimizer, 0.01, 10)
    decay = torch.optim.swa_utils.get_ema_multi_avg_fn(0.8)
    average = torch.optim.swa_utils.AveragedModel(model, multi_avg_fn=decay, use_buffers=True)
    for epoch in range(10):
        for index in range(2):
            images, labels, *_ = trainer.batches.get(epoch, index)
            loss = functional.cross_entropy(model(images.requires_grad_()), labels, label_smoothing=0.4)
            attacked = (images + 8 / 255 * torch.autograd.grad(loss, images)[0].sign()).clamp(0, 1).detach()
            optimizer.zero_grad()
            functional.cross_entropy(model(attacked), labels, label_smoothing=0.4).backward()
            optimizer.step()
            average.update_parameters(model)
            trainer.advance()
        scheduler.step()
    for ours, theirs in ((trainer.learner.model, model), (trainer.result, average.module)):
        torch.testing.assert_close(
            [*ours.parameters(), ours[1].running_var], [*theirs.parameters(), theirs[1].running_var]
        )


@pytest.mark.parametrize("name", ["adamw", "sgd"])
def test_clipped_updates_are_those_of_a_plain_loop(name):
    recipe = {"optimizer": name, "nesterov": name == "sgd", "clip_norm": 0.05, "weight_decay": 0.5}
    trainer = trainer_for("no-at", lambda: nn.Sequential(nn.Flatten(), nn.LayerNorm(64), nn.Linear(64, 5)), **recipe)
    _, norm, linear = model = copy.deepcopy(trainer.learner.model)
    optimizer = torch.optim.SGD(model.parameters(), 0.01, 0.9, weight_decay=0.5, nesterov=True)
    if name == "adamw":
        exempt = {"params": [norm.weight, norm.bias, linear.bias], "weight_decay": 0}
        optimizer = torch.optim.AdamW([{"params": [linear.weight]}, exempt], 0.01, weight_decay=0.5)
    for index in range(3):
        images, labels, *_ = trainer.batches.get(0, index)
        optimizer.zero_grad()
        functional.cross_entropy(model(images), labels).backward()
        assert nn.utils.clip_grad_norm_(model.parameters(), 0.05) > 0.05
        optimizer.step()
        trainer.advance()
    torch.testing.assert_close(trainer.result.state_dict(), model.state_dict())


@pytest.mark.cuda
@pytest.mark.usefixtures("deterministic")
@pytest.mark.parametrize("recipe", RECIPES)
def test_graphs_and_resuming_change_no_bit(replays, recipe):
    options = {"device": CUDA, "batch_size": 4, "samples": 18, "epochs": 4, **recipe}
    eager, graphed = (trainer_for("n-fgsm", lambda: smooth().to(CUDA), **options) for _ in range(2))
    eager.fuse_optimizers(True)
    assert try_graphs(graphed, allowed=True) is None
    replays.clear()
    assert distance(outcome_after(eager, 7), outcome_after(graphed, 7)) == 0
    assert len(replays) == 4
    for trainer in (eager, graphed):
        trainer.drain()
    TrainerCopy(graphed).restore()
    assert distance(outcome_after(eager, 13), outcome_after(graphed, 13)) == 0


@pytest.mark.cuda
def test_a_momentum_that_changes_within_an_epoch_has_no_graphs():
    assert "momentum" in try_graphs(trainer_for("n-fgsm", device=CUDA, **CYCLE), allowed=True)


@pytest.mark.parametrize(
    ("validations", "ties", "winner"),
    [
        # For each epoch, the clean and robust accuracy of the network and then of its average.
        ([(80, 40), (90, 40), (70, 30), (70, 35)], "clean", 0),
        ([(80, 40), (70, 41), (75, 41), (99, 41)], "clean", 2),
        ([(80, 40), (70, 41), (75, 41), (99, 41)], "earlier", 1),
        ([(80, 40), (70, 30), (60, 30), (80, 40)], "clean", 0),
        ([(80, 40), (70, 30), (60, 30), (50, 42)], "clean", 3),
    ],
)
def test_the_network_competes_with_its_average(tmp_path, monkeypatch, validations, ties, winner):
    seen = []

    def scripted(model, *_):
        clean, robust = validations[len(seen)]
        seen.append(copy.deepcopy(model.state_dict()))
        return Validation(clean, robust, robust, None, None)

    monkeypatch.setattr(stage, "validate_model", scripted)
    settings = "train.epochs=2", "select.every=1", "train.weight_averaging=0.5", "select.network_competes=true"
    (run,) = finished(tiny_plan(tmp_path, "fgsm", *settings, f"select.ties={ties}", "data.train_size=64"))
    torch.testing.assert_close(load_file(run.weights_file("best")), dict(seen[winner]), rtol=0, atol=0)
    torch.testing.assert_close(load_file(run.weights_file("last")), dict(seen[3]), rtol=0, atol=0)
    training = run.training()
    assert training.best_epoch == 1 + winner // 2
    assert training.history[winner // 2].probed == ("network", "average")[winner % 2]


def test_a_paper_s_sentence_has_words_for_the_recipe():
    said = _recipe(make_plan("fastat", "gat").specs[0])
    for words in ("0.95 that moves to 0.85", "once in each epoch", "0.4 in the training attack", "the first update"):
        assert words in said
    settings = [f"train.{key}={value}" for key, value in RECIPES[0].items()]
    said += _recipe(make_plan("digits", "gat", assignments=settings).specs[0])
    for words in ("AdamW (weight decay 0.05 except on biases", "clipped to norm 0.1", "warm-up over 30%"):
        assert words in said
    assert "It also uses" not in said

    spec = make_plan("digits", "gat").specs[0]
    data = Data(resize=64, extra="./more.npz", extra_share=0.7)
    extra = ExtraImages(fingerprint="", images=2000)
    spec = spec.model_copy(update={"shared": spec.shared.model_copy(update={"data": data}), "extra": extra})
    assert "random resized crops of 64 pixels" in _recipe(spec)
    assert "70% comes from 2,000 extra images" in data_sentences(spec)
