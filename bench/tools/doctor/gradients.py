"""Checking performance options against eager fp32 in the contiguous layout, on one batch of the full size.

A first loss cannot show a wrong backward pass, and kernels are chosen by shape, so small batches cannot either.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional

from bench.core.config import Layout, Search
from bench.core.device import deterministic_kernels
from bench.core.precision import Precision, resolve_search, tf32
from bench.core.seeding import seed_globals
from bench.evaluation.target import Target, cross_entropy
from bench.models.execution import frozen_copy
from bench.records.specs import Spec
from bench.tools.doctor.context import CheckContext
from bench.tools.doctor.float64_check import GRADIENT_TOLERANCES
from bench.tools.doctor.reference_trace import UNDERFLOW, relative_error
from bench.training.build import training_kernels
from bench.training.learner import floating_state
from methods import Mode

# Rounding flips ReLUs, more of them in a deeper network. So an option may be this many times as far off as eager code
# is in the same precision.
NOISE_FACTOR = 1.25
# Even in fp32, another layout moves ResNet-18's gradients by 0.01.
MIN_TOLERANCE = 0.1
# A gradient of zero is 1 from the right one, so a tolerance above this would let almost anything pass.
MAX_TOLERANCE = 0.9
MODES: tuple[Mode, ...] = ("train", "eval")

Values = dict[str, Tensor]  # by what they are, such as "weight gradients in train mode"


@dataclass(frozen=True)
class Comparison:
    """How far one kind of value is from the reference, as a share of its length."""

    kind: str
    error: float
    tolerance: float

    @property
    def is_wrong(self) -> bool:
        return self.error > self.tolerance

    @property
    def is_conclusive(self) -> bool:
        return self.tolerance <= MAX_TOLERANCE

    def __str__(self) -> str:
        return f"{self.kind} are {self.error:.2g} from eager fp32, of {self.tolerance:.2g} allowed"


def compare_training(context: CheckContext, spec: Spec) -> Comparison:
    """Compare each kind of pass that a method can ask for, so that the answer holds for every row."""
    precision = context.precision(spec)
    layout = context.worker.execution.layout
    values = partial(_training_values, context, spec)
    reference = values("fp32", "contiguous", compiled=False, seed=0)
    eager = values(precision, "contiguous", compiled=False, seed=1)
    found = values(precision, layout, compiled=spec.recipe.train.compile, seed=2)
    return _compared(found, eager, reference, precision)


def compare_search(context: CheckContext) -> Comparison:
    """Compare the logits and input gradients of the copy that attacks search on with those of the model itself."""
    images, labels = context.attack_batch()
    network = frozen_copy(context.new_network())
    search = resolve_search(context.plan.protocol.settings.eval.search, context.worker.device)

    def target(search: Search, layout: Layout) -> Target:
        return Target(network, images, search, context.with_execution(search_layout=layout).worker)

    def values(target: Target) -> Values:
        with deterministic_kernels(), tf32(target.search != "fp32"):
            return target.within_memory(partial(_search_values, target, images, labels), len(images))

    reference = values(target("fp32", "contiguous").exact())
    eager = values(target(search, "contiguous"))
    found = values(target(search, context.worker.execution.search_layout))
    return _compared(found, eager, reference, "bf16" if search == "fast" else search)


def _training_values(
    context: CheckContext, spec: Spec, precision: Precision, layout: Layout, *, compiled: bool, seed: int
) -> Values:
    """Return what the untrained network gives for the first batch. `seed` is for a network that is random."""
    network = _without_dropout(context.new_network())
    trainer = context.with_execution(layout=layout).trainer(spec, network, precision, batches=1, compile=compiled)
    learner = trainer.learner
    batch = trainer.batches.get(0, 0)
    seed_globals(seed)

    def loss(mode: Mode) -> Tensor:
        return functional.cross_entropy(learner.logits(batch.images, mode), batch.labels)

    values = {}
    with training_kernels(context.worker.execution):
        for mode in MODES:
            images = batch.images.clone().requires_grad_()
            logits = learner.logits(images, mode, frozen=True)
            attacked = cross_entropy(logits, batch.labels)
            gradient = learner.gradient(attacked, images, keep_graph=False, differentiable=False)
            weight_gradients = learner.weight_gradient(partial(loss, mode))
            values[f"logits in {mode} mode"] = _flat([logits])
            values[f"input gradients in {mode} mode"] = _flat([gradient])
            values[f"weight gradients in {mode} mode"] = _flat(weight_gradients.values())
    return values | {"weights and running statistics": _flat(floating_state(learner.model))}


def _search_values(target: Target, images: Tensor, labels: Tensor) -> Values:
    with torch.no_grad():
        logits = target(images)
    return {"logits": _flat([logits]), "input gradients": _flat([target.loss_gradient(images, labels)])}


def _without_dropout(network: nn.Module) -> nn.Module:
    """Turn dropout off, since its masks change with the layout and the compiler."""
    for layer in network.modules():
        if isinstance(layer, nn.modules.dropout._DropoutNd):
            layer.p = 0
    return network


def _flat(tensors: Iterable[Tensor]) -> Tensor:
    return torch.cat([tensor.detach().flatten().to("cpu", torch.float64) for tensor in tensors])


def _compared(found: Values, eager: Values, reference: Values, precision: Precision) -> Comparison:
    """Return the worst comparison: a wrong value first, then one that is too noisy to judge."""
    least = max(GRADIENT_TOLERANCES[precision], MIN_TOLERANCE)
    comparisons = []
    for kind, expected in reference.items():
        error = relative_error(found[kind], expected, UNDERFLOW)
        noise = relative_error(eager[kind], expected, UNDERFLOW)
        comparisons.append(Comparison(kind, error, max(least, NOISE_FACTOR * noise)))
    return max(comparisons, key=lambda each: (each.is_wrong, not each.is_conclusive, each.error / each.tolerance))
