"""A plan with its data and its device, as the doctor's checks use it."""

from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import nn

from bench.core.config import Execution
from bench.core.precision import Precision, resolve_precision
from bench.core.seeding import seed_globals
from bench.core.worker_context import WorkerContext
from bench.data.dataset import Dataset
from bench.planning.planner import Plan
from bench.records.specs import Spec
from bench.tools.speed.samples import on_few_images
from bench.training.build import build_trainer
from bench.training.trainer import Trainer

# Float64 is slow, so its batches are small. An epoch has two, so that three steps reach the next epoch.
FEW_IMAGES = 4
FEW_BATCHES = 2


@dataclass
class CheckContext:
    plan: Plan
    dataset: Dataset
    place: WorkerContext
    is_warm: bool = False  # whether this process has trained the network at its full batch size

    def on_cpu(self) -> "CheckContext":
        """Return the same plan on the CPU, with plain autograd."""
        place = WorkerContext(torch.device("cpu"), self.place.threads, execution=Execution(closed_forms=False))
        return replace(self, place=place)

    def precision(self, spec: Spec) -> Precision:
        return resolve_precision(spec.recipe.train.precision, self.place.device)

    def new_network(self) -> nn.Module:
        """Return the untrained network, with the same weights each time."""
        seed_globals(0)
        network = self.plan.network()
        # A last layer that starts at zero would make every gradient zero, and every check pass.
        for weight in network.parameters():
            if weight.dim() > 1 and not weight.any():
                nn.init.normal_(weight, std=0.01)
        return network

    def trainer(self, spec: Spec) -> Trainer:
        """Return the run's trainer, as a launch would build it."""
        method = partial(self.plan.method, spec)
        return build_trainer(spec, self.plan.network, method, self.dataset, self.place, self.precision(spec))

    def small_trainer(self, spec: Spec, network: nn.Module, precision: Precision | None = None) -> Trainer:
        """Return the run's trainer for `network`, uncompiled and on a few small batches."""
        changes = spec.row.changes | {"train.batch_size": FEW_IMAGES, "train.compile": False}
        spec = spec.model_copy(update={"row": spec.row.model_copy(update={"changes": changes})})
        spec, dataset = on_few_images(spec, self.dataset, FEW_BATCHES * FEW_IMAGES)
        method = partial(self.plan.method, spec)
        trainer = build_trainer(spec, lambda: network, method, dataset, self.place, precision or self.precision(spec))
        trainer.position = trainer.usual_start
        return trainer
