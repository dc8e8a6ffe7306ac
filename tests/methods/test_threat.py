import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from scipy import stats

from bench.training.randomness import NoiseSource
from methods import Noise
from methods.core.threat import BALLS
from tests.support import CPU

# Each norm's order, and its dual's.
ORDERS = {"linf": (torch.inf, 1), "l2": (2, 2)}
norms = pytest.mark.parametrize("norm", BALLS)


def batches(low, high):
    return arrays("float64", (3, 2, 2, 2), elements=st.floats(low, high, width=32)).map(torch.tensor)


@norms
@given(batches(0, 1), batches(-2, 2), st.floats(0.01, 2))
def test_a_projection_is_allowed_and_leaves_what_is_allowed_alone(norm, centre, images, eps):
    ball = BALLS[norm](eps)
    found = ball.project(images, centre)
    sizes = torch.linalg.vector_norm(found - centre, ORDERS[norm][0], (1, 2, 3))
    torch.testing.assert_close(ball.measure(found - centre), sizes)
    assert (sizes <= eps + 1e-12).all()
    assert found.equal(found.clamp(0, 1))
    inside = centre.lerp(found, 0.5)
    assert ball.project(inside, centre).equal(inside)


@given(batches(-0.5, 0.5))
def test_the_l2_projection_is_torch_s_renorm(perturbation):
    centre = torch.full_like(perturbation, 0.5)
    found = BALLS["l2"](0.3).project(centre + perturbation, centre)
    torch.testing.assert_close(found - centre, perturbation.renorm(2, 0, 0.3))


@norms
@given(batches(-1, 1))
def test_the_steepest_step_gains_the_dual_norm(norm, gradient):
    ball = BALLS[norm](1)
    step = ball.steepest(gradient)
    dual = torch.linalg.vector_norm(gradient, ORDERS[norm][1], (1, 2, 3))
    torch.testing.assert_close((step * gradient).sum((1, 2, 3)), dual)
    torch.testing.assert_close(ball.measure(step), (dual > 0).double())


def test_an_l2_step_is_whole_where_the_gradient_s_squares_underflow():
    gradient = torch.tensor([3e-30, -4e-30]).view(1, 1, 1, 2)
    assert BALLS["l2"](1).steepest(gradient).flatten().tolist() == pytest.approx([0.6, -0.8])


def test_an_l2_start_has_a_uniform_radius():
    ball = BALLS["l2"](0.5)
    radii = ball.measure(ball.draw(Noise(NoiseSource.seeded(0, CPU), (2000, 3, 4, 4))))
    assert stats.kstest(radii, stats.uniform(0, 0.5).cdf).pvalue > 0.01
