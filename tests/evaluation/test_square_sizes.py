"""Square and AutoAttack on images of any size."""

import itertools

import pytest
import torch
from pyautoattack.square import SquareAttack
from torch import nn

from bench.evaluation.attacks.autoattack import STANDARD, Budget, Ensemble
from bench.evaluation.attacks.square import tiles_fit
from methods.core.threat import BALLS

SIZES = [(28, 20), (32, 48), (14, 14), (4, 4), (1, 9), (9, 1), (1, 1)]


def test_the_library_s_own_attack_is_kept_exactly_where_it_runs():
    def runs(height, width):
        attack = SquareAttack(lambda x: torch.ones(len(x), 2), "L2", n_queries=0, eps=1)
        try:
            attack.perturb(torch.zeros(1, 1, height, width), torch.tensor([0]))
        except (RuntimeError, ZeroDivisionError):
            return False
        return True

    for size in itertools.product([1, 4, 5, 8, 10, 12, 14, 17, 19, 24, 28, 32], [1, 3, 10, 11, 20, 28]):
        assert tiles_fit(*size) == runs(*size), size


@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize("norm", ["l2", "linf"])
def test_square_breaks_a_near_boundary_within_the_ball_and_never_a_far_one(norm, size):
    images = torch.full((2, 1, *size), 0.5)
    ball = BALLS[norm](0.1)
    normal = torch.randn(size, generator=torch.Generator().manual_seed(0))
    normal /= normal.norm(2 if norm == "l2" else 1)
    # The linear boundary is 0.005 from the first image, and 0.105 from the second.
    images[1] += 0.1 * (normal if norm == "l2" else normal.sign())

    def model(x):
        assert x.shape[2:] == size
        return torch.stack([0.005 + ((x - 0.5) * normal).sum((1, 2, 3)), torch.zeros(len(x))], 1)

    found = Ensemble(["square"], Budget(queries=150))(model, images, torch.tensor([0, 0]), ball, 0)
    assert model(found).argmax(1).tolist() == [1, 0]
    assert ball.measure(found - images).max() <= 0.1 + 1e-6


@pytest.mark.parametrize("size", [(28, 20), (1, 1)])
@pytest.mark.parametrize("norm", ["l2", "linf"])
def test_all_of_autoattack_runs(norm, size):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Flatten(), nn.Linear(size[0] * size[1], 4))
    images = torch.rand(2, 1, *size)
    ensemble = Ensemble(STANDARD, Budget(iterations=2, targets=1, queries=3))
    assert ensemble(model, images, model(images).argmax(1), BALLS[norm](1e-5), 0).equal(images)
