"""Validation during training. PGD10 picks the best checkpoint, and the other values show catastrophic overfitting."""

from functools import partial

import torch
from torch import Tensor, nn

from bench.core.config import Search
from bench.core.device import deterministic_kernels
from bench.core.precision import Precision, tf32
from bench.core.worker_context import WorkerContext
from bench.data.dataset import Images
from bench.evaluation.attacks.pgd import one_step, pgd, random_starts
from bench.evaluation.target import Target
from bench.models.execution import frozen_copy, trial_batch
from bench.records.columns import DEFAULT_PGD_STEP
from bench.records.history import Validation
from methods.core.threat import Ball, to_pixel_range

STEPS = 10
SHARD = 1000
PASSES = 2 * STEPS + 9  # for each image: the steps, two more gradients and five verdicts


def validate_model(
    model: nn.Module, images: Images, ball: Ball, precision: Precision, worker: WorkerContext
) -> Validation:
    """Run a validation pass without changing the model. Its attacks search in the precision of training."""
    gpus = [worker.device] if worker.device.type == "cuda" else []
    with torch.random.fork_rng(gpus), deterministic_kernels(), tf32(precision == "tf32"):
        example, _ = images[:2].floats(worker.device)
        search: Search = "fast" if precision == "bf16" else precision
        target = Target(model, example, search, worker, has_gradient=_has_gradient(model, example))
        shards = [
            target.within_memory(partial(_validate_shard, target, images[start : start + SHARD], ball, start), SHARD)
            for start in range(0, len(images), SHARD)
        ]
    clean, fgsm, robust, norms, alignments = map(torch.cat, zip(*shards, strict=True))
    return Validation(
        clean=_percent(clean),
        fgsm=_percent(fgsm),
        robust=_percent(robust),
        gradient_norm=_mean(norms),
        gradient_alignment=_mean(alignments),
    )


@torch.enable_grad()
def _has_gradient(model: nn.Module, example: Tensor) -> bool:
    """Return whether autograd links the logits to the images. A pass that fails raises its error."""
    return bool(frozen_copy(model)(trial_batch(example).requires_grad_().clone()).requires_grad)


def _validate_shard(target: Target, images: Images, ball: Ball, seed: int) -> tuple[Tensor, ...]:
    """Return a value for each image of: clean, FGSM and PGD10 correctness, and the gradient's norm and alignment."""
    pixels, labels = images.floats(target.worker.device)
    found = pgd(target, pixels, labels, ball, seed, steps=STEPS, restarts=1, step=DEFAULT_PGD_STEP)
    correct = target.judge(pixels) == labels
    robust = correct & (target.judge(found) == labels)

    gradient = target.loss_gradient(pixels, labels)
    resists_fgsm = correct & (target.judge(one_step(pixels, gradient, ball)) == labels)
    nearby = to_pixel_range(next(random_starts(pixels, ball, seed)))
    # In float64, since a confident model's gradients underflow when they are squared.
    here = gradient.flatten(1).double()
    there = target.loss_gradient(nearby, labels).flatten(1).double()
    cosine = (here * there).sum(1) / (here.norm(dim=1) * there.norm(dim=1))
    return correct, resists_fgsm, robust, here.norm(dim=1), cosine


def _percent(flags: Tensor) -> float:
    return 100 * int(flags.sum()) / len(flags)


def _mean(values: Tensor) -> float | None:
    """Return the mean of the finite values. A zero gradient has no direction, and so no alignment."""
    finite = values[values.isfinite()]
    return float(f"{finite.mean():.6g}") if len(finite) else None
