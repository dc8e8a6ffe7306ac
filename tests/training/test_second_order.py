"""The closed forms against torch's own double backward."""

import weakref
from contextlib import nullcontext
from functools import cache

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from bench.core.config import Model
from bench.models.execution import autocast
from bench.models.zoo import build_model
from bench.training import second_order
from bench.training.second_order import closed_forms
from tests.support import finished, tiny_plan
from tests.training.trainers import losses_of, trainer_for

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)]


class FromImages(nn.Module):
    """A convolution whose weight depends on its input."""

    def forward(self, x):
        return nn.functional.conv2d(x, x[:, :, :1, :1].tanh())


class Checkpointed(nn.Sequential):
    def forward(self, x):
        return checkpoint(super().forward, x, use_reentrant=False)


def odd_layers():
    return nn.Sequential(
        nn.Conv2d(3, 6, (3, 2), stride=(2, 1), padding=(1, 0), dilation=(1, 2), groups=3),
        nn.BatchNorm2d(6),
        nn.SiLU(),
        Checkpointed(nn.Conv2d(6, 6, 1), nn.BatchNorm2d(6), nn.Tanh()),
        nn.ConvTranspose2d(6, 4, 3, stride=2, output_padding=1),
        nn.InstanceNorm2d(4, affine=True),
        FromImages(),
        nn.BatchNorm2d(4, affine=False),
        nn.utils.parametrizations.weight_norm(nn.Conv2d(4, 4, 3, padding="same", padding_mode="reflect")),
        nn.Flatten(2),
        nn.Conv1d(4, 5, 3, stride=2),
        nn.BatchNorm1d(5),
        nn.Tanh(),
        nn.AdaptiveAvgPool1d(1),
        nn.Flatten(),
        nn.BatchNorm1d(5),
    )


def penalty_gradients(make, context, *, order=2, train=True, device="cpu", dtype=torch.float64, reduced=False):
    """Of a penalty on the input gradient, in the images and all weights, as one vector."""
    torch.manual_seed(0)
    model = make().train(train)
    for parameter in model.parameters():
        if parameter.dim() == 1:
            nn.init.normal_(parameter)
    model.to(device, dtype)
    images = torch.rand(4, 3, 8, 8).to(device, dtype).requires_grad_()
    with autocast(images.device, reduced):
        value = nn.functional.cross_entropy(model(images), torch.arange(4, device=device))
    for _ in range(order - 1):
        with context(value):
            value = torch.autograd.grad(value, images, create_graph=True)[0].norm()
    gradients = torch.autograd.grad(value, [images, *model.parameters()], materialize_grads=True)
    return torch.cat([gradient.flatten() for gradient in gradients])


def resnet(name="resnet18"):
    return build_model(Model(name=name), (3, 8, 8), 5).to(memory_format=torch.channels_last)


def error(found, expected):
    return float((found - expected).norm() / expected.norm())


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("train", [True, False])
@pytest.mark.parametrize("make", [odd_layers, resnet])
def test_the_closed_forms_equal_autograd(make, train, device):
    ours, stock = (penalty_gradients(make, way, train=train, device=device) for way in (closed_forms, nullcontext))
    assert 0 < error(ours, stock) < 1e-9


@pytest.mark.parametrize("device", DEVICES)
def test_they_lose_no_more_than_autograd_in_bf16(device):
    def make():
        layers = nn.Conv2d(3, 16, 3), nn.BatchNorm2d(16), nn.SiLU(), nn.Conv2d(16, 16, 3), nn.BatchNorm2d(16), nn.SiLU()
        return nn.Sequential(*layers, nn.Flatten(), nn.Linear(256, 5)).to(memory_format=torch.channels_last)

    exact, reduced = penalty_gradients(make, nullcontext), {"dtype": torch.float32, "reduced": True, "device": device}
    ours, stock = (error(penalty_gradients(make, way, **reduced).cpu(), exact) for way in (closed_forms, nullcontext))
    assert ours < min(0.05, 1.5 * stock)


