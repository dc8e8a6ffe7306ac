"""The masking test, and the `margin` score that it guards.

Square needs no gradient, and on a healthy model it gets less close to the boundary than the margin search does. Where
it gets closer on many images, the gradients mislead.
"""

import numpy as np

from bench.evaluation.attacks.square import ShortSquare
from bench.evaluation.measure import merge_shards, robust_indices, with_outcome
from bench.evaluation.scorer import Scorer
from bench.records.scores import MaskingTest, Measurement, Score

TESTED_IMAGES = 25
QUERIES = 1000  # fewer miss masked models, and more fail certified ones
ROUNDING = 1e-4  # of a logit, between batches of different sizes
MASKED = "Square gets closer to the boundary than the margin search, a sign of masked gradients: confirm with aa"


def margin_score(scorer: Scorer, measurement: Measurement) -> Score:
    """Return the score of the margin search, followed by Square if the model fails the masking test."""
    score, _ = tested_search(scorer, measurement)
    if not score.is_masked:
        return score
    robust = set(robust_indices(range(measurement.size), score))
    for index, shard in enumerate(measurement.shards):
        scorer.announce(f"Square on masked gradients, shard {index + 1}/{len(measurement.shards)}")
        if images := sorted(robust.intersection(shard)):
            score = with_outcome(score, images, scorer.in_stages(measurement, ["square"], images, index))
    return score.model_copy(update={"alarms": [*score.alarms, MASKED]})


def tested_search(scorer: Scorer, measurement: Measurement) -> tuple[Score, dict[int, float]]:
    """Return the search's score with its masking test, and the margin of each robust example by its index."""
    searched = merge_shards(measurement, scorer.all_shards(measurement))
    margins = {image: searched.margins[image] for image in robust_indices(range(measurement.size), searched)}
    score = searched.model_copy(update={"margins": []})
    if not margins:
        return score, margins

    scorer.announce("the masking test")
    tested = random_sample(list(margins), TESTED_IMAGES)
    square = ShortSquare(min(QUERIES, scorer.budget.queries))
    outcome = scorer.saved_attack(measurement, scorer.target_for(measurement), "short-square", square, tested, 0)
    wins = sum(theirs < margins[image] - ROUNDING for image, theirs in zip(tested, outcome.margins, strict=True))
    test = MaskingTest(robust=len(margins), tested=len(tested), square_wins=wins, broken=outcome.robust.count("0"))
    return with_outcome(score, tested, outcome).model_copy(update={"masking_test": test}), margins


def random_sample(images: list[int], size: int) -> list[int]:
    """Return a fixed uniform sample of the indices, in order. It is all of them if they are too few."""
    # RandomState, because its stream is frozen.
    return sorted(np.random.RandomState(0).permutation(images)[:size].tolist())
