"""The training loop. Saving, timing and validation are in stage.py."""

import math
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.optim.swa_utils import get_ema_multi_avg_fn

from bench.core.config import DEFAULT_EXECUTION, Execution, Train
from bench.core.distributed import DistributedContext
from bench.core.errors import BadInput
from bench.core.precision import Precision
from bench.models.execution import call_flops, copy_model, trial_batch
from bench.training.data_parallel import SplitLearner
from bench.training.learner import Counters, NetworkLearner, floating_state
from bench.training.loader import Batch, Batches, FullBatches
from bench.training.method_networks import MethodNetworks
from bench.training.method_state import (
    detach_state,
    differentiable_state,
    method_state,
    modules_of,
    optimizers_of,
    restore_method,
)
from bench.training.optim import Schedule, load_optimizer, set_fused
from methods import Method, Noise, Setup, Step
from methods.core.crops import Crops
from methods.core.noise import RandomSource
from methods.core.objectives import PLAIN, qub_share
from methods.core.threat import BALLS, Norm


class Diverged(ArithmeticError):
    """The loss is no longer finite."""


class CaptureFailed(RuntimeError):
    """A CUDA graph could not be captured. The process may no longer be able to use its GPU."""


class Updater(Protocol):
    """A replacement for `Trainer.update`, such as the replayer of CUDA graphs."""

    refusal: str | None  # why it fell back to eager updates

    def update(self, batch: Batch, epoch: int, index: int) -> None: ...

    def reset(self) -> None: ...


