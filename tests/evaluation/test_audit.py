"""`aa-audited`: its sets, its bound, and when it goes on to full AutoAttack."""

import shutil
from itertools import combinations

import numpy as np
import pytest
from scipy.stats import hypergeom

from bench.evaluation.attacks import audit
from bench.evaluation.attacks.audit import audit_sets, most_missed
from bench.evaluation.attacks.autoattack import STANDARD
from bench.evaluation.attacks.masking import tested_search as search_and_test
from bench.evaluation.scorer import Scorer
from bench.records.scores import AUDITED, MARGIN, Measurement, Score
from bench.reporting.model_scores import as_json
from tests.evaluation.scoring import score, scorer_for
from tests.evaluation.test_margin_search import Rounded
from tests.support import ROOT, finished, tiny_plan

IMAGES = 360
EPS = 0.02


@pytest.mark.parametrize(("robust", "sampled"), [(12, 3), (14, 6), (9, 8), (5, 5)])
def test_the_bound_is_the_most_that_a_sample_misses_over_one_time_in_twenty(robust, sampled):
    samples = list(combinations(range(robust), sampled))
    missed = [sum(min(sample) >= broken for sample in samples) / len(samples) for broken in range(robust + 1)]
    assert most_missed(robust, sampled) == max(broken for broken, share in enumerate(missed) if share > 0.05)


def test_half_of_ten_thousand_images_give_a_bound_of_28():
    closest, sample = audit_sets(list(range(5000)))
    assert (len(closest), len(sample)) == (50, 495)
    assert most_missed(4950, 495) == 28
    assert hypergeom.pmf(0, 4950, 28, 495) > 0.05 > hypergeom.pmf(0, 4950, 29, 495)


@pytest.mark.parametrize("placing", ["anywhere", "farthest", "next to the closest"])
def test_by_simulation_the_bound_fails_in_at_most_one_audit_of_twenty(placing):
    """The worst case is one more breakable image than the bound allows, wherever they lie by margin."""
    random = np.random.default_rng(0)
    audits = 2000
    breakable = most_missed(980, 100) + 1
    positions = {"farthest": np.arange(1000 - breakable, 1000), "next to the closest": 20 + np.arange(breakable)}
    unnoticed = 0
    for _ in range(audits):
        ranked = random.permutation(2000)[:1000]
        hidden = ranked[positions.get(placing, 20 + random.permutation(980)[:breakable])]
        unnoticed += not np.isin(hidden, audit_sets(ranked.tolist())[1]).any()
    error = 3 * (0.05 * 0.95 / audits) ** 0.5
    assert 0.045 - error < unnoticed / audits < 0.05 + error


def test_the_sample_does_not_depend_on_the_margins():
    ranked = list(range(0, 2000, 2))
    assert audit_sets(ranked)[1] == audit_sets(ranked[:20] + ranked[:19:-1])[1]


def breaking(monkeypatch, images):
    """Make the stages of AutoAttack break these images and no others."""
    in_stages = Scorer.in_stages

    def replaced(self, measurement, attacks, indices, seed):
        outcome = in_stages(self, measurement, attacks[:1], indices, seed)
        bits = ["0" if image in images else bit for image, bit in zip(indices, outcome.correct, strict=True)]
        return outcome.model_copy(update={"robust": "".join(bits)})

    monkeypatch.setattr(Scorer, "in_stages", replaced)


def ranked_images(scorer):
    _, margins = search_and_test(scorer, Measurement(name=AUDITED, eps=EPS, size=IMAGES, shard=400, pgd_step=0.25))
    return sorted(margins, key=margins.get)


def test_a_clean_audit_attacks_only_its_two_sets(model, tmp_path, attacked):
    found = score(scorer_for(model, tmp_path), AUDITED, IMAGES, EPS)
    assert attacked == [(name, 120) for name in STANDARD]
    assert (found.is_full_aa, found.audit.closest, found.audit.sampled) == (False, 20, 100)
    assert found.audit_bound == pytest.approx(100 * most_missed(found.audit.survivors - 20, 100) / IMAGES)
    assert found.robust == score(scorer_for(model, tmp_path), MARGIN, IMAGES, EPS).robust
    assert len(list(tmp_path.glob("stages/margin-*"))) == 1  # the two columns share the search


