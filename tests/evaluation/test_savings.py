"""Scoring that does less work must give the same answer."""

import json
from itertools import combinations

import pytest
import torch
from pyautoattack import AutoAttack
from torch import nn

from bench import api
from bench.core.worker_context import Stopped, WorkerContext
from bench.data.readers import read_digits
from bench.evaluation import scorer as scoring
from bench.evaluation import target as targets
from bench.evaluation.attacks import audit, pgd
from bench.evaluation.attacks.audit import audit_sample, most_missed, run_audit
from bench.evaluation.attacks.autoattack import SCREENING, STANDARD, Budget, Ensemble
from bench.evaluation.measure import merge_shards
from bench.evaluation.scorer import FELL_BACK, Scorer
from bench.evaluation.target import Target, memory_budget
from bench.records.run_folder import RunFolder
from bench.records.scores import AUDITED, Measurement
from methods.core.threat import LinfBall
from tests.support import CPU, finished, tiny_plan, work_here

CUT = Budget(iterations=10, targets=2, queries=30)


@pytest.fixture
def model(trained):
    return api.load_model(trained["n-fgsm"].path)


@pytest.fixture
def attacked(monkeypatch):
    """Each stage of AutoAttack that has run to its end, with its number of images."""
    stages = []
    call = Ensemble.__call__

    def noted(self, model, images, *rest):
        found = call(self, model, images, *rest)
        stages.append((*self.attacks, len(images)))
        return found

    monkeypatch.setattr(Ensemble, "__call__", noted)
    return stages


def scorer_for(model, folder, stop=lambda: False, images=None):
    worker = WorkerContext(CPU, 1, stop_requested=stop)
    return Scorer(model, images or read_digits().test, RunFolder(folder), worker, budget=CUT)


def score(scorer, name, size=60, eps=0.1, **settings):
    measurement = Measurement(name=name, eps=eps, size=size, shard=400, pgd_step=0.25, **settings)
    found = merge_shards(measurement, [scorer.shard(measurement, index) for index in range(len(measurement.shards))])
    return run_audit(scorer, found) if name == AUDITED else found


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


@pytest.mark.parametrize(("robust", "sampled"), [(12, 3), (14, 6), (9, 8), (5, 5)])
def test_the_bound_is_the_most_that_a_sample_misses_over_one_time_in_twenty(robust, sampled):
    samples = list(combinations(range(robust), sampled))
    missed = [sum(min(sample) >= broken for sample in samples) / len(samples) for broken in range(robust + 1)]
    assert most_missed(robust, sampled) == max(broken for broken, share in enumerate(missed) if share > 0.05)


@pytest.mark.parametrize(("robust", "size"), [(40, 40), (700, 100), (4701, 471)])
def test_the_sample_is_a_fixed_tenth_and_at_least_a_hundred(robust, size):
    sample = audit_sample(list(range(0, 2 * robust, 2)))
    assert len(set(sample)) == size
    assert sample == audit_sample(list(range(0, 2 * robust, 2)))
    assert sample[-1] > 1.8 * robust


def test_a_clean_audit_attacks_only_its_sample(model, tmp_path, attacked):
    found = score(scorer_for(model, tmp_path), AUDITED, 360, 0.02)
    assert attacked[2:] == [("fab-t", 100), ("square", 100)]
    assert (found.is_full_aa, found.audit.survivors) == (False, found.robust.count("1"))
    assert found.audit_bound == pytest.approx(100 * most_missed(found.audit.survivors, 100) / 360)
    assert found.passes < score(scorer_for(model, tmp_path), "aa", 360, 0.02).passes


def test_an_audit_that_breaks_an_image_goes_on_to_full_aa(model, tmp_path, monkeypatch):
    call = Ensemble.__call__

    def without_apgd(self, model, images, *rest):
        return images if self.attacks[0] in SCREENING else call(self, model, images, *rest)

    monkeypatch.setattr(Ensemble, "__call__", without_apgd)
    found = score(scorer_for(model, tmp_path), AUDITED, 360, 0.1)
    assert (found.is_full_aa, found.audit.escalated) == (True, "FAB or Square broke a sampled image")
    assert found.robust == score(scorer_for(model, tmp_path / "plain"), "aa", 360, 0.1).robust
    assert found.robust.count("1") < found.audit.survivors


def test_a_warning_sends_the_audit_on_to_full_aa(model, tmp_path):
    class Stepped(nn.Module):
        def forward(self, images):
            return model(images.mul(16).round() / 16)

    found = score(scorer_for(Stepped(), tmp_path), AUDITED, 360, 0.01)
    assert (found.audit.escalated, found.audit.sampled) == ("there was a warning", 0)


@pytest.mark.parametrize(("sampled", "heading"), [(2, "APGD-audited"), (100, "AA")])
def test_an_audited_column_is_headed_aa_only_after_full_aa(cli, monkeypatch, sampled, heading):
    monkeypatch.setattr(audit, "MIN_SAMPLED", sampled)
    monkeypatch.setattr(Ensemble, "__call__", lambda self, model, images, *_: images)
    plan = tiny_plan("results", "no-at", "eval.attacks=aa-audited", "threat.eps=0.001", "train.epochs=6")
    finished(plan)
    cli("report", "--no-figures")
    text = (plan.experiment_dir / "leaderboard.md").read_text()
    header = next(line for line in text.splitlines() if line.startswith("| Method"))
    assert {"AA", "APGD-audited"} & set(header.split(" | ")) == {heading}
    assert ("95%" in text) == (heading != "AA")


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
