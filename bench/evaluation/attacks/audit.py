"""The second half of `aa-audited`: FAB and Square on a sample of APGD's robust examples, and on all if need be."""

import math

import numpy as np
from scipy.stats import hypergeom

from bench.evaluation.attacks.autoattack import AUDITING
from bench.evaluation.measure import merge_shards, robust_indices, total_cost
from bench.evaluation.scorer import Scorer
from bench.records.columns import CLEAN, DEFAULT_PGD_STEP
from bench.records.score_warnings import score_warnings
from bench.records.scores import Audit, Measurement, Outcome, Score

SAMPLED_SHARE = 0.1
MIN_SAMPLED = 100
CONFIDENCE = 0.95


def run_audit(scorer: Scorer, screened: Score) -> Score:
    """Return `screened`, which APGD-CE and APGD-T gave, with its audit, or else the score of full AutoAttack."""
    measurement = screened.measurement
    robust = robust_indices(range(measurement.size), screened)
    sample = audit_sample(robust)
    if len(sample) == len(robust):
        return _escalated(scorer, screened, [], 0, "APGD left too few robust examples to sample")

    # Two warnings need these scores. Measuring them here keeps the result independent of the other requested attacks.
    references = {name: _reference_score(scorer, measurement, name) for name in (CLEAN, "pgd10")}
    spent: list[Outcome] = list(references.values())
    if score_warnings(references | {"apgd": screened}):
        return _escalated(scorer, screened, spent, 0, "there was a warning")

    for start in range(0, len(sample), measurement.shard):
        batch = sample[start : start + measurement.shard]
        outcome = scorer.in_stages(measurement, AUDITING, batch, seed=start)
        spent.append(outcome)
        if "0" in outcome.robust:
            return _escalated(scorer, screened, spent, start + len(batch), "FAB or Square broke a sampled image")
        if outcome.alarms:
            return _escalated(scorer, screened, spent, start + len(batch), "there was a warning")
    audit = Audit(survivors=len(robust), sampled=len(sample), bound=most_missed(len(robust), len(sample)))
    return screened.model_copy(update=total_cost([screened, *spent]) | {"audit": audit})


def audit_sample(robust: list[int]) -> list[int]:
    """Return the images to audit: a fixed random share of the robust examples, or all if they are few."""
    size = max(MIN_SAMPLED, math.ceil(SAMPLED_SHARE * len(robust)))
    # RandomState, because its stream is frozen.
    return sorted(np.random.RandomState(0).permutation(robust)[:size].tolist())


def most_missed(robust: int, sampled: int) -> int:
    """Return the largest number of breakable images that a random sample misses entirely over 5% of the time."""
    chances = hypergeom.pmf(0, robust, np.arange(1, robust + 1), sampled)
    return int((chances > 1 - CONFIDENCE).sum())


def _reference_score(scorer: Scorer, measurement: Measurement, name: str) -> Score:
    reference = measurement.model_copy(update={"name": name, "pgd_step": DEFAULT_PGD_STEP})
    return merge_shards(reference, [scorer.shard(reference, index) for index in range(len(reference.shards))])


def _escalated(scorer: Scorer, screened: Score, spent: list[Outcome], sampled: int, reason: str) -> Score:
    """Return the score of full AutoAttack, whose first two stages are saved already."""
    measurement = screened.measurement
    full = measurement.model_copy(update={"name": "aa"})
    score = merge_shards(measurement, [scorer.shard(full, index) for index in range(len(full.shards))])
    audit = Audit(survivors=screened.robust.count("1"), sampled=sampled, bound=0, escalated=reason)
    return score.model_copy(update=total_cost([score, *spent]) | {"audit": audit})
