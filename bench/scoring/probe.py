"""The PGD-10 probe that follows training and picks the best checkpoint."""

from functools import partial

import torch
from torch import nn

from bench.data.dataset import Images
from bench.schema.columns import USUAL_PGD_STEP
from bench.scoring.pgd import pgd
from bench.scoring.target import Target
from bench.system.hardware import fixed_kernels
from bench.system.precision import Precision
from bench.system.workplace import Workplace

STEPS = 10
SHARD = 1000


def probe(model: nn.Module, images: Images, eps: float, precision: Precision, place: Workplace) -> tuple[float, float]:
    """Return the clean and the robust accuracy in percent. The attack searches in the precision of training."""
    gpus = [place.device] if place.device.type == "cuda" else []
    with torch.random.fork_rng(gpus), fixed_kernels():
        example, _ = images[:2].floats(place.device)
        target = Target(model, example, "fast" if precision == "bf16" else "fp32", place)
        counts = [
            target.within_memory(partial(_count, target, images[start : start + SHARD], eps, start), SHARD)
            for start in range(0, len(images), SHARD)
        ]
    clean, robust = map(sum, zip(*counts, strict=True))
    return 100 * clean / len(images), 100 * robust / len(images)


def _count(target: Target, images: Images, eps: float, seed: int) -> tuple[int, int]:
    pixels, labels = images.floats(target.place.device)
    found = pgd(target, pixels, labels, eps, seed, steps=STEPS, restarts=1, step=USUAL_PGD_STEP)
    correct = target.judge(pixels) == labels
    robust = correct & (target.judge(found) == labels)
    return int(correct.sum()), int(robust.sum())
