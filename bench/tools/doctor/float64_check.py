"""Checking a row or an attack on the device against the same steps in float64 on the CPU."""

import math
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from itertools import count
from typing import Literal

import torch
from torch import Tensor, nn
from torch.nn import functional

from bench.core.device import deterministic_kernels
from bench.core.errors import error_summary
from bench.core.failures import raise_if_device_failure
from bench.core.precision import resolve_search, tf32
from bench.evaluation.attacks.autoattack import SCREENING, STANDARD, Ensemble, collecting_warnings
from bench.evaluation.attacks.dispatch import find_attack, run_attack
from bench.evaluation.attacks.pgd import ball_of
from bench.evaluation.target import Target
from bench.models.execution import copy_model, frozen_copy
from bench.planning.planner import Plan
from bench.records.columns import ENSEMBLES, is_attack
from bench.records.scores import AUDITED, MARGIN, Measurement
from bench.records.specs import Spec
from bench.tools.doctor.context import FEW_IMAGES, CheckContext
from bench.tools.doctor.reference_trace import UNDERFLOW, ReferenceTrace, TraceMismatch, relative_error
from bench.tools.doctor.report import Finding
from bench.training.build import training_kernels
from bench.training.trainer import Trainer

CPU = torch.device("cpu")
UPDATES = 3
# AutoAttack's own checks take about ten before an attack begins.
NETWORK_CALLS = 24
# The largest relative errors that pass; docs/doctor.md gives those that were measured. A gradient's is the larger,
# since a network may have non-smooth points that the trace does not align. A wrong kernel gives about 1.
VALUE_TOLERANCES = {"fp32": 1e-3, "tf32": 0.02, "bf16": 0.15}
GRADIENT_TOLERANCES = {"fp32": 0.02, "tf32": 0.1, "bf16": 0.3}
# For one product of random numbers. Rounding them to TF32 gives 0.0003, which a whole network's tolerance would hide.
STRICT_TOLERANCE = 1e-4
STRICT_CURE = (
    "Verdicts need strict fp32. Unset NVIDIA_TF32_OVERRIDE, and remove any code that turns TF32 on from the model's "
    "forward method."
)
CURE = (
    "Do not trust results from here. Try {setting}, or another build of torch. If a plug-in, model or attack of your "
    "own is at fault, look for code that depends on the device or on the type of its tensors."
)


class _StopAttack(BaseException):
    """The attack has taken its few steps."""


@torch.no_grad()
def check_fp32(context: CheckContext) -> Finding:
    """Check that convolutions and matrix products do not round to TF32 where fp32 is asked for."""
    device = context.worker.device
    draw = partial(torch.randn, generator=torch.Generator().manual_seed(0))
    # Large enough for tensor cores.
    products: dict[str, tuple[Callable[[Tensor, Tensor], Tensor], Tensor, Tensor]] = {
        "convolutions": (functional.conv2d, draw(16, 64, 16, 16), draw(64, 64, 3, 3)),
        "matrix products": (functional.linear, draw(256, 256), draw(256, 256)),
    }
    images, _ = context.dataset.test[:FEW_IMAGES].floats(device)
    errors = {}
    with deterministic_kernels(), tf32(False):
        frozen_copy(context.new_network()).to(device)(images)  # its code may set torch's flags
        for name, (product, inputs, weight) in products.items():
            found = product(inputs.to(device), weight.to(device)).to(CPU, torch.float64)
            errors[name] = relative_error(found, product(inputs.double(), weight.double()), UNDERFLOW)
    worst = max(errors, key=lambda name: errors[name])
    detail = f"{errors[worst]:.2g} from float64, of {STRICT_TOLERANCE:g} allowed"
    if errors[worst] > STRICT_TOLERANCE:
        return Finding(check="fp32", subject=worst, outcome="failed", detail=detail, cure=STRICT_CURE)
    return Finding(check="fp32", subject=" and ".join(errors), outcome="ok", detail=detail)


def check_row(context: CheckContext, spec: Spec) -> Finding:
    """Check a few updates of a row, in the precision and the layout that it will train in."""
    trace = ReferenceTrace()
    network = context.new_network()
    precision = context.precision(spec)
    with trace.recording(), training_kernels(context.worker.execution):
        _train(context.small_trainer(spec, copy_model(network)), trace)

    def replay() -> None:
        _train(context.on_cpu().small_trainer(spec, network.double(), "fp32"), trace)

    cure = CURE.format(setting="--set train.precision=fp32 or another execution.layout")
    return _compare_with_replay("row", spec.row.name, trace, replay, precision, cure)


