"""What went wrong with a run's network, in a few words. Every table takes them from here."""

from collections.abc import Mapping, Sequence

from bench.records.columns import CLEAN, pgd_budget
from bench.records.history import BELOW_FGSM, Epoch
from bench.records.score_warnings import LARGE_GAP_POINTS, MIN_IMAGES, predicts_one_class, short_pgd_warning, worst_case
from bench.records.scores import Score
from bench.records.specs import Row

FAILED_TO_TRAIN = "failed to train"
MASKED = "masked"
OVERFIT = "overfit"
STATUSES = (FAILED_TO_TRAIN, MASKED, OVERFIT)  # the gravest first


def run_status(
    row: Row, history: Sequence[Epoch], scores: Mapping[str, Score], *, train_eps: float | None = None
) -> set[str]:
    """Return those of STATUSES that hold for a run.

    - "failed to train": the scored checkpoint predicts one class. Such a run gets no other word.
    - "masked": its strongest PGD is far above its worst case.
    - "overfit": it was trained with an attack, and either its validation shows catastrophic overfitting, or the
      scored checkpoint's worst case is far below its accuracy under FGSM.

    Args:
        row: The run's row.
        history: Its epochs. An external checkpoint has none.
        scores: The scores of one checkpoint at one eps, by column.
        train_eps: The eps that it was trained at, if the scores may be at a larger one. Healthy networks also fall far
            below FGSM there, so only the validation then says whether it overfit.
    """
    if CLEAN in scores and predicts_one_class(scores[CLEAN]):
        return {FAILED_TO_TRAIN}
    status = {OVERFIT} if row.overfitting_epoch(history) else set()
    worst = worst_case(scores.values())
    if len(worst) < MIN_IMAGES:
        return status
    if _pgd_overstates(worst, scores):
        status.add(MASKED)
    is_beyond_training = train_eps is not None and any(score.measurement.eps > train_eps for score in scores.values())
    if row.steps and not is_beyond_training and _is_far_below_fgsm(worst, scores):
        status.add(OVERFIT)
    return status


def _pgd_overstates(worst: str, scores: Mapping[str, Score]) -> bool:
    """Return whether every PGD is far above the worst case. One that cannot reach eps says nothing of the network."""
    pgds = [score for name, score in scores.items() if pgd_budget(name) and not short_pgd_warning(score.measurement)]
    gaps = [score.robust[: len(worst)].count("1") - worst.count("1") for score in pgds]
    return bool(gaps) and 100 * min(gaps) > LARGE_GAP_POINTS * len(worst)


def _is_far_below_fgsm(worst: str, scores: Mapping[str, Score]) -> bool:
    """Return whether the worst case meets the rule by which validation finds overfitting, on the same images."""
    outcomes = [scores["fgsm"].robust] if "fgsm" in scores else [score.after_fgsm for score in scores.values()]
    fgsm = max(outcomes, key=len)[: len(worst)]
    return len(fgsm) == len(worst) and BELOW_FGSM.has_fallen(_percent(worst), _percent(fgsm))


def _percent(outcomes: str) -> float:
    return 100 * outcomes.count("1") / len(outcomes)
