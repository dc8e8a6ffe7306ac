import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from torch.nn.functional import cross_entropy

from methods.core.objectives import CURVATURE_BOUND, quadratic_upper_bound, qub_share, smoothed_targets
from methods.fgsm_ga import misalignment


@st.composite
def cases(draw):
    classes = draw(st.integers(2, 12))
    clean, adversarial = torch.tensor(draw(arrays("float64", (2, 1, classes), elements=st.floats(-30, 30))))
    return clean, adversarial, torch.tensor([draw(st.integers(0, classes - 1))]), draw(st.sampled_from([0, 0.1, 0.4]))


@given(cases())
def test_qub_bounds_the_adversarial_loss_and_touches_it_at_the_clean_logits(case):
    clean, adversarial, label, smoothing = case
    targets = smoothed_targets(label, clean, smoothing)
    bounded = cross_entropy(adversarial, label, label_smoothing=smoothing)
    assert quadratic_upper_bound(clean, adversarial, targets) >= bounded - 1e-9
    assert quadratic_upper_bound(adversarial, adversarial, targets).item() == pytest.approx(bounded.item(), abs=1e-9)


@given(cases())
def test_the_gradient_is_the_closed_form_with_nothing_detached(case):
    clean, adversarial, label, smoothing = case
    targets, p, shift = smoothed_targets(label, clean, smoothing), clean.softmax(1)[0], (adversarial - clean)[0]
    inputs = clean.clone().requires_grad_(), adversarial.clone().requires_grad_()
    by_clean, by_adversarial = torch.autograd.grad(quadratic_upper_bound(*inputs, targets).sum(), inputs)
    torch.testing.assert_close(by_adversarial[0], p - targets[0] + shift / 2)
    torch.testing.assert_close(by_clean[0], (p.diag() - p.outer(p)) @ shift - shift / 2)


@given(cases())
def test_lemma_2(case):
    logits, _, label, smoothing = case
    hessian = torch.autograd.functional.hessian(
        lambda z: cross_entropy(z[None], label, label_smoothing=smoothing), logits[0]
    )
    assert torch.linalg.matrix_norm(hessian, 2) <= CURVATURE_BOUND + 1e-12


def test_a_worked_example():
    clean, adversarial = torch.tensor([[2.0, 0, -1]]), torch.tensor([[1.0, 1, 0]])
    assert quadratic_upper_bound(clean, adversarial, torch.eye(3)[:1]).item() == pytest.approx(1.232257, abs=1e-6)


def test_qub_decreasing_falls_linearly():
    assert [qub_share("qub-decreasing", epoch, 4) for epoch in range(5)] == [1, 0.75, 0.5, 0.25, 0]


def test_gradalign_leaves_out_zero_gradients():
    first = torch.tensor([[0.0, 0], [1, 0], [1e-30, 0]], requires_grad=True)
    penalty = misalignment(first, torch.tensor([[1.0, 0], [0, 1], [1, 0]]))
    assert penalty == 1
    assert torch.autograd.grad(penalty, first)[0].isfinite().all()
    assert misalignment(torch.zeros(2, 3), torch.ones(2, 3)) == 0
