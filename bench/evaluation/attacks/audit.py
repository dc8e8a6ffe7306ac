"""The second half of `aa-audited`: FAB and Square on a sample of APGD's survivors, and on all of them if need be."""

import math

import numpy as np
from scipy.stats import hypergeom

from bench.evaluation.attacks.autoattack import AUDITING
from bench.evaluation.measure import effort, joined, standing
from bench.evaluation.scorer import Scorer
from bench.records.columns import CLEAN, DEFAULT_PGD_STEP
from bench.records.score_warnings import score_warnings
from bench.records.scores import Audit, Measurement, Outcome, Score

SAMPLED_SHARE = 0.1
MIN_SAMPLED = 100
CONFIDENCE = 0.95


def audited(scorer: Scorer, screened: Score) -> Score:
    """Return `screened`, which APGD-CE and APGD-T gave, with its audit, or else the score of full AutoAttack."""
    measurement = screened.measurement
    survivors = standing(range(measurement.size), screened)
    sample = audit_sample(survivors)
    if len(sample) == len(survivors):
        return _escalated(scorer, screened, [], 0, "too few images survived APGD to take a sample")

    # Two alarms need these. They are taken here, so that the score does not depend on which others were asked for.
    companions = {name: _companion(scorer, measurement, name) for name in (CLEAN, "pgd10")}
    spent: list[Outcome] = list(companions.values())
    if score_warnings(companions | {"apgd": screened}):
        return _escalated(scorer, screened, spent, 0, "an alarm fired")

    for start in range(0, len(sample), measurement.shard):
        batch = sample[start : start + measurement.shard]
        outcome = scorer.in_stages(measurement, AUDITING, batch, seed=start)
        spent.append(outcome)
        if "0" in outcome.robust:
            return _escalated(scorer, screened, spent, start + len(batch), "FAB or Square broke a sampled image")
        if outcome.alarms:
            return _escalated(scorer, screened, spent, start + len(batch), "an alarm fired")
    audit = Audit(survivors=len(survivors), sampled=len(sample), bound=most_unseen(len(survivors), len(sample)))
    return screened.model_copy(update=effort([screened, *spent]) | {"audit": audit})


def audit_sample(survivors: list[int]) -> list[int]:
    """Return the images to audit: a fixed random share of the survivors, or all of a few."""
    size = max(MIN_SAMPLED, math.ceil(SAMPLED_SHARE * len(survivors)))
    # RandomState, because its stream is frozen.
    return sorted(np.random.RandomState(0).permutation(survivors)[:size].tolist())


def most_unseen(survivors: int, sampled: int) -> int:
    """Return the most breakable images that a random sample of the survivors misses entirely over 5% of the time."""
    chances = hypergeom.pmf(0, survivors, np.arange(1, survivors + 1), sampled)
    return int((chances > 1 - CONFIDENCE).sum())


def _companion(scorer: Scorer, measurement: Measurement, name: str) -> Score:
    companion = measurement.model_copy(update={"name": name, "pgd_step": DEFAULT_PGD_STEP})
    return joined(companion, [scorer.shard(companion, index) for index in range(len(companion.shards))])


def _escalated(scorer: Scorer, screened: Score, spent: list[Outcome], sampled: int, reason: str) -> Score:
    """Return the very outcomes of `aa`, whose first two stages are saved already."""
    measurement = screened.measurement
    full = measurement.model_copy(update={"name": "aa"})
    score = joined(measurement, [scorer.shard(full, index) for index in range(len(full.shards))])
    audit = Audit(survivors=screened.robust.count("1"), sampled=sampled, bound=0, escalated=reason)
    return score.model_copy(update=effort([score, *spent]) | {"audit": audit})
