"""A method's own networks train or fail, and count in its cost. A last batch of one image does not end a run."""

import pytest
import torch
from torch import nn

from bench.core.config import Train
from bench.core.errors import BadInput
from bench.data.dataset import Images
from bench.training.loader import AugmentedBatches
from bench.training.randomness import NoiseSource
from bench.training.trainer import Trainer
from bench.training.trainer_copy import TrainerCopy
from methods import Method
from tests.support import CPU, TINY_FLAGS, tiny_plan, work_here, write

PLUGIN = """
from torch import nn
from methods import Method, register

@register("headed", qub=False)
class Headed(Method):
    def prepare(self, setup):
        self.head = nn.Linear(setup.classes, setup.classes)

    def loss(self, step):
        return step.cross_entropy(self.head(step.logits(step.images)))
"""


def trainer_of(method, model=None, samples=8, batch_size=4):
    """By default the main network takes 16 * 4 multiplications for an image."""
    torch.manual_seed(0)
    images = Images(torch.randint(256, (samples, 1, 4, 4), dtype=torch.uint8), torch.arange(samples) % 4)
    train = Train(epochs=2, batch_size=batch_size)
    model = model or nn.Sequential(nn.Flatten(), nn.Linear(16, 4))
    batches = AugmentedBatches(images, train, 0, CPU)
    return Trainer(
        model, method, batches, NoiseSource.seeded(0, CPU), objective="plain", train=train, eps=0.1, classes=4
    )


def after(trainer, batches):
    for _ in range(batches):
        trainer.advance()
    return trainer


class Plain(Method):
    def perturb(self, step):
        return step.images


class Headed(Method):
    def prepare(self, setup):
        self.head = nn.Sequential(nn.Linear(4, 32), nn.ReLU(), nn.Linear(32, 4))

    def loss(self, step):
        return step.cross_entropy(self.head(step.logits(step.images)))


class NeverStepped(Headed):
    def prepare(self, setup):
        super().prepare(setup)
        self.optimizer = torch.optim.SGD(self.head.parameters(), self.lr)

    lr: float = 0.1


class Stepped(NeverStepped):
    def update(self, step):
        self.optimizer.zero_grad()
        step.descend(self.loss(step))
        self.optimizer.step()


class Frozen(Headed):
    def prepare(self, setup):
        super().prepare(setup)
        self.head.requires_grad_(False)


class Generating(Method):
    def prepare(self, setup):
        self.generator = nn.Linear(4, 4)

    def perturb(self, step):
        return step.project(self.generator(step.images))


class NowAndThen(Generating):
    def perturb(self, step):
        with torch.no_grad():
            return super().perturb(step) if step.batch_index else step.images


class Listed(Method):
    def prepare(self, setup):
        self.scales = [(setup.zeros() + 1).requires_grad_()]

    def loss(self, step):
        return step.cross_entropy(self.scales[0] * step.logits(step.images))


class ByHand(Listed):
    def update(self, step):
        step.descend(self.loss(step))
        self.scales[0].data -= self.scales[0].grad


class Teaching(Plain):
    def prepare(self, setup):
        self.average = setup.own_result()

    def perturb(self, step):
        self.average(step.images)
        return step.images


@pytest.mark.parametrize(
    ("method", "name"),
    [(Headed, "head.0.weight"), (NeverStepped, "head.0.weight"), (Generating, "generator"), (Listed, "scales")],
)
def test_weights_that_are_used_and_never_move_are_refused(method, name):
    with pytest.raises(BadInput, match=rf"self\.{name}.*optimiser"):
        after(trainer_of(method()), 2).method_networks.check_training()


@pytest.mark.parametrize(
    ("method", "cost"),
    [
        (Plain(), 3),
        (ByHand(), 3),
        (Stepped(), 3 + 3 * 4),  # the head takes 2 * 4 * 32 multiplications, four times the network's
        (Stepped(lr=0), 3 + 3 * 4),
        (Frozen(), 3 + 2 * 4),
        (NowAndThen(), 3 + 1 / 2),
        (Teaching(), 3 + 1),
    ],
)
def test_sound_methods_pass_and_their_networks_are_counted(method, cost):
    trainer = after(trainer_of(method), 1)
    saved = TrainerCopy(trainer)
    after(trainer, 1).result(trainer.example)  # as validation does
    saved.restore()
    after(trainer, 3).method_networks.check_training()
    assert trainer.forward_equivalents() / 16 == cost


def test_a_launch_and_debug_both_refuse(cli, tmp_path):
    plugin = write(tmp_path / "headed.py", PLUGIN)
    assert "self.head.weight, which never trains" in work_here(tiny_plan(tmp_path, "headed", plugins=[plugin]))[0]
    status, _, err = cli("run", *TINY_FLAGS, "--grid", "headed", "--plugin", plugin, "--debug")
    assert (status, "never trains" in err) == (2, True)


def normalised_head():
    return nn.Sequential(nn.Flatten(), nn.Linear(16, 8), nn.BatchNorm1d(8), nn.Linear(8, 4))


def normalised_maps():
    return nn.Sequential(nn.BatchNorm2d(1), nn.Flatten(), nn.Linear(16, 4))


@pytest.mark.parametrize(
    ("model", "samples", "seen"), [(normalised_head, 9, 8), (normalised_head, 10, 10), (normalised_maps, 9, 9)]
)
def test_a_last_batch_is_left_out_only_if_the_network_cannot_train_on_it(model, samples, seen):
    trainer = trainer_of(Plain(), model(), samples)
    assert after(trainer, trainer.length).forward_equivalents() == 2 * 3 * seen


def test_batches_of_one_are_refused_under_such_a_network():
    with pytest.raises(BadInput, match=r"train\.batch_size"):
        trainer_of(Plain(), normalised_head(), batch_size=1)
