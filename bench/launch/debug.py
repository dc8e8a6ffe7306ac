"""A few steps of one row in this process, where breakpoints work. Nothing is caught and nothing is written."""

from collections.abc import Sequence
from functools import partial

from bench.core.cli import print_stderr
from bench.core.device import default_device
from bench.core.errors import BadInput
from bench.core.precision import resolve_precision
from bench.core.worker_context import WorkerContext
from bench.planning.planner import Plan
from bench.training.build import build_trainer, training_kernels

STEPS = 5


def check_one_row(plans: Sequence[Plan]) -> None:
    """Refuse a launch that has more than one row."""
    if len(plans) > 1:
        raise BadInput("--debug runs one row of one experiment: give one value with --set, in place of --sweep")
    if len(plans[0].rows) > 1:
        raise BadInput(f"--debug runs one row: name it, as in --grid {plans[0].specs[0].row.name}")


def debug(plan: Plan) -> None:
    """Train the plan's first run for a few steps, and print each loss and the counted cost."""
    spec = plan.specs[0]
    worker = WorkerContext(default_device(), 1, execution=plan.protocol.settings.execution)
    precision = resolve_precision(spec.recipe.train.precision, worker.device)
    trainer = build_trainer(spec, plan.network, partial(plan.method, spec), plan.source.load(), worker, precision)
    print_stderr(f"Debugging {spec.label} on the {worker.device.type.upper()} in {precision}. Nothing is recorded.")
    images = 0
    for step in range(min(STEPS, trainer.length)):
        epoch, index = divmod(step, len(trainer.batches))
        images += len(trainer.batches.get(epoch, index).labels)
        with training_kernels(worker.execution):
            trainer.advance()
        losses, logged = trainer.drain()
        extras = "".join(f", {name} {value:.4g}" for name, value in dict(logged).items())
        print(f"step {step + 1}: loss {losses[-1]:.4f}{extras}")
    trainer.state()  # raises if the method's state cannot be saved
    trainer.method_networks.check_training()
    print(f"cost: {trainer.forward_equivalents() / images:g} forward-equivalents for each image of a batch")
