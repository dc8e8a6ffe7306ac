"""Measuring one batch of images, and merging the outcomes of several into a score."""

import math
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from itertools import zip_longest
from time import perf_counter
from typing import Any

from torch import Tensor

from bench.core.device import deterministic_kernels, device_name
from bench.core.precision import tf32
from bench.core.seeding import seed_globals
from bench.data.dataset import Images
from bench.evaluation.attacks.autoattack import Ensemble, collecting_warnings
from bench.evaluation.attacks.dispatch import Attack, run_attack
from bench.evaluation.attacks.margin import margin_search
from bench.evaluation.attacks.pgd import one_step
from bench.evaluation.attacks.square import ShortSquare
from bench.evaluation.diagnostics import adversarial_sparsity, eigenvalue
from bench.evaluation.target import WRONG, Target
from bench.records.columns import CLEAN, column_entry
from bench.records.scores import Measurement, Outcome, Score
from bench.records.versions import HARNESS, versions
from methods.core.threat import Ball

ZERO_GRADIENTS = "some images have a zero or non-finite gradient, so gradient attacks overstate their robustness"
NAN_LOGITS = "some images give NaN logits, and count as wrong"

# The code of each diagnostic in COLUMNS (bench/records/columns.py):
# (target, images, labels, eps, seed) -> (which images count as robust, each image's value or NaN)
DIAGNOSTIC_FUNCTIONS: dict[str, Callable[[Target, Tensor, Tensor, float, int], tuple[Tensor, Tensor]]] = {
    "eigenvalue": eigenvalue,
    "sparsity": adversarial_sparsity,
}


def measure(target: Target, images: Images, what: str | Attack, ball: Ball, seed: int) -> Outcome:
    """Return the outcome on `images`. `what` is an attack, or the name of a column that is not one."""
    with deterministic_kernels(), tf32(False):
        return target.within_memory(partial(_measure, target, images, what, ball, seed), len(images))


def _measure(target: Target, images: Images, what: str | Attack, ball: Ball, seed: int) -> Outcome:
    start = perf_counter()
    seed_globals(seed)  # for a model that draws random numbers
    passes_before = target.counter.passes
    pixels, labels = images.floats(target.worker.device)
    values: list[float | None] = []
    after_fgsm: list[bool] = []
    margins: list[float] = []
    with collecting_warnings() as warnings:
        predictions = target.judge(pixels)
        robust = correct = predictions == labels
        if (predictions == WRONG).any():
            warnings.append(NAN_LOGITS)
        if not isinstance(what, str):
            found, robust = run_attack(what, target, pixels, labels, ball, seed)
            if what is margin_search or isinstance(what, ShortSquare):
                margins = target.margins(found, labels).tolist()
            # A stage of AutoAttack gets only the examples that are still robust, so it is not compared with FGSM.
            is_stage = isinstance(what, Ensemble)
            has_gradient, resists = _try_fgsm(target, pixels, labels, ball, robust if is_stage else correct)
            if target.has_gradient and not has_gradient[robust].all():
                warnings.append(ZERO_GRADIENTS)
            if not is_stage:
                after_fgsm = resists.tolist()
        elif column_entry(what).kind == "diagnostic":
            robust, measured = DIAGNOSTIC_FUNCTIONS[what](target, pixels, labels, ball.eps, seed)
            values = [value if math.isfinite(value) else None for value in measured.tolist()]
    return Outcome(
        correct=bits(correct.tolist()),
        robust=bits(robust.tolist()),
        after_fgsm=bits(after_fgsm),
        values=values,
        margins=margins,
        predicted=predictions[predictions != WRONG].bincount().tolist() if what == CLEAN else [],
        labelled=labels.bincount().tolist() if what == CLEAN else [],
        alarms=list(dict.fromkeys(warnings)),
        seconds=round(perf_counter() - start, 3),
        devices=[device_name(target.worker.device)],
        harnesses=[HARNESS["score"]],
        passes=target.counter.passes - passes_before,
        searched=[target.search],
        averaged=target.draws > 1,
    )


def merge_shards(measurement: Measurement, shards: Sequence[Outcome]) -> Score:
    """Merge the outcomes of all of a measurement's shards, in order, into its score."""
    library = column_entry(measurement.name).library
    all_counted = all(shard.labelled for shard in shards)  # an earlier release's shards have no counts
    by_class = zip_longest(*(shard.predicted for shard in shards), fillvalue=0)
    by_label = zip_longest(*(shard.labelled for shard in shards), fillvalue=0) if all_counted else ()
    return Score(
        measurement=measurement,
        correct="".join(shard.correct for shard in shards),
        robust="".join(shard.robust for shard in shards),
        after_fgsm="".join(shard.after_fgsm for shard in shards) if all(shard.after_fgsm for shard in shards) else "",
        values=[value for shard in shards for value in shard.values],
        margins=[value for shard in shards for value in shard.margins],
        predicted=[sum(counts) for counts in by_class],
        labelled=[sum(counts) for counts in by_label],
        alarms=sorted({warning for shard in shards for warning in shard.alarms}),
        searched=sorted({search for shard in shards for search in shard.searched or [measurement.search]}),
        averaged=any(shard.averaged for shard in shards),
        notes=sorted({note for shard in shards for note in shard.notes}),
        versions=versions("score", "torch", *([library] if library else [])),
        **total_cost(shards),
    )


def with_outcome(score: Score, images: Sequence[int], outcome: Outcome) -> Score:
    """Return the score after a further attack, whose `outcome` is on the images with these indices."""
    broken = set(images).difference(robust_indices(images, outcome))
    robust = bits(bit == "1" and image not in broken for image, bit in enumerate(score.robust))
    return score.model_copy(update={"robust": robust} | total_cost([score, outcome]))


def total_cost(outcomes: Sequence[Outcome]) -> dict[str, Any]:
    """Return the outcomes' total seconds and passes, and their devices and harnesses, as fields of an outcome."""
    counted = [outcome.passes for outcome in outcomes if outcome.passes is not None]
    return {
        "seconds": round(sum(outcome.seconds for outcome in outcomes), 3),
        "passes": sum(counted) if len(counted) == len(outcomes) else None,
        "devices": sorted({device for outcome in outcomes for device in outcome.devices}),
        "harnesses": sorted({harness for outcome in outcomes for harness in outcome.harnesses}),
    }


def bits(flags: Iterable[bool]) -> str:
    """Return the flags as a string of 0s and 1s, as records store them."""
    return "".join("1" if flag else "0" for flag in flags)


def robust_indices(images: Sequence[int], outcome: Outcome) -> list[int]:
    """Return the indices in `images` that are robust. `outcome` has one bit for each."""
    return [image for image, bit in zip(images, outcome.robust, strict=True) if bit == "1"]


def _try_fgsm(target: Target, images: Tensor, labels: Tensor, ball: Ball, chosen: Tensor) -> tuple[Tensor, Tensor]:
    """Return which of the `chosen` images have a usable gradient, and which of them are robust to FGSM."""
    has_gradient = chosen.clone()
    resists = chosen.clone()
    if chosen.any():
        gradient = target.loss_gradient(images[chosen], labels[chosen])
        size = gradient.flatten(1).abs().amax(1)
        has_gradient[chosen] = (size > 0) & size.isfinite()
        resists[chosen] = target.judge(one_step(images[chosen], gradient, ball)) == labels[chosen]
    return has_gradient, resists
