"""What went wrong with a run's network, in a few words. Every table takes them from here."""

from collections.abc import Mapping

from bench.records.columns import CLEAN, pgd_budget
from bench.records.history import BELOW_FGSM
from bench.records.progress import Failure
from bench.records.score_warnings import LARGE_GAP_POINTS, MIN_IMAGES, predicts_one_class, short_pgd_warning, worst_case
from bench.records.scores import Score
from bench.records.specs import Row, Training

FAILED_TO_TRAIN = "failed to train"
MASKED = "masked"
OVERFIT = "overfit"
OVERFIT_LATER = "overfit after best epoch"
FAULTS = (FAILED_TO_TRAIN, MASKED, OVERFIT)  # of the scored network, the gravest first
STATUSES = (*FAULTS, OVERFIT_LATER)
# In the cause of a failure, from the trainer's exception.
DIVERGED = "Diverged: "


def run_status(
    row: Row, training: Training | None, failure: Failure | None, scores: Mapping[str, Score], train_eps: float
) -> set[str]:
    """Return those of STATUSES that hold for a run.

    - "failed to train": it diverged, or the scored checkpoint predicts one class. Such a run gets no other word.
    - "masked": its strongest PGD is far above its worst case.
    - "overfit": it was trained with an attack, and either its validation shows catastrophic overfitting, or the
      scored checkpoint's worst case is far below its accuracy under FGSM.
    - "overfit after best epoch": only its validation shows that, and the scored checkpoint is from before it.

    Args:
        row: The run's row.
        training: Its record, once training has ended. An external checkpoint has none.
        failure: Why it stopped, if it did.
        scores: The scores of one checkpoint at one eps, by column.
        train_eps: The eps that it was trained at. At a larger one, healthy networks also fall far below FGSM, so only
            the validation then says whether it overfit.
    """
    if (failure and DIVERGED in failure.cause) or (CLEAN in scores and predicts_one_class(scores[CLEAN])):
        return {FAILED_TO_TRAIN}
    overfit_at = row.overfitting_epoch(training.history) if training else None
    worst = worst_case(scores.values())
    if len(worst) < MIN_IMAGES:
        return {OVERFIT} if overfit_at else set()
    status = {MASKED} if _pgd_overstates(worst, scores) else set()
    scored = next(iter(scores.values())).measurement
    if row.steps and scored.eps <= train_eps and _is_far_below_fgsm(worst, scores):
        status.add(OVERFIT)
    elif training and overfit_at:
        is_earlier = scored.checkpoint == "best" and training.best_epoch < overfit_at
        status.add(OVERFIT_LATER if is_earlier else OVERFIT)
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
