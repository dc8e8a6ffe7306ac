"""Taking one measurement of a model, a shard at a time."""

from collections.abc import Mapping, Sequence
from time import perf_counter

import torch
from torch import Tensor

from bench.data.dataset import Images
from bench.models.execution import tf32
from bench.schema.columns import CLEAN, DIAGNOSTICS, LIBRARY_ATTACKS, is_attack
from bench.schema.records import UNRECORDED, Measurement, Outcome, Score
from bench.scoring.attacks import find_attack, survivors
from bench.scoring.autoattack import collecting_warnings
from bench.scoring.diagnostics import diagnose
from bench.scoring.target import WRONG, Target
from bench.system.hardware import device_name, fixed_kernels
from bench.system.versions import HARNESS, versions

ZERO_GRADIENTS = "some images have a zero or non-finite gradient, so gradient attacks overstate their robustness"
NAN_LOGITS = "some images give NaN logits, and count as wrong"


def measure_shard(
    target: Target,
    images: Images,
    measurement: Measurement,
    index: int,
    device: torch.device,
    attack_files: Mapping[str, str],
) -> Outcome:
    """The shard's index is its seed, so no launcher or order of work changes its outcome."""
    start, shard, name = perf_counter(), measurement.shards[index], measurement.name
    pixels, labels = images[shard.start : shard.stop].floats(device)
    values: list[float | None] = []
    with fixed_kernels(), tf32(False), collecting_warnings() as alarms:
        predictions = target.judge(pixels)
        robust = correct = predictions == labels
        if (predictions == WRONG).any():
            alarms.append(NAN_LOGITS)
        if name in DIAGNOSTICS:
            robust, values = diagnose(name, target, pixels, labels, measurement.eps, index)
        elif is_attack(name):
            robust = survivors(find_attack(measurement, attack_files), target, pixels, labels, measurement.eps, index)
            if robust.any() and not _has_gradient(target, pixels[robust], labels[robust]).all():
                alarms.append(ZERO_GRADIENTS)
    return Outcome(
        correct=_bits(correct),
        robust=_bits(robust),
        values=values,
        predicted=predictions[predictions != WRONG].bincount().tolist() if name == CLEAN else [],
        alarms=list(dict.fromkeys(alarms)),
        seconds=round(perf_counter() - start, 3),
        devices=[device_name(device)],
        harnesses=[HARNESS["score"]],
    )


def joined(measurement: Measurement, shards: Sequence[Outcome]) -> Score:
    classes = range(max(len(shard.predicted) for shard in shards))
    name = measurement.name
    library = ["pyautoattack"] if name in ("aa", "apgd") else ["foolbox"] if name in LIBRARY_ATTACKS else []
    return Score(
        measurement=measurement,
        correct="".join(shard.correct for shard in shards),
        robust="".join(shard.robust for shard in shards),
        values=[value for shard in shards for value in shard.values],
        predicted=[sum(sum(shard.predicted[label : label + 1]) for shard in shards) for label in classes],
        alarms=sorted({alarm for shard in shards for alarm in shard.alarms}),
        seconds=round(sum(shard.seconds for shard in shards), 3),
        devices=sorted({device for shard in shards for device in shard.devices}),
        harnesses=sorted({harness for shard in shards for harness in shard.harnesses or [UNRECORDED]}),
        versions=versions("score", "torch", *library),
    )


def _has_gradient(target: Target, images: Tensor, labels: Tensor) -> Tensor:
    size = target.loss_gradient(images, labels).flatten(1).abs().amax(1)
    return (size > 0) & size.isfinite()


def _bits(flags: Tensor) -> str:
    return "".join("01"[flag] for flag in flags.tolist())