class Trainer:
    """Trains a model with a method. Each call of `advance` trains on the next batch."""

    def __init__(
        self,
        model: nn.Module,
        method: Method,
        batches: Batches,
        noise: RandomSource,
        *,
        objective: str,
        train: Train,
        eps: float,
        classes: int,
        norm: Norm = "linf",
        precision: Precision = "fp32",
        execution: Execution = DEFAULT_EXECUTION,
        process_group: DistributedContext | None = None,
        extra_samples: int = 0,
    ) -> None:
        self.method = method
        self.example = batches.get(0, 0).images
        self.noise = noise
        self.objective = objective
        self.train = train
        self.eps = eps
        self.ball = BALLS[norm](eps)
        self.replayer: Updater | None = None
        self._lr_on_device: Tensor | None = None
        self.process_group = process_group
        arguments = model, self.example, train, precision, execution
        self.learner = SplitLearner(process_group, *arguments) if process_group else NetworkLearner(*arguments)
        self.batches = self._usable(batches)
        self.schedule = Schedule(train, len(self.batches), method.replays, method.ends_with_partial_pass)
        self.epochs = math.ceil(self.length / len(self.batches))  # passes over the data
        self.position = 0  # batches done
        # The model to validate and save: the method's own result, else the weights' moving average, else the network.
        self.result = model
        self._prepare_method(classes, extra_samples)
        self._averaged: tuple[list[Tensor], list[Tensor]] | None = None
        if train.weight_averaging and self.result is model:
            self._averaged = floating_state(self._separate_result()), floating_state(model)

    def _usable(self, batches: Batches) -> Batches:
        """Return the batches, without a short last one if the method skips it or the network cannot train on it."""
        size = len(self.example)
        has_single_image = size == 1 or batches.samples % size == 1
        is_too_short = has_single_image and not self.learner.trains_on_one_image(self.example)
        if is_too_short and size == 1:
            raise BadInput("the model cannot train on one image at a time, as under BatchNorm: raise train.batch_size")
        return FullBatches(batches, size) if is_too_short or self.method.skips_short_batch else batches

    def _prepare_method(self, classes: int, extra_samples: int) -> None:
        method = self.method
        output_layer = self.learner.output_layer
        setup = Setup(
            samples=self.batches.samples + extra_samples,  # extra images are numbered after the data set's
            batch_size=len(self.example),
            image_shape=tuple(self.example.shape[1:]),
            classes=classes,
            features=output_layer.in_features if output_layer else None,
            eps=self.eps,
            noise=Noise(self.noise, self.example.shape),
            device=self.example.device,
            dtype=self.example.dtype,
            padding=self.train.crop_padding,
            lr_drops=self.schedule.lr_drops,
            _norm=self.ball.norm,
            _own_result=self._separate_result,
        )
        method.prepare(setup)
        self._method_modules = modules_of(method)
        self._differentiable = differentiable_state(method)
        others = [name for name in self._method_modules if getattr(method, name) is not self.result]
        self.learner.method_has_weights = bool(others or self._differentiable)
        self.method_networks = MethodNetworks(method, self.learner, self.result)

    def _separate_result(self) -> nn.Module:
        if self.result is self.learner.model:
            self.result = copy_model(self.result)
        return self.result

    @property
    def has_average(self) -> bool:
        """Whether the result is the recipe's moving average."""
        return self._averaged is not None

    @property
    def length(self) -> int:
        """The number of batches in the whole run."""
        return self.schedule.length

    @property
    def typical_position(self) -> int:
        """The position from which to time or check a few typical batches."""
        return self.epochs // 2 * len(self.batches) if self.method.starts_lighter else 0

    @property
    def lr(self) -> float:
        """The learning rate of the latest update."""
        return self.schedule.rate(self.position * self.method.replays - 1)

    def forward_equivalents(self) -> float:
        """Return the passes so far, summed over images. The method's own networks count by their FLOPs."""
        passes = self.learner.counters.passes
        if not (method_flops := self.method_networks.total_flops()):
            return passes
        images = trial_batch(self.example)
        flops = call_flops(self.learner.model, [images], {}, images.device) / len(images)
        return passes + method_flops / max(1, flops)

    def advance(self) -> None:
        """Train on the next batch. This does not synchronise with the device."""
        epoch, index = divmod(self.position, len(self.batches))
        batch = self.batches.get(epoch, index)
        replays = self.method.replays
        for update in range(self.position * replays, (self.position + 1) * replays):
            self._apply_schedule(update)
            updater = self.replayer or self
            updater.update(batch, epoch, index)
            if update == 0 and self._averaged and self.train.average_from == "first-update":
                self.result.load_state_dict(self.learner.model.state_dict())
        self.position += 1

    def update(self, batch: Batch, epoch: int, index: int) -> None:
        """Do one eager update. `index` is the batch's position in its epoch."""
        share = qub_share(self.objective, epoch + self.train.qub_counts_from, self.epochs)
        step = Step(
            images=batch.images,
            labels=batch.labels,
            indices=batch.indices,
            crops=Crops(batch.indices, batch.rows, batch.columns, self.train.crop_padding),
            eps=self.eps,
            epoch=epoch,
            epochs=self.epochs,
            batch_index=index,
            noise=Noise(self.noise, batch.images.shape),
            _norm=self.ball.norm,
            _learner=self.learner,
            _smoothing=self.train.label_smoothing,
            _attack_smoothing=self.train.attack_smoothing,
            _qub_share=None if self.objective == PLAIN else share,
        )
        losses = self.learner.counters.losses
        updates_before = len(losses)
        with self.learner.updating(len(batch.labels)), self.method_networks.counting():
            if self.objective != PLAIN and self.method.clean_forward == "first":
                step._clean_forward()
            self.method.update(step)
        if len(losses) == updates_before:
            raise RuntimeError(f"{type(self.method).__name__}.update trained nothing: it must call step.descend(loss)")
        detach_state(self.method, keep=self._differentiable)
        if self._averaged:
            move_average = get_ema_multi_avg_fn(self.train.weight_averaging)
            move_average(*self._averaged, None)

    def drain(self) -> tuple[list[float], list[tuple[str, float]]]:
        """Return the losses and the logged values since the last call. This synchronises with the device."""
        counters = self.learner.counters
        losses = torch.stack(counters.losses).tolist() if counters.losses else []
        logged = [(name, float(value)) for name, value in counters.logged]
        counters.losses.clear()
        counters.logged.clear()
        first_update = self.position * self.method.replays - len(losses)
        for update, loss in enumerate(losses, first_update):
            if not math.isfinite(loss):
                epoch = update // (len(self.batches) * self.method.replays)
                raise Diverged(f"the loss is {loss} at step {update + 1}, in epoch {epoch + 1}")
        if not self.learner.ranks_agree():
            raise BadInput(
                f"{type(self.method).__name__} cannot be split: it computes something else in each process. Draw its "
                "random numbers from step.noise and use one kind of device, or set train.processes=1."
            )
        return losses, logged

    def state(self) -> dict[str, Any]:
        """Return the state for `restore`, without the random generators. Its tensors are not copies."""
        return {
            "position": self.position,
            "passes": self.learner.counters.passes,
            "exact_passes": self.learner.counters.exact_passes,
            "method_flops": self.method_networks.total_flops(),
            "model": self.learner.model.state_dict(),
            "result": self.result.state_dict(),
            "optimizer": self.learner.optimizer.state_dict(),
            "method": method_state(self.method, self._method_modules),
        }

    def restore(self, state: dict[str, Any]) -> None:
        self.position = state["position"]
        self.learner.counters = Counters(state["passes"], state["exact_passes"], state["method_flops"])
        self.learner.model.load_state_dict(state["model"])
        self.result.load_state_dict(state["result"])
        load_optimizer(self.learner.optimizer, state["optimizer"])
        restore_method(self.method, state["method"], self.example.device)
        if self.replayer:
            self.replayer.reset()

    def fuse_optimizers(self, fused: bool) -> None:
        """Switch to fused optimisers and a learning rate on the device, as CUDA graphs need, or back."""
        self._lr_on_device = torch.zeros((), device=self.example.device) if fused else None
        for optimizer in (self.learner.optimizer, *optimizers_of(self.method)):
            set_fused(optimizer, fused)

    def _apply_schedule(self, update: int) -> None:
        rate = self.schedule.rate(update)
        for group in self.learner.optimizer.param_groups:
            group["lr"] = rate if self._lr_on_device is None else self._lr_on_device.fill_(rate)
            if self.train.cycles_momentum:
                group["momentum"] = self.schedule.momentum(update)
