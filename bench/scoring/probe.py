"""The PGD-10 probe that follows training and picks the best checkpoint."""

import torch
from torch import nn

from bench.data.dataset import Images
from bench.schema.columns import USUAL_PGD_STEP
from bench.scoring.pgd import pgd
from bench.scoring.target import Target
from bench.system.hardware import Precision, fixed_kernels
from bench.system.workplace import Workplace

STEPS, SHARD = 10, 1000


def probe(model: nn.Module, images: Images, eps: float, precision: Precision, place: Workplace) -> tuple[float, float]:
    """Clean and robust accuracy in percent. The attack searches in the precision of training."""
    clean = robust = 0
    with torch.random.fork_rng([place.device] if place.device.type == "cuda" else []), fixed_kernels():
        example, _ = images[:2].floats(place.device)
        target = Target(model, example, "fast" if precision == "bf16" else "fp32", place.check_stop)
        for start in range(0, len(images), SHARD):
            pixels, labels = images[start : start + SHARD].floats(place.device)
            found = pgd(target, pixels, labels, eps, start, steps=STEPS, restarts=1, step=USUAL_PGD_STEP)
            correct = target.judge(pixels) == labels
            clean += int(correct.sum())
            robust += int((correct & (target.judge(found) == labels)).sum())
    return 100 * clean / len(images), 100 * robust / len(images)
