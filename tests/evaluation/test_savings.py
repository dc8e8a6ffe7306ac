"""Scoring that does less work must give the same answer."""

import json

import pytest
import torch
from pyautoattack import AutoAttack
from torch import nn

from bench import api
from bench.core.worker_context import Stopped
from bench.data.readers import read_digits
from bench.evaluation import scorer as scoring
from bench.evaluation import target as targets
from bench.evaluation.attacks import pgd
from bench.evaluation.attacks.autoattack import STANDARD, Budget
from bench.evaluation.scorer import FELL_BACK
from bench.evaluation.target import Target, memory_budget
from methods.core.threat import LinfBall
from tests.evaluation.scoring import CUT, score, scorer_for
from tests.support import CPU, finished, tiny_plan, work_here


@pytest.mark.parametrize("steps", [7, 20, 51])
def test_pgd_skips_cycles_and_ends_on_the_same_bits(model, monkeypatch, steps):
    images, labels = read_digits().test[:100].floats(CPU)
    skipping, plain = Target(model, images), Target(model, images)
    skipping.call_size = plain.call_size = 1  # a kernel's rounding may depend on the size of its batch
    found = pgd.ascend(skipping, images, labels, LinfBall(0.05), images, steps, 0.5)
    current = images
    for _ in range(steps):
        current = current + 0.5 * 0.05 * plain.loss_gradient(current, labels).sign()
        current = current.clamp((images - 0.05).clamp(min=0), (images + 0.05).clamp(max=1))
    assert found.equal(current)
    assert plain.counter.passes == 2 * 100 * steps
    assert skipping.counter.passes < (0.8 if steps == 51 else 1.01) * plain.counter.passes


def test_the_stages_give_what_the_stock_ensemble_gives(model, tmp_path):
    images, labels = read_digits().test[:100].floats(CPU)
    stock = AutoAttack(model, norm="Linf", eps=0.15, seed=0, version="standard", device="cpu")
    CUT.apply(stock, 10)
    _, predictions = stock.run_standard_evaluation(images, labels, batch_size=100)
    found = score(scorer_for(model, tmp_path), "aa", 100, 0.15)
    assert [bit == "1" for bit in found.robust] == (predictions == labels).tolist()
    assert 10 < found.accuracy < 80


def test_aa_after_apgd_or_an_interruption_repeats_nothing(model, tmp_path, attacked):
    whole = score(scorer_for(model, tmp_path / "whole"), "aa")
    expected = list(attacked)
    attacked.clear()
    score(scorer_for(model, tmp_path), "apgd")
    with pytest.raises(Stopped):
        score(scorer_for(model, tmp_path, stop=lambda: len(attacked) == 3), "aa")
    resumed = score(scorer_for(model, tmp_path), "aa")
    # FAB had ended, but was not judged and saved, when the stop came.
    assert attacked == [*expected[:3], *expected[2:]]
    assert (resumed.robust, resumed.passes) == (whole.robust, whole.passes)


def test_every_score_counts_its_passes(model, tmp_path):
    calls = []
    model.register_forward_hook(lambda _, inputs, __: calls.append((len(inputs[0]), inputs[0].requires_grad)))
    scorer = scorer_for(nn.Sequential(Untraceable(model)), tmp_path)
    assert score(scorer, "sa").passes == 60
    calls.clear()
    counted = score(scorer, "pgd3-2").passes
    assert counted == sum(images * (2 if with_gradient else 1) for images, with_gradient in calls)


class Untraceable(nn.Module):
    def __init__(self, model, limit=10**6):
        super().__init__()
        self.model = model
        self.limit = limit

    def forward(self, images):
        if len(images) > self.limit:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return self.model(images)


def test_scoring_halves_its_batches_until_they_fit(model, tmp_path, capsys):
    expected = score(scorer_for(model, tmp_path / "roomy"), "apgd")
    assert score(scorer_for(Untraceable(model, limit=20), tmp_path), "apgd").robust == expected.robust
    assert "trying again with 15 images" in capsys.readouterr().err


def test_workers_on_one_card_share_its_memory(monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: type("Card", (), {"total_memory": 24e9}))
    alone, shared = (sum(memory_budget(torch.device("cuda"), sharing)) for sharing in (1, 2))
    assert 2 * shared == alone < 0.6 * 24e9


@pytest.mark.parametrize("blunted", [False, True])
def test_a_weaker_search_falls_back_to_fp32(model, tmp_path, monkeypatch, blunted):
    class Blunt(nn.Module):
        def forward(self, images):
            return model(images.detach()) + 0 * images.sum()

    if blunted:
        monkeypatch.setattr(targets, "in_bf16", lambda *_: Blunt())
    strict, fast = (score(scorer_for(model, tmp_path), "pgd10", 200, search=each) for each in ("fp32", "fast"))
    assert (fast.searches, fast.notes) == (({"fp32"}, [FELL_BACK]) if blunted else ({"fast"}, []))
    assert fast.robust == strict.robust if blunted else abs(fast.accuracy - strict.accuracy) <= 1


def test_a_stored_fp32_score_answers_a_tf32_request_and_no_other(tmp_path):
    finished(tiny_plan(tmp_path, "no-at"))
    assert work_here(tiny_plan(tmp_path, "no-at", "eval.search=tf32")) == []
    assert work_here(tiny_plan(tmp_path, "no-at", "eval.search=fast")) == [None]


def test_evaluate_resumes_and_keeps_other_models_apart(cli, trained, monkeypatch):
    flags = "--attacks", "pgd3", "--size", 60, "--shard", 20, "--json"
    expected = cli("evaluate", trained["n-fgsm"].path, *flags, "--work", "elsewhere").out
    measured = []
    measure = scoring.measure

    def interrupted(*arguments):
        measured.append(arguments[2])
        if len(measured) == 5:
            raise KeyboardInterrupt
        return measure(*arguments)

    monkeypatch.setattr(scoring, "measure", interrupted)
    assert cli("evaluate", trained["n-fgsm"].path, *flags).status == 130
    assert cli("evaluate", trained["n-fgsm"].path, *flags).out == expected
    assert len(measured) == 7
    assert json.loads(cli("evaluate", trained["no-at"].path, *flags).out)["pgd3"] != json.loads(expected)["pgd3"]


def test_saved_stages_serve_only_their_own_eps_and_checkpoint(model, trained, tmp_path):
    small, large = (score(scorer_for(model, tmp_path), "apgd", eps=eps) for eps in (0.05, 0.2))
    other = score(scorer_for(api.load_model(trained["no-at"].path), tmp_path), "apgd", eps=0.2, checkpoint="last")
    assert small.accuracy > large.accuracy > other.accuracy


def test_the_full_budget_is_the_library_s_standard_one():
    def budgets(ensemble):
        attacks = ensemble.apgd, ensemble.apgd_targeted, ensemble.fab, ensemble.square
        return [getattr(each, key, None) for each in attacks for key in ("n_iter", "n_target_classes", "n_queries")]

    stock, ours = (AutoAttack(nn.Identity(), norm="Linf", eps=0.1, version="standard", device="cpu") for _ in range(2))
    Budget().apply(ours, 10)
    assert budgets(ours) == budgets(stock)
    assert stock.attacks_to_run == list(STANDARD)
