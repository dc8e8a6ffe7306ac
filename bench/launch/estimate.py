"""What a launch will take, from counted passes and an assumed speed."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from bench.data.dataset import training_size
from bench.jobs.tasks import Task
from bench.models.execution import forward_flops
from bench.models.zoo import build_model
from bench.plan.planner import Plan
from bench.schema.columns import rough_cost
from bench.schema.records import Spec
from bench.scoring import probe
from bench.training.batches import Batch
from bench.training.randomness import NoiseSource
from bench.training.trainer import Trainer

# Assumed, not measured: what a data-centre GPU sustains on small convolutions, in FLOP/s.
BF16_RATE, FP32_RATE = 60e12, 15e12
SURVIVING_SHARE = 0.5
META = torch.device("meta")


@dataclass
class _EmptyBatches:
    """Shapes without data, so that a step costs nothing."""

    samples: int
    shape: tuple[int, ...]

    def __len__(self) -> int:
        return 1

    def get(self, epoch: int, index: int) -> Batch:
        labels = torch.zeros(self.shape[0], dtype=torch.long, device=META)
        return Batch(torch.zeros(self.shape, device=META), labels, labels)


def estimate(plan: Plan, tasks: Sequence[Task], at_once: int) -> str:
    facts, settings = plan.specs[0].data, plan.protocol.settings
    model = build_model(settings.model, facts.shape, facts.classes).eval()
    forward, weights = forward_flops(model, facts.shape), _bytes(model.state_dict())

    specs = {plan.folder(spec).path: spec for spec in plan.specs}
    untrained = [specs[task.run] for task in tasks if "train" in task.stages]
    rows = {name: _count_training(plan, spec) for name, spec in {spec.row.name: spec for spec in untrained}.items()}
    training = sum(
        rows[spec.row.name][0] * forward / (FP32_RATE if spec.recipe.train.precision == "fp32" else BF16_RATE)
        for spec in untrained
    )
    attacks = sum(rough_cost(m.name) * m.size * SURVIVING_SHARE for task in tasks for m in task.measurements)
    scoring = attacks * forward / (BF16_RATE if settings.eval.search == "fast" else FP32_RATE)
    # A resume state holds the weights, their momentum and the best weights, and exists twice while it is replaced.
    resuming = sorted((2 * (3 * weights + rows[spec.row.name][1]) for spec in untrained), reverse=True)[:at_once]
    return (
        f"Estimate: {training / 3600:.1f} GPU-hours of training, {scoring / 3600:.1f} of scoring, and at most "
        f"{(2 * weights * len(untrained) + sum(resuming)) / 1e9:.2f} GB of disk. Basis: counted passes of "
        f"{forward / 1e9:.3g} GFLOP an image, an assumed {BF16_RATE / 1e12:.0f} TFLOP/s in bf16 and "
        f"{FP32_RATE / 1e12:.0f} in fp32, half the images surviving each attack, and no start-up time."
    )


def _count_training(plan: Plan, spec: Spec) -> tuple[float, int]:
    """A run's forward-equivalents, probes included, and the bytes of its method's state."""
    recipe, facts = spec.recipe, spec.data
    batches = _EmptyBatches(training_size(facts, recipe), (2, *facts.shape))
    probed = (recipe.select.size or facts.test_images) * recipe.train.epochs / recipe.select.every
    try:
        trainer = Trainer(
            nn.Sequential(nn.Flatten(), nn.Linear(torch.Size(facts.shape).numel(), facts.classes)).to(META),
            plan.method(spec),
            batches,
            NoiseSource(torch.Generator(), META),
            objective=spec.row.objective,
            train=recipe.train,
            eps=recipe.threat.eps,
            classes=facts.classes,
        )
        trainer.advance()
        passes, state = trainer.learner.accounts.passes / 2 * trainer.epochs, _bytes(trainer.state()["method"])
    except Exception:  # a plug-in may need real values
        passes, state = (3 + 2 * spec.row.steps) * recipe.train.epochs, 0
    return passes * batches.samples + 2 * probe.STEPS * probed, state


def _bytes(state: object) -> int:
    return sum(leaf.nbytes for leaf in tree_leaves(state) if isinstance(leaf, Tensor))
