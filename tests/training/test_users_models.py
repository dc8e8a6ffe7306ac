"""A model with one of the habits of real repositories trains exactly as its tidy twin does."""

from functools import partial

import pytest
import torch
from torch import nn

from tests.training.trainers import losses_of, trainer_for


class Tidy(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.norm, self.fc = nn.Conv2d(1, 4, 3), nn.BatchNorm2d(4), nn.Linear(4, 5)

    def pooled(self, x):
        return self.norm(self.conv(x)).relu().mean((2, 3))

    def forward(self, x):
        return self.fc(self.pooled(x - 0.5))


class InPlace(Tidy):
    def forward(self, x):
        return self.fc(self.pooled(x.sub_(0.5)))


class Squeezing(Tidy):
    def forward(self, x):
        return self.fc(self.pooled(x - 0.5).squeeze()).squeeze()


class Forgetful(Tidy):
    def train(self, mode=True):
        super().train(mode)


def hooked():
    model = nn.Sequential(nn.Flatten(), nn.Linear(64, 5))
    model.register_forward_pre_hook(lambda _, inputs: inputs[0].sub_(0.5))
    return model


def dropping():
    return nn.Sequential(nn.Flatten(), nn.Dropout(inplace=True), nn.Linear(64, 5))


def weight_normalised(normalise):
    model = Tidy()
    normalise(model.conv)
    return model


def outcome(row, model):
    trainer = trainer_for(row, model, batch_size=4, samples=9, weight_averaging=0.5)  # the last batch has one image
    trainer.method.steps = 2
    return losses_of(trainer, 4), list(trainer.result.state_dict().values())


@pytest.mark.parametrize("row", ["no-at", "fgsm-rs+qub-static", "fgsm-ga", "fgsm-uap", "fgsm-law", "pgd-at-awp"])
@pytest.mark.parametrize("model", [InPlace, Squeezing, Forgetful])
def test_a_habit_changes_nothing(row, model):
    torch.testing.assert_close(outcome(row, model), outcome(row, Tidy))


@pytest.mark.parametrize(("model", "is_copied"), [(hooked, True), (dropping, True), ("digits-cnn", False)])
def test_the_images_are_copied_only_for_a_model_that_may_change_them(model, is_copied):
    learner, seen = trainer_for("no-at", model).learner, []
    learner.model.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0]))
    images = torch.ones(2, 1, 8, 8)
    learner.logits(images, "train")
    assert images.eq(1).all()
    assert (seen[0] is not images) == is_copied


@pytest.mark.filterwarnings("ignore:.*weight_norm")
@pytest.mark.parametrize("row", ["n-fgsm", "fgsm-law"])
def test_both_kinds_of_weight_normalisation_give_the_same_average(row):
    kinds = nn.utils.weight_norm, nn.utils.parametrizations.weight_norm
    torch.testing.assert_close(*(outcome(row, partial(weight_normalised, kind)) for kind in kinds))


def test_a_weight_that_two_layers_share_is_averaged_once():
    def tied():
        shared = nn.Linear(5, 5)
        return nn.Sequential(nn.Flatten(), nn.Linear(64, 5), shared, nn.Tanh(), shared)

    trainer = trainer_for("no-at", tied, weight_averaging=0.5)
    before = trainer.result[2].weight.detach().clone()
    trainer.advance()
    expected = (before + trainer.learner.model[2].weight) / 2
    torch.testing.assert_close(trainer.result[2].weight, expected, atol=1e-7, rtol=0)
