"""A plan with its data and its device, as the doctor's checks use it."""

from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor, nn

from bench.core.config import Execution
from bench.core.precision import Precision, resolve_precision
from bench.core.seeding import seed_globals
from bench.core.worker_context import WorkerContext
from bench.data.dataset import Dataset
from bench.planning.planner import Plan
from bench.records.specs import Spec
from bench.tools.speed.samples import on_few_images, repeated
from bench.training.build import build_trainer
from bench.training.trainer import Trainer

# Float64 is slow, so its batches are small. An epoch has two, so that three steps reach the next epoch.
FEW_IMAGES = 4
FEW_BATCHES = 2
CPU_ATTACK_IMAGES = 32


@dataclass
class CheckContext:
    plan: Plan
    dataset: Dataset
    worker: WorkerContext
    is_warm: bool = False  # whether this process has trained the network at its full batch size

    def on_cpu(self) -> "CheckContext":
        """Return the same plan on the CPU, with plain autograd."""
        worker = WorkerContext(torch.device("cpu"), self.worker.threads, execution=Execution(closed_forms=False))
        return replace(self, worker=worker)

    def precision(self, spec: Spec) -> Precision:
        return resolve_precision(spec.recipe.train.precision, self.worker.device)

    def new_network(self) -> nn.Module:
        """Return the untrained network, with the same weights each time."""
        seed_globals(0)
        network = self.plan.network()
        # A last layer that starts at zero would make every gradient zero, and every check pass.
        for weight in network.parameters():
            if weight.dim() > 1 and not weight.any():
                nn.init.normal_(weight, std=0.01)
        return network

    def trainer(self, spec: Spec, network: nn.Module, precision: Precision, batches: int, **train: int) -> Trainer:
        """Return the run's trainer for `network` on a few batches, with these `train` settings changed."""
        changes = spec.row.changes | {f"train.{key}": value for key, value in train.items()}
        spec = spec.model_copy(update={"row": spec.row.model_copy(update={"changes": changes})})
        spec, dataset = on_few_images(spec, self.dataset, batches * spec.recipe.train.batch_size)
        return build_trainer(spec, lambda: network, partial(self.plan.method, spec), dataset, self.worker, precision)

    def small_trainer(self, spec: Spec, network: nn.Module, precision: Precision | None = None) -> Trainer:
        """Return the run's trainer for `network`, uncompiled and on a few small batches."""
        precision = precision or self.precision(spec)
        trainer = self.trainer(spec, network, precision, FEW_BATCHES, batch_size=FEW_IMAGES, compile=False)
        trainer.position = trainer.typical_position
        return trainer

    def attack_batch(self) -> tuple[Tensor, Tensor]:
        """Return the images and labels of one shard, as attacks get them. A CPU gets fewer."""
        size = min(self.plan.protocol.settings.eval.shard, self.plan.measurements[0].size)
        if self.worker.device.type == "cpu":
            size = min(size, CPU_ATTACK_IMAGES)
        return repeated(self.dataset.test, size).floats(self.worker.device)

    def with_execution(self, **changes: object) -> "CheckContext":
        return replace(self, worker=replace(self.worker, execution=self.worker.execution.model_copy(update=changes)))
