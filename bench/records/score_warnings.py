"""Warnings that a model's scores may overstate its robustness, and its worst case over all attacks."""

import math
from collections.abc import Iterable, Iterator, Mapping
from functools import reduce
from operator import and_

from bench.records.columns import CLEAN, STRONG_ATTACKS, column_title, is_attack, pgd_budget, title_for_scores
from bench.records.scores import Measurement, Score

# In Table 1 of the QUB paper, AA is at most 6 points below the strongest PGD.
LARGE_GAP_POINTS = 15
ONE_CLASS_SHARE = 0.95
# A class with this share of the labels may rightly get that share of the predictions.
DOMINANT_LABEL_SHARE = 0.9
MIN_IMAGES = 20
# An attack is clearly weaker than FGSM if it leaves this many points more, and this many standard errors.
WEAKER_POINTS = 2
WEAKER_ERRORS = 2
# How some warnings begin. Square's finds are in the score, and a zero gradient has a warning of fatbench's own.
ROUTINE = (
    "AutoAttack warns: Square Attack has decreased",
    "AutoAttack warns: there are points with zero gradient",
    "Square gets closer to the boundary",
)


def score_warnings(scores: Mapping[str, Score]) -> list[str]:
    """Return each warning about a model's scores, once. `scores` has them by the names of their columns."""
    of_columns = [warning for name in scores for warning in column_warnings(name, scores)]
    return list(dict.fromkeys([*of_columns, *(warning for warning, _ in model_warnings(scores))]))


def column_warnings(name: str, scores: Mapping[str, Score]) -> list[str]:
    """Return the warnings that concern one column alone."""
    score = scores[name]
    derived = short_pgd_warning(score.measurement), _weaker_than_fgsm(score, scores.get("fgsm"))
    return [*score.alarms, *filter(None, derived)]


def is_routine(warning: str) -> bool:
    """Return whether a warning tells the reader of a ranking nothing that the worst case and the status do not."""
    return warning.startswith(ROUTINE)


def model_warnings(scores: Mapping[str, Score]) -> Iterator[tuple[str, str | None]]:
    """Yield each warning about the model itself, with the column that gave rise to it if one did."""
    if CLEAN in scores and predicts_one_class(scores[CLEAN]):
        yield "the model predicts one class for nearly every image, so its robustness is trivial", None
    pgds = [score for name, score in scores.items() if pgd_budget(name)]
    for name in reversed(STRONG_ATTACKS):
        if pgds and name in scores:
            size = min(len(score.robust) for score in (*pgds, scores[name]))
            after_pgd = min(score.robust[:size].count("1") for score in pgds)
            after_ensemble = scores[name].robust[:size].count("1")
            gap = after_pgd - after_ensemble
            if size >= MIN_IMAGES and 100 * gap / size > LARGE_GAP_POINTS:
                title = title_for_scores(name, [scores[name]], scores)
                finding = f"{title} is over {LARGE_GAP_POINTS} points below PGD on the same images"
                yield f"{finding}, a sign of masked gradients", name


def predicts_one_class(clean: Score) -> bool:
    """Return whether a model gives nearly all images one class, and the labels do not explain that."""
    predicted = clean.predicted
    if sum(predicted) < MIN_IMAGES or max(predicted) < ONE_CLASS_SHARE * sum(predicted):
        return False
    favourite = predicted.index(max(predicted))
    if favourite >= len(clean.labelled):  # no image has that label, or the record has no counts
        return True
    share = clean.labelled[favourite] / sum(clean.labelled)
    if share == 1:  # a perfect model would do the same
        return False
    is_constant = max(predicted) == sum(predicted)
    beats_a_constant = clean.correct.count("1") / len(clean.correct) > share
    return is_constant or share < DOMINANT_LABEL_SHARE or not beats_a_constant


def _weaker_than_fgsm(score: Score, fgsm: Score | None) -> str | None:
    """Return a warning if an attack leaves clearly more of the same images robust than FGSM does, by McNemar's test."""
    name = score.measurement.name
    if name == "fgsm" or not is_attack(name):
        return None
    after_fgsm = fgsm.robust if fgsm else score.after_fgsm
    size = min(len(after_fgsm), len(score.robust))
    if not size:
        return None
    robust_to_attack = int(score.robust[:size], 2)
    robust_to_fgsm = int(after_fgsm[:size], 2)
    excess = robust_to_attack.bit_count() - robust_to_fgsm.bit_count()
    discordant = (robust_to_attack ^ robust_to_fgsm).bit_count()
    if 100 * excess / size > WEAKER_POINTS and excess > WEAKER_ERRORS * math.sqrt(discordant):
        return f"{column_title(name)} is clearly weaker than FGSM on the same images, so it overstates robustness"
    return None


def short_pgd_warning(measurement: Measurement) -> str | None:
    """Return a warning if this is a PGD whose steps add up to less than eps."""
    budget = pgd_budget(measurement.name)
    step = measurement.pgd_step
    if budget and step and round(budget[0] * step, 6) < 1:
        return f"{column_title(measurement.name)}'s steps add up to less than eps, so it overstates robustness"
    return None


def worst_accuracy(scores: Iterable[Score]) -> float | None:
    """Return the percentage of images that are robust to every attack, or None if no score is an attack's."""
    robust = worst_case(scores)
    return 100 * robust.count("1") / len(robust) if robust else None


def worst_case(scores: Iterable[Score]) -> str:
    """Return a 1 for each image that is robust to every attack, among the images that all of them ran on."""
    outcomes = [score.robust for score in scores if is_attack(score.measurement.name)]
    if not (size := min(map(len, outcomes), default=0)):
        return ""
    robust = reduce(and_, (int(outcome[:size], 2) for outcome in outcomes))
    return f"{robust:0{size}b}"
