"""Whatever plain torch runs is scored as plain torch would score it."""

import pytest
import torch
from torch.nn.functional import cross_entropy

from bench import api
from bench.core.config import Model
from bench.core.errors import BadInput
from bench.evaluation.target import Target
from bench.models.execution import forward_flops, output_layer, use_layout
from bench.models.zoo import build_model, check_model
from tests.models.habits import HABITS, HidesAPath, Plain, SqueezesFeatures, Views, ViewsInTraining
from tests.support import NET_TEMPLATE, write

pytestmark = pytest.mark.filterwarnings("ignore:.*weight_norm.* is deprecated")
GREY = (1, 8, 8)


def made(habit):
    torch.manual_seed(0)
    model = habit()
    model(torch.rand(16, *GREY))  # so that BatchNorm has statistics, and the model holds whatever it keeps
    return model


@pytest.mark.parametrize("search", ["fp32", "fast"])
@pytest.mark.parametrize("habit", [*HABITS, HidesAPath])
def test_logits_and_gradients_are_plain_torch_s_for_any_batch(habit, search):
    model = made(habit)
    images, labels = torch.rand(5, 8, 8, 1).permute(0, 3, 1, 2), torch.arange(5)
    before = images.clone()
    target = Target(model, images, search)
    model.eval()
    leaf = images.clone(memory_format=torch.contiguous_format).requires_grad_()
    logits = model(leaf.clone())
    (gradient,) = torch.autograd.grad(cross_entropy(logits, labels, reduction="sum"), leaf)
    tolerance = 1e-4 if search == "fp32" else 0.2
    for size in (5, 1):
        for found, expected in (
            (target(images[:size]), logits),
            (target.loss_gradient(images[:size], labels[:size]), gradient),
        ):
            assert found.shape == expected[:size].shape
            assert (found - expected[:size]).norm() <= tolerance * expected[:size].norm()
        assert torch.equal(target.judge(images[:size]), logits[:size].argmax(1))
    assert torch.equal(images, before)


@pytest.mark.parametrize("habit", HABITS)
def test_the_classifier_and_the_flops_are_found(habit):
    model = made(habit)
    assert output_layer(model, torch.rand(1, *GREY)) is model.fc
    assert forward_flops(model, GREY) == 2 * (36 * 6 * 9 + 16 * 4 * 54 + 640)


@pytest.mark.parametrize("habit", [Views, SqueezesFeatures])
def test_attacks_give_the_plain_model_s_scores(habit):
    scores = [
        api.evaluate(made(each), dataset="digits", eps=0.05, attacks=["pgd10", "fgsm", "deepfool", "apgd"], size=12)
        for each in (Plain, habit)
    ]
    assert scores[0]["sa"] > 0
    assert scores[0] | {"passes": None} == scores[1] | {"passes": None}


def test_the_layout_suits_every_mode_and_leaves_the_model_as_it_was():
    for habit, layout in ((Plain, torch.channels_last), (ViewsInTraining, torch.contiguous_format)):
        model = made(habit)
        statistics = model.bn.running_mean.clone()
        assert use_layout(model, torch.rand(2, *GREY), "channels-last", reduced=False) == layout
        assert model(torch.rand(2, *GREY)).shape == (2, 10)
        assert model.bn.num_batches_tracked == 2
        assert not torch.equal(model.bn.running_mean, statistics)


@pytest.mark.parametrize("place", ["on_import", "on_building", "on_calling"])
def test_a_fixed_device_is_named_with_its_line(tmp_path, place):
    line = "mean = torch.zeros(1).to('cuda:99')"
    file = write(
        tmp_path / "net.py", NET_TEMPLATE.format(**{"on_import": "", "on_building": "", "on_calling": "", place: line})
    )
    with pytest.raises(BadInput, match=r"to\('cuda:99'\)` at line \d+ of net.py.* fixes a device"):
        check_model(build_model(Model(name=f"{file}:Net"), GREY, 10), "net", GREY, 10)


def test_a_constant_that_stays_on_the_cpu_is_named_on_another_device():
    class Stays(Plain):
        def forward(self, x):
            return super().forward(x - torch.ones(8))

    with pytest.raises(BadInput, match=r"torch.ones\(8\).* fixes a device"):
        Target(Stays(), torch.rand(2, *GREY, device="meta"))