@pytest.mark.parametrize(("position", "closest"), [(3, 20), (15, 40)])
def test_a_break_among_the_closest_is_counted_and_a_far_one_widens_them(
    model, tmp_path, monkeypatch, position, closest
):
    scorer = scorer_for(model, tmp_path)
    ranked = ranked_images(scorer)
    breaking(monkeypatch, {ranked[position]})
    found = score(scorer, AUDITED, IMAGES, EPS)
    assert (found.is_full_aa, found.audit.closest, found.robust[ranked[position]]) == (False, closest, "0")
    assert found.robust.count("1") == len(ranked) - 1


def test_a_break_in_the_sample_goes_on_to_full_aa_at_once(model, tmp_path, monkeypatch, attacked):
    scorer = scorer_for(model, tmp_path)
    breaking(monkeypatch, {audit_sets(ranked_images(scorer))[1][0]})
    found = score(scorer, AUDITED, IMAGES, EPS)
    assert (found.is_full_aa, found.audit.escalated) == (True, "a sampled image was broken")
    assert attacked == [("apgd-ce", 120), ("apgd-ce", IMAGES)]


@pytest.mark.parametrize(("masks", "size", "reason"), [(True, IMAGES, "masking test"), (False, 100, "too few")])
def test_escalation_gives_aa_s_own_bits_and_repeats_no_stage(model, tmp_path, attacked, masks, size, reason):
    model = Rounded(model) if masks else model
    found = score(scorer_for(model, tmp_path), AUDITED, size, EPS)
    assert reason in found.audit.escalated
    assert found.robust == score(scorer_for(model, tmp_path), "aa", size, EPS).robust
    assert [name for name, _ in attacked] == list(STANDARD)
    assert found.robust == score(scorer_for(model, tmp_path / "plain"), "aa", size, EPS).robust


def test_a_warning_sends_the_audit_on_to_full_aa(model, tmp_path, monkeypatch):
    monkeypatch.setattr(audit, "score_warnings", lambda _: ["something"])
    found = score(scorer_for(model, tmp_path), AUDITED, IMAGES, EPS)
    assert (found.audit.escalated, found.audit.sampled) == ("there was a warning", 0)


def test_a_stored_audit_keeps_its_meaning(tmp_path):
    run = next(ROOT.glob("tests/released/fbd673c/results/audited/runs/*"))
    scores = [Score.read(file) for file in shutil.copytree(run / "scores", tmp_path / "scores").iterdir()]
    summary = as_json({each.measurement.name: each for each in scores})
    assert "robust to APGD-CE and APGD-T" in summary["notes"][0]
    assert summary["aa_audited_bound"] > 0


@pytest.mark.parametrize(("sampled", "heading"), [(2, "Audited"), (100, "AA")])
def test_an_audited_column_is_headed_aa_only_after_full_aa(cli, monkeypatch, sampled, heading):
    monkeypatch.setattr(audit, "MIN_SAMPLED", sampled)
    monkeypatch.setattr(audit, "MIN_CLOSEST", 2)
    monkeypatch.setattr("bench.evaluation.attacks.autoattack.Ensemble.__call__", lambda self, model, images, *_: images)
    plan = tiny_plan("results", "no-at", "eval.attacks=aa-audited", "threat.eps=0.001", "train.epochs=6")
    finished(plan)
    cli("report", "--no-figures")
    text = "".join(file.read_text() for file in sorted(plan.experiment_dir.glob("leaderboard*.md"), reverse=True))
    header = next(line for line in text.splitlines() if "| Method" in line)
    assert {"AA", "Audited"} & set(header.split(" | ")) == {heading}
    assert ("AA is at most" in text) == (heading != "AA")
