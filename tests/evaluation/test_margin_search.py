"""The margin search and its masking test."""

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from bench.data.readers import read_digits
from bench.evaluation.attacks import margin
from bench.evaluation.attacks.autoattack import Budget
from bench.evaluation.attacks.dispatch import run_attack
from bench.evaluation.attacks.margin import margin_search
from bench.evaluation.attacks.masking import MASKED
from bench.evaluation.target import Target
from bench.records.columns import strongest, title_for_scores
from bench.records.scores import MARGIN
from methods.core.threat import L2Ball, LinfBall
from tests.evaluation.scoring import score, scorer_for
from tests.support import CPU, CUDA


class Rounded(nn.Module):
    """It hides its gradient, and is no more robust for that."""

    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, images):
        return self.model(images.mul(64).round() / 64)


@pytest.mark.parametrize("classes", [2, 10, 100])
@pytest.mark.parametrize(("ball", "dual"), [(LinfBall(0.01), 1), (L2Ball(0.06), 2)])
def test_on_a_linear_model_it_reaches_the_closed_form(classes, ball, dual):
    torch.manual_seed(0)
    linear = nn.Linear(64, classes)
    network = nn.Sequential(nn.Flatten(), linear)
    images = 0.2 + 0.6 * torch.rand(200, 1, 8, 8)  # so that no pixel is clipped
    with torch.no_grad():
        linear.bias -= network(images).mean(0)  # so that every class is predicted
        logits = network(images)
        labels = logits.argmax(1)
        slopes = (linear.weight[labels, None] - linear.weight).norm(p=dual, dim=2)
        lowest = logits.gather(1, labels[:, None]) - logits - ball.eps * slopes
        lowest = lowest.scatter(1, labels[:, None], torch.inf).amin(1)
    target = Target(network, images)
    found, robust = run_attack(margin_search, target, images, labels, ball, 0)
    assert robust.equal(lowest > 0)
    assert 10 < robust.sum() < 190
    close = robust & (lowest < lowest[robust].quantile(0.25))
    assert torch.allclose(target.margins(found, labels)[close], lowest[close], atol=1e-5)


@pytest.mark.parametrize(("norm", "eps"), [("linf", 0.1), ("l2", 0.6)])
def test_it_breaks_what_apgd_breaks_for_a_tenth_of_its_passes(model, tmp_path, norm, eps):
    scorer = scorer_for(model, tmp_path, budget=Budget(queries=100))
    ours, theirs = (score(scorer, name, 100, eps, norm=norm) for name in (MARGIN, "apgd"))
    assert 20 < theirs.accuracy < 90
    assert [image for image in range(100) if ours.robust[image] > theirs.robust[image]] == []
    assert (ours.passes < 0.12 * theirs.passes, ours.is_masked, ours.alarms) == (True, False, [])


def test_the_size_of_a_call_changes_no_verdict(model):
    images, labels = read_digits().test[:40].floats(CPU)
    whole, in_parts = Target(model, images), Target(model, images)
    in_parts.call_size = 7
    results = [run_attack(margin_search, target, images, labels, LinfBall(0.1), 0) for target in (whole, in_parts)]
    assert results[0].robust.equal(results[1].robust)


def test_no_stage_reads_a_value_on_the_host(model):
    operators = set()

    class Listing(TorchDispatchMode):
        def __torch_dispatch__(self, operator, _types, args=(), kwargs=None):
            operators.add(operator.overloadpacket.__name__)
            return operator(*args, **(kwargs or {}))

    images, labels = read_digits().test[:20].floats(CPU)
    with torch.no_grad():
        search = margin._Search(Target(model, images), images, labels, LinfBall(0.1))
        owners, classes = search.closest_pairs(1)
        with Listing():
            search.run(margin.UNTARGETED, owners)
            search.run(margin.CLOSEST_PAIRS[1], owners, classes, images[owners])
    assert "convolution" in operators
    assert not operators & {"_local_scalar_dense", "item", "nonzero", "masked_select", "equal", "is_nonzero"}


def test_a_masked_model_gets_square_and_a_warning(model, tmp_path):
    budget = Budget(queries=200)
    masked = score(scorer_for(Rounded(model), tmp_path / "masked", budget=budget), MARGIN, 100, 0.15, shard=60)
    healthy = score(scorer_for(model, tmp_path / "healthy", budget=budget), MARGIN, 100, 0.15, shard=60)
    assert (masked.is_masked, MASKED in masked.alarms, healthy.is_masked) == (True, True, False)
    # The search alone breaks nothing there.
    assert healthy.accuracy < masked.accuracy < masked.correct.count("1") - masked.masking_test.broken
    assert masked.margins == []


def test_a_model_with_no_robust_example_needs_no_test(model, tmp_path):
    found = score(scorer_for(model, tmp_path), MARGIN, 20, 0.9)
    assert (found.accuracy, found.masking_test) == (0, None)


def test_it_ranks_above_pgd_and_is_never_headed_aa(model, tmp_path):
    assert strongest(["pgd50-10", "apgd", MARGIN]) == MARGIN
    assert strongest([MARGIN, "aa-audited"]) == "aa-audited"
    assert title_for_scores(MARGIN, [score(scorer_for(model, tmp_path), MARGIN, 10)], ()) == "Margin"


@pytest.mark.cuda
def test_the_gpu_breaks_the_same_images(model):
    verdicts = []
    for device in (CPU, CUDA):
        images, labels = read_digits().test[:12].floats(device)
        verdicts.append(
            run_attack(margin_search, Target(model, images), images, labels, LinfBall(0.15), 0).robust.cpu()
        )
    assert verdicts[0].equal(verdicts[1])
    assert 0 < verdicts[0].sum() < 12
