"""`aa-audited`: the margin search on all images, then full AutoAttack on its closest robust examples and on a sample.

A break among the closest ones is counted. A break in the sample, masking or a warning sends every image to AutoAttack.
"""

import math

import numpy as np

from bench.evaluation.attacks.autoattack import STANDARD
from bench.evaluation.attacks.masking import random_sample, tested_search
from bench.evaluation.measure import merge_shards, robust_indices, total_cost, with_outcome
from bench.evaluation.scorer import Scorer
from bench.records.columns import CLEAN, DEFAULT_PGD_STEP
from bench.records.score_warnings import score_warnings
from bench.records.scores import Audit, Measurement, Score

CLOSEST_SHARE = 0.01
MIN_CLOSEST = 20
SAMPLED_SHARE = 0.1
MIN_SAMPLED = 100
CONFIDENCE = 0.95
WARNED = "there was a warning"


def audited_score(scorer: Scorer, measurement: Measurement) -> Score:
    """Return the search's score with its audit, or else the score of full AutoAttack."""
    score, margins = tested_search(scorer, measurement)
    ranked = sorted(margins, key=margins.__getitem__)
    closest, sample = audit_sets(ranked)
    audit = Audit(survivors=len(ranked), sampled=0, bound=0)
    if len(closest) + len(sample) == len(ranked):
        return _escalated(scorer, score, audit, "the search left too few robust examples to sample")
    if score.is_masked:
        return _escalated(scorer, score, audit, "the model failed the masking test")

    # Two warnings need these scores. Measuring them here keeps the result independent of the other requested attacks.
    references = {name: _reference_score(scorer, measurement, name) for name in (CLEAN, "pgd10")}
    warnings = score_warnings(references | {measurement.name: score})
    for reference in references.values():
        score = with_outcome(score, range(measurement.size), reference)
    if warnings:
        return _escalated(scorer, score, audit, WARNED)

    audit = audit.model_copy(update={"sampled": len(sample)})
    bound = most_missed(len(ranked) - len(closest), len(sample))
    # The two sets share their batches, since Square takes as many steps for a few images as for many.
    pending = [*closest, *sample]
    while pending:
        score, reason = _attacked(scorer, score, pending, set(sample))
        if reason:
            return _escalated(scorer, score, audit, reason)
        # A break in the farther half of the closest ones suggests more beyond them.
        is_wide_enough = all(score.robust[image] == "1" for image in closest[len(closest) // 2 :])
        further = [] if is_wide_enough else ranked[len(closest) : 2 * len(closest)]
        closest += further
        pending = [image for image in further if image not in sample]
    return score.model_copy(update={"audit": audit.model_copy(update={"closest": len(closest), "bound": bound})})


def audit_sets(ranked: list[int]) -> tuple[list[int], list[int]]:
    """Return the closest robust examples and a uniform sample of the others, given all from the lowest margin up."""
    closest = ranked[: max(MIN_CLOSEST, math.ceil(CLOSEST_SHARE * len(ranked)))]
    others = sorted(ranked[len(closest) :])  # by index, so that the sample does not depend on their margins
    return closest, random_sample(others, max(MIN_SAMPLED, math.ceil(SAMPLED_SHARE * len(others))))


def most_missed(robust: int, sampled: int) -> int:
    """Return the largest number of breakable images that a random sample misses entirely over 5% of the time."""
    # The chance of missing one more, given that the earlier ones were missed.
    earlier = np.arange(robust - sampled)
    chances = np.cumprod(1 - sampled / (robust - earlier))
    return int((chances > 1 - CONFIDENCE).sum())


def _attacked(scorer: Scorer, score: Score, images: list[int], sample: set[int]) -> tuple[Score, str | None]:
    """Return the score after AutoAttack on `images`, which stops at a reason to escalate, and that reason."""
    measurement = score.measurement
    images = sorted(images)
    batches = np.array_split(images, math.ceil(len(images) / measurement.shard))
    for index, batch in enumerate(batches):
        remaining = batch.tolist()
        for name in STANDARD:
            if not remaining:
                break
            scorer.announce(f"the audit's {name}, batch {index + 1}/{len(batches)}")
            outcome = scorer.in_stages(measurement, [name], remaining, index)
            score = with_outcome(score, remaining, outcome)
            remaining = robust_indices(remaining, outcome)
            if any(score.robust[image] == "0" for image in sample):
                return score, "a sampled image was broken"
            if outcome.alarms:
                return score, WARNED
    return score, None


def _reference_score(scorer: Scorer, measurement: Measurement, name: str) -> Score:
    reference = measurement.model_copy(update={"name": name, "pgd_step": DEFAULT_PGD_STEP})
    return merge_shards(reference, scorer.all_shards(reference))


def _escalated(scorer: Scorer, so_far: Score, audit: Audit, reason: str) -> Score:
    """Return exactly what `aa` gives. Its draws depend on the batch, so the audit's own attacks cannot count for it."""
    measurement = so_far.measurement
    full = measurement.model_copy(update={"name": "aa"})
    shards = []
    for index in range(len(full.shards)):
        scorer.announce(f"full AutoAttack, shard {index + 1}/{len(full.shards)}")
        shards.append(scorer.shard(full, index))
    score = merge_shards(measurement, shards)
    details = {"audit": audit.model_copy(update={"escalated": reason}), "masking_test": so_far.masking_test}
    return score.model_copy(update=total_cost([score, so_far]) | details)
