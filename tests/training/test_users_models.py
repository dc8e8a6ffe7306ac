"""A model with one of the habits of real repositories trains exactly as its tidy twin does."""

from functools import partial

import pytest
import torch
from torch import nn

from bench.core.errors import BadInput
from tests.models.habits import Plain, SqueezesFeatures
from tests.training.trainers import ROWS, losses_of, shortened, trainer_for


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


@pytest.mark.parametrize("row", ["fgsm-rs+qub-static", "fgsm-ga", "fgsm-law"])
def test_a_model_that_cannot_take_one_image_trains_on_it_all_the_same(row):
    def weights(model):
        trainer = trainer_for(row, model, batch_size=4, samples=5, epochs=1)
        return losses_of(trainer), trainer.learner.counters.passes, list(trainer.learner.model.parameters())

    torch.testing.assert_close(weights(SqueezesFeatures), weights(Plain))


def test_a_tensor_that_stays_on_another_device_is_named_as_the_cause():
    class Stranded(Tidy):
        def forward(self, x):
            return super().forward(x - torch.ones(1, 8, 8))

    with pytest.raises(BadInput, match="cannot run on meta"):
        trainer_for("no-at", lambda: Stranded().to("meta"), device=torch.device("meta"))


def tiny_vit():
    vit = pytest.importorskip("timm.models.vision_transformer")
    return vit.VisionTransformer(8, 4, in_chans=1, num_classes=5, embed_dim=16, depth=1, num_heads=2)


@pytest.mark.parametrize("row", [name for name, row in ROWS.items() if row.objective == "plain"])
def test_every_method_trains_a_vit(row):
    trainer = shortened(trainer_for(row, tiny_vit, optimizer="adamw", batch_size=4, samples=4))
    attention = trainer.learner.model.blocks[0].attn
    assert attention.fused_attn
    before = attention.qkv.weight.detach().clone()
    losses_of(trainer)
    assert attention.qkv.weight.grad.any()
    assert not attention.qkv.weight.equal(before)


def test_a_second_derivative_through_fused_attention_is_that_of_attention_written_out():
    fused, written_out = (trainer_for("fgsm-ga", tiny_vit) for _ in range(2))
    written_out.learner.model.blocks[0].attn.fused_attn = False
    torch.testing.assert_close(*((losses_of(each), each.result.state_dict()) for each in (fused, written_out)))