@pytest.mark.parametrize("device", DEVICES)
def test_a_third_derivative_is_exact_or_refused(device):
    def make():
        return nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.Tanh(), nn.Conv2d(4, 5, 6), nn.Flatten())

    ours, stock = (
        penalty_gradients(make, way, order=3, train=False, device=device) for way in (closed_forms, nullcontext)
    )
    assert error(ours, stock) < 1e-9
    with pytest.raises(RuntimeError, match="no third derivative"):
        penalty_gradients(make, closed_forms, order=3, device=device)


def test_one_graph_gives_two_gradients_and_is_then_freed():
    model, results = resnet().double(), []
    for way in (closed_forms, nullcontext):
        images = torch.linspace(0, 1, 768).view(4, 3, 8, 8).sin().double().requires_grad_()
        gradients, losses = [], model(images).sum(0)
        for index in (0, 1):
            with way(losses[index]):
                gradients += torch.autograd.grad(losses[index], images, create_graph=True)
        results += torch.autograd.grad((gradients[0] * gradients[1]).sum(), model.conv1.weight, retain_graph=True)
        alive = weakref.ref(images)
        del images, gradients, losses
        assert alive() is None
    assert error(*results) < 1e-9


def test_the_branch_for_cudnn_s_batch_norm():
    """CPU kernels stand in for cuDNN's, under its real autograd node."""
    aten = torch.ops.aten

    def forward(x, weight, bias, running_mean, running_var, training, momentum, eps):
        result = aten.native_batch_norm(x, weight, bias, running_mean, running_var, training, momentum, eps)
        return *result, torch.empty(0, dtype=torch.uint8)

    def backward(x, above, weight, running_mean, running_var, mean, inverse_sd, eps, _reserve):
        statistics = running_mean, running_var, mean, inverse_sd
        return aten.native_batch_norm_backward(above, x, weight, *statistics, True, eps, [True] * 3)

    class CudnnBatchNorm(nn.BatchNorm2d):
        def forward(self, x):
            result = torch.cudnn_batch_norm(x, self.weight, self.bias, None, None, True, 0.1, self.eps)[0]
            assert result.grad_fn.name() == "CudnnBatchNormBackward0"
            return result

    def make():  # with no convolution, so that only this branch can differ from autograd
        return nn.Sequential(CudnnBatchNorm(3), nn.Tanh(), CudnnBatchNorm(3), nn.Flatten(), nn.Linear(192, 5))

    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("cudnn_batch_norm", forward, "CPU")
        library.impl("cudnn_batch_norm_backward", backward, "CPU")
        ours, stock = (penalty_gradients(make, way) for way in (closed_forms, nullcontext))
    assert 0 < error(ours, stock) < 1e-12


@pytest.mark.parametrize("fault", [lambda *_: None.missing_field, lambda *arguments: (2 * arguments[2][0], None, None)])
def test_plain_autograd_takes_over_if_they_fail_their_own_check(monkeypatch, capsys, fault):
    expected = losses_of(trainer_for("fgsm-ga"), 3)
    monkeypatch.setattr(second_order, "_rewire", fault)
    monkeypatch.setattr("bench.training.learner.closed_forms_work", cache(second_order.closed_forms_work.__wrapped__))
    assert losses_of(trainer_for("fgsm-ga"), 3) == pytest.approx(expected, rel=1e-4)
    assert capsys.readouterr().err.count("plain autograd is used") == 1


def test_they_are_on_unless_switched_off(monkeypatch, tmp_path):
    calls = []
    monkeypatch.setattr("bench.training.learner.closed_forms", lambda loss: calls.append(1) or closed_forms(loss))
    (run,) = finished(tiny_plan(tmp_path / "off", "fgsm-ga", "execution.closed_forms=false"))
    assert (calls, run.training().slices[0].ways) == ([], ["no closed forms"])
    finished(tiny_plan(tmp_path, "fgsm-ga"))
    assert len(calls) == 12  # one in each step, since the clean gradient is a constant
