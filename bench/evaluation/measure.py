"""Measuring one batch of images, and putting the outcomes of several together."""

from collections.abc import Iterable, Sequence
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
from bench.evaluation.attacks.dispatch import Attack, survivors
from bench.evaluation.attacks.pgd import one_step
from bench.evaluation.diagnostics import diagnose
from bench.evaluation.target import WRONG, Target
from bench.records.columns import CLEAN, DIAGNOSTICS, column_entry
from bench.records.scores import Measurement, Outcome, Score
from bench.records.versions import HARNESS, versions
from methods.core.threat import Ball

ZERO_GRADIENTS = "some images have a zero or non-finite gradient, so gradient attacks overstate their robustness"
NAN_LOGITS = "some images give NaN logits, and count as wrong"


def measure(target: Target, images: Images, what: str | Attack, ball: Ball, seed: int) -> Outcome:
    """Return the outcome on `images` of an attack, or of `sa` or a diagnostic by name."""
    with deterministic_kernels(), tf32(False):
        return target.within_memory(partial(_measure, target, images, what, ball, seed), len(images))


def _measure(target: Target, images: Images, what: str | Attack, ball: Ball, seed: int) -> Outcome:
    start = perf_counter()
    seed_globals(seed)  # for a model that draws random numbers
    passes_before = target.tally.passes
    pixels, labels = images.floats(target.place.device)
    values: list[float | None] = []
    after_fgsm: list[bool] = []
    with collecting_warnings() as alarms:
        predictions = target.judge(pixels)
        robust = correct = predictions == labels
        if (predictions == WRONG).any():
            alarms.append(NAN_LOGITS)
        if not isinstance(what, str):
            robust = survivors(what, target, pixels, labels, ball, seed)
            # A stage of AutoAttack sees only what earlier ones have left, so FGSM is no measure of it.
            is_stage = isinstance(what, Ensemble)
            has_gradient, resists = _try_fgsm(target, pixels, labels, ball, robust if is_stage else correct)
            if target.has_gradient and not has_gradient[robust].all():
                alarms.append(ZERO_GRADIENTS)
            if not is_stage:
                after_fgsm = resists.tolist()
        elif what in DIAGNOSTICS:
            robust, values = diagnose(what, target, pixels, labels, ball.eps, seed)
    return Outcome(
        correct=bits(correct.tolist()),
        robust=bits(robust.tolist()),
        after_fgsm=bits(after_fgsm),
        values=values,
        predicted=predictions[predictions != WRONG].bincount().tolist() if what == CLEAN else [],
        alarms=list(dict.fromkeys(alarms)),
        seconds=round(perf_counter() - start, 3),
        devices=[device_name(target.place.device)],
        harnesses=[HARNESS["score"]],
        passes=target.tally.passes - passes_before,
        searched=[target.search],
        averaged=target.draws > 1,
    )


def joined(measurement: Measurement, shards: Sequence[Outcome]) -> Score:
    """Return the score that the outcomes of all of a measurement's shards make, in their order."""
    by_class = zip_longest(*(shard.predicted for shard in shards), fillvalue=0)
    return Score(
        measurement=measurement,
        correct="".join(shard.correct for shard in shards),
        robust="".join(shard.robust for shard in shards),
        after_fgsm="".join(shard.after_fgsm for shard in shards) if all(shard.after_fgsm for shard in shards) else "",
        values=[value for shard in shards for value in shard.values],
        predicted=[sum(counts) for counts in by_class],
        alarms=sorted({alarm for shard in shards for alarm in shard.alarms}),
        searched=sorted({search for shard in shards for search in shard.searched or [measurement.search]}),
        averaged=any(shard.averaged for shard in shards),
        notes=sorted({note for shard in shards for note in shard.notes}),
        versions=versions("score", "torch", *_libraries(measurement.name)),
        **effort(shards),
    )


def effort(outcomes: Sequence[Outcome]) -> dict[str, Any]:
    """Return the fields of an outcome that say what all of `outcomes` took, and where."""
    counted = [outcome.passes for outcome in outcomes if outcome.passes is not None]
    return {
        "seconds": round(sum(outcome.seconds for outcome in outcomes), 3),
        "passes": sum(counted) if len(counted) == len(outcomes) else None,
        "devices": sorted({device for outcome in outcomes for device in outcome.devices}),
        "harnesses": sorted({harness for outcome in outcomes for harness in outcome.harnesses}),
    }


def bits(flags: Iterable[bool]) -> str:
    """Return the flags as a record holds them."""
    return "".join("1" if flag else "0" for flag in flags)


def standing(images: Sequence[int], outcome: Outcome) -> list[int]:
    """Return those of the numbered `images` that are robust in their `outcome`."""
    return [image for image, bit in zip(images, outcome.robust, strict=True) if bit == "1"]


def _libraries(name: str) -> list[str]:
    library = column_entry(name).library
    return [library] if library else []


def _try_fgsm(target: Target, images: Tensor, labels: Tensor, ball: Ball, chosen: Tensor) -> tuple[Tensor, Tensor]:
    """Return which of the `chosen` images have a usable gradient, and which of them survive FGSM."""
    has_gradient = chosen.clone()
    resists = chosen.clone()
    if chosen.any():
        gradient = target.loss_gradient(images[chosen], labels[chosen])
        size = gradient.flatten(1).abs().amax(1)
        has_gradient[chosen] = (size > 0) & size.isfinite()
        resists[chosen] = target.judge(one_step(images[chosen], gradient, ball)) == labels[chosen]
    return has_gradient, resists