def attacks_of(plan: Plan) -> Iterator[tuple[str, Measurement]]:
    """Yield each attack's name with a measurement that runs it. AutoAttack has four."""
    for measurement in plan.measurements:
        if measurement.name == AUDITED:
            yield MARGIN, measurement
        if measurement.name in ENSEMBLES:
            for stage in SCREENING if measurement.name == "apgd" else STANDARD:
                yield stage, measurement
        elif is_attack(measurement.name):
            yield measurement.name, measurement


def check_attack(context: CheckContext, name: str, measurement: Measurement) -> Finding:
    """Check the first steps of an attack on an untrained network, in the precision that it will search in."""
    device = context.worker.device
    attack = Ensemble([name]) if name in STANDARD else find_attack(measurement, context.plan.attack_files)
    network = context.new_network()
    images, _ = context.dataset.test[:FEW_IMAGES].floats(device)
    search = resolve_search(measurement.search, device)
    trace = ReferenceTrace()

    def run(target: Target, images: Tensor) -> None:
        target.call_size = target.graph_size = len(images)
        for watched in {target.model, target.network}:
            trace.watch(watched)
        _stop_after(NETWORK_CALLS, {target.model, target.network})
        with suppress(_StopAttack), deterministic_kernels(), tf32(False), collecting_warnings():
            run_attack(attack, target, images, target.judge(images), ball_of(measurement.threat), seed=0)

    target = Target(network, images, search, context.worker)
    reference = Target(network.double(), images.to(CPU, torch.float64)).exact()
    with trace.recording():
        run(target, images)
    replay = partial(run, reference, images.to(CPU, torch.float64))
    cure = CURE.format(setting="--set eval.search=fp32 or another execution.search_layout")
    return _compare_with_replay("attack", name, trace, replay, "bf16" if search == "fast" else search, cure)


def _train(trainer: Trainer, trace: ReferenceTrace) -> None:
    weights = list(trainer.learner.model.parameters())

    def sync_gradients(*_: object) -> None:
        trace.sync_in_place("weight gradients", [weight.grad for weight in weights if weight.grad is not None])

    trace.watch(trainer.learner.model)
    if last := trainer.learner.output_layer:
        last.register_forward_pre_hook(lambda _, inputs: trace.sync("features", inputs[0]))
    trainer.learner.optimizer.register_step_pre_hook(sync_gradients)
    for _ in range(min(trainer.length - trainer.position, math.ceil(UPDATES / trainer.method.replays))):
        trainer.advance()
    trainer.drain()  # raises if a loss is not finite
    trace.sync_in_place(
        "weights", [tensor for tensor in trainer.result.state_dict().values() if tensor.is_floating_point()]
    )


def _stop_after(calls: int, networks: set[nn.Module]) -> None:
    counter = count(1)

    def check(*_: object) -> None:
        if next(counter) > calls:
            raise _StopAttack

    for network in networks:
        network.register_forward_pre_hook(check, prepend=True)


def _compare_with_replay(
    check: Literal["row", "attack"],
    name: str,
    trace: ReferenceTrace,
    replay: Callable[[], None],
    precision: str,
    cure: str,
) -> Finding:
    found = partial(Finding, check=check, subject=name)
    try:
        with trace.replaying():
            replay()
    except TraceMismatch as error:
        return found(outcome="failed", detail=str(error), cure=cure)
    except Exception as error:
        raise_if_device_failure(error)
        detail = (
            f"it runs on the device, but not in float64 on the CPU, so it was not compared ({error_summary(error)})"
        )
        return found(outcome="warning", detail=detail)

    def tolerance(kind: str) -> float:
        return (GRADIENT_TOLERANCES if "gradients" in kind else VALUE_TOLERANCES)[precision]

    worst = max(trace.errors, key=lambda kind: trace.errors[kind] / tolerance(kind))
    detail = f"{precision} {worst} are {trace.errors[worst]:.2g} from float64, of {tolerance(worst):g} allowed"
    if trace.errors[worst] > tolerance(worst):
        return found(outcome="failed", detail=detail, cure=cure)
    return found(outcome="ok", detail=detail)
