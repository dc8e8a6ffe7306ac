import numpy as np
import pytest
import torch
from torch import nn
from torch.optim import lr_scheduler, swa_utils

from bench.core.config import Train
from bench.data.dataset import Images
from bench.training.loader import AugmentedBatches
from bench.training.optim import Schedule, make_optimizer
from bench.training.randomness import NoiseSource
from bench.training.trainer import Trainer
from methods.n_fgsm import NFGSM
from tests.support import CPU


def some_images(count=50):
    random = np.random.default_rng(0)
    return Images.from_arrays(random.integers(1, 256, (count, 6, 5, 3), dtype=np.uint8), np.arange(count) % 4)


def small_trainer(objective="plain", **recipe):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.Flatten(), nn.Linear(48, 4))
    train = Train(batch_size=25, **recipe)
    batches, noise = AugmentedBatches(some_images(), train, 0, CPU), NoiseSource.seeded(0, CPU)
    return Trainer(model, NFGSM(), batches, noise, objective=objective, train=train, eps=0.1, classes=4)


@pytest.mark.parametrize(
    ("schedule", "scheduler"),
    [
        ("step", lambda optimizer: lr_scheduler.MultiStepLR(optimizer, [140, 170])),
        ("one-cycle", lambda optimizer: lr_scheduler.OneCycleLR(optimizer, 0.1, 200, cycle_momentum=False)),
        (
            "triangular",
            lambda optimizer: lr_scheduler.LambdaLR(
                optimizer, lambda u: np.interp((u + 1) / 201, [0, 0.3, 1], [0, 1, 0])
            ),
        ),
    ],
)
def test_schedules_match_torch(schedule, scheduler):
    optimizer = torch.optim.SGD([torch.zeros(1)], 0.1)
    reference = scheduler(optimizer)
    for update in range(200):
        ours = Schedule(Train(epochs=20, schedule=schedule), 10).rate(update)
        assert ours == pytest.approx(reference.get_last_lr()[0])
        optimizer.step()
        reference.step()


def test_free_at_keeps_the_nominal_drops():
    rates = [Schedule(Train(), 391, replays=8).rate(update) for update in (70 * 391 - 1, 70 * 391, 85 * 391)]
    assert rates == pytest.approx([0.1, 0.01, 0.001])


@pytest.mark.parametrize("schedule", ["step", "one-cycle", "triangular", "cosine"])
@pytest.mark.parametrize("updates", [1, 2, 3])
def test_the_shortest_run_has_a_rate(schedule, updates):
    train = Train(epochs=1, schedule=schedule, warmup=0.9)
    assert all(0 < Schedule(train, updates).rate(update) <= 0.1 for update in range(updates))


def test_every_batch_is_a_padded_crop_or_its_mirror_and_all_of_them_occur():
    images = some_images(600)
    batches, seen, order = AugmentedBatches(images, Train(batch_size=256, crop_padding=1), 0, CPU), set(), []
    for index in range(len(batches)):
        for image, label, source in zip(*batches.get(0, index)[:3], strict=True):
            padded = nn.functional.pad(images.pixels[source] / 255, (1, 1, 1, 1))
            crops = {(top, left, False): padded[:, top : top + 6, left : left + 5] for top, left in np.ndindex(3, 3)}
            crops |= {(top, left, True): crop.flip(2) for (top, left, _), crop in crops.items()}
            (match,) = (key for key, crop in crops.items() if crop.equal(image))
            assert label == images.labels[source]
            seen.add(match)
            order.append(int(source))
    assert len(seen) == 18
    assert order != sorted(order) == list(range(600))


def test_a_batch_depends_only_on_its_seed_and_position():
    first, second, other = (AugmentedBatches(some_images(), Train(batch_size=16), seed, CPU) for seed in (0, 0, 1))
    first.get(0, 0)
    assert first.get(3, 1).images.equal(second.get(3, 1).images)
    assert not first.get(3, 1).indices.equal(other.get(3, 1).indices)
    assert not first.get(3, 1).indices.equal(first.get(4, 1).indices)


def test_weight_averaging_matches_torch():
    trainer = small_trainer(weight_averaging=0.9)
    model = trainer.learner.model
    reference = swa_utils.AveragedModel(model, multi_avg_fn=swa_utils.get_ema_multi_avg_fn(0.9), use_buffers=True)
    reference.update_parameters(model)
    for _ in range(5):
        trainer.advance()
        reference.update_parameters(model)
    for name, tensor in trainer.result.state_dict().items():
        if tensor.is_floating_point():
            torch.testing.assert_close(tensor, reference.module.state_dict()[name])
            assert not tensor.equal(model.state_dict()[name])


@pytest.mark.parametrize(("counts_from", "same_as"), [(0, "qub-static"), (1, "plain")])
def test_qub_decreasing_counts_from_0_or_1(counts_from, same_as):
    losses = []
    for objective in ("qub-decreasing", same_as):
        trainer = small_trainer(objective, epochs=1, qub_counts_from=counts_from, label_smoothing=0.2)
        trainer.advance()
        losses += trainer.drain()[0]
    assert losses[0] == pytest.approx(losses[1])


def test_adam_takes_a_first_step_of_its_rate():
    trainer = small_trainer(optimizer="adam", lr=0.01)
    before = trainer.result[4].bias.detach().clone()
    trainer.advance()
    torch.testing.assert_close((trainer.result[4].bias - before).abs(), torch.full((4,), 0.01), atol=1e-5, rtol=0)


@pytest.mark.parametrize("optimizer", ["sgd", "adam"])
def test_weight_decay_pulls_a_weight_that_has_no_gradient(optimizer):
    weight = torch.ones(1, requires_grad=True)
    weight.grad = torch.zeros(1)
    make_optimizer([weight], Train(optimizer=optimizer, lr=0.1, weight_decay=0.5)).step()
    assert weight.item() == pytest.approx({"sgd": 0.95, "adam": 0.9}[optimizer])


def test_each_seed_has_its_own_noise():
    first, again, other = (NoiseSource.seeded(seed, CPU).rand((8,)) for seed in (0, 0, 1))
    assert first.equal(again)
    assert not first.equal(other)
