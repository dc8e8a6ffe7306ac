"""The one training loop. It is handed its model, batches and noise, and knows nothing of files or clocks."""

import copy
import math
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.optim.swa_utils import get_ema_multi_avg_fn

from bench.schema.settings import USUAL_WAY, Execution, Train
from bench.system.precision import Precision
from bench.training.batches import Batch, Batches
from bench.training.learner import Accounts, NetworkLearner
from bench.training.method_state import method_state, modules_of, optimizers_of, restore_method
from bench.training.optimizers import load_optimizer, set_fused
from bench.training.schedule import learning_rate
from methods import Method, Noise, Setup, Step
from methods.core.noise import RandomSource
from methods.core.objectives import PLAIN, qub_share


class Diverged(ArithmeticError):
    """The loss is no longer finite."""


class Updater(Protocol):
    """Something that does a trainer's updates in its place, as graphs do."""

    refusal: str | None  # why it has gone back to eager updates

    def update(self, batch: Batch, epoch: int, index: int) -> None: ...

    def forget(self) -> None: ...


class Trainer:
    """A model, a method and their batches, at some position in a run. `advance` trains on the next batch."""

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
        precision: Precision = "fp32",
        execution: Execution = USUAL_WAY,
    ) -> None:
        self.method = method
        self.batches = batches
        self.noise = noise
        self.objective = objective
        self.train = train
        self.eps = eps
        self.replayer: Updater | None = None
        self._rate_on_device: Tensor | None = None
        self.example = batches.get(0, 0).images
        self.learner = NetworkLearner(model, self.example, train, precision, execution)
        self.epochs = train.passes(method.replays)
        self.position = 0  # batches done
        # What is probed and kept: the moving average, if the recipe has one.
        self.result = copy.deepcopy(model) if train.weight_averaging else model
        self._averaged = _floating(self.result), _floating(model)

        last = self.learner.output_layer
        setup = Setup(
            samples=batches.samples,
            batch_size=len(self.example),
            image_shape=tuple(self.example.shape[1:]),
            classes=classes,
            features=last.in_features if last else None,
            eps=eps,
            noise=Noise(noise, self.example.shape),
            device=self.example.device,
            dtype=self.example.dtype,
        )
        method.prepare(setup)
        self._prepared = modules_of(method)

    @property
    def length(self) -> int:
        """The number of batches in the whole run."""
        return self.epochs * len(self.batches)

    @property
    def lr(self) -> float:
        """The learning rate of the latest update."""
        return self._rate(self.position * self.method.replays - 1)

    def advance(self) -> None:
        """Train on the next batch. The loop itself never waits for the device."""
        epoch, index = divmod(self.position, len(self.batches))
        batch = self.batches.get(epoch, index)
        replays = self.method.replays
        for update in range(self.position * replays, (self.position + 1) * replays):
            self._set_rate(self._rate(update))
            updater = self.replayer or self
            updater.update(batch, epoch, index)
        self.position += 1

    def update(self, batch: Batch, epoch: int, index: int) -> None:
        """Do one update, eagerly, on the batch with this `index` in its epoch."""
        share = qub_share(self.objective, epoch + self.train.qub_counts_from, self.epochs)
        step = Step(
            **batch._asdict(),
            eps=self.eps,
            epoch=epoch,
            epochs=self.epochs,
            batch_index=index,
            noise=Noise(self.noise, batch.images.shape),
            _learner=self.learner,
            _smoothing=self.train.label_smoothing,
            _qub_share=None if self.objective == PLAIN else share,
        )
        if self.objective != PLAIN and self.method.clean_forward == "first":
            step._clean_forward()
        losses = self.learner.accounts.losses
        updates_before = len(losses)
        self.method.update(step)
        if len(losses) == updates_before:
            raise RuntimeError(f"{type(self.method).__name__}.update trained nothing: it must call step.descend(loss)")
        if self.train.weight_averaging:
            move_average = get_ema_multi_avg_fn(self.train.weight_averaging)
            move_average(*self._averaged, None)

    def drain(self) -> tuple[list[float], list[tuple[str, float]]]:
        """Return the losses and the logged values since the last call. This waits for the device."""
        accounts = self.learner.accounts
        losses = torch.stack(accounts.losses).tolist() if accounts.losses else []
        logged = [(name, float(value)) for name, value in accounts.logged]
        accounts.losses.clear()
        accounts.logged.clear()
        first_update = self.position * self.method.replays - len(losses)
        for update, loss in enumerate(losses, first_update):
            if not math.isfinite(loss):
                epoch = update // (len(self.batches) * self.method.replays)
                raise Diverged(f"the loss is {loss} at step {update + 1}, in epoch {epoch + 1}")
        return losses, logged

    def state(self) -> dict[str, Any]:
        """Return all that `restore` needs, but for the random generators. Its tensors are the live ones."""
        return {
            "position": self.position,
            "passes": self.learner.accounts.passes,
            "exact_passes": self.learner.accounts.exact_passes,
            "model": self.learner.model.state_dict(),
            "result": self.result.state_dict(),
            "optimizer": self.learner.optimizer.state_dict(),
            "method": method_state(self.method, self._prepared),
        }

    def restore(self, state: dict[str, Any]) -> None:
        self.position = state["position"]
        self.learner.accounts = Accounts(state["passes"], state.get("exact_passes", 0))
        self.learner.model.load_state_dict(state["model"])
        self.result.load_state_dict(state["result"])
        load_optimizer(self.learner.optimizer, state["optimizer"])
        restore_method(self.method, state["method"], self.example.device)
        if self.replayer:
            self.replayer.forget()

    def fuse_optimizers(self, fused: bool) -> None:
        """Keep the learning rate and all optimisers' counts on the device, where a graph can see them change."""
        self._rate_on_device = torch.zeros((), device=self.example.device) if fused else None
        for optimizer in (self.learner.optimizer, *optimizers_of(self.method)):
            set_fused(optimizer, fused)

    def _rate(self, update: int) -> float:
        return learning_rate(self.train, update, self.length * self.method.replays, len(self.batches))

    def _set_rate(self, rate: float) -> None:
        for group in self.learner.optimizer.param_groups:
            group["lr"] = rate if self._rate_on_device is None else self._rate_on_device.fill_(rate)


def _floating(model: nn.Module) -> list[Tensor]:
    """Return the weights and BatchNorm's statistics."""
    return [tensor for tensor in model.state_dict().values() if tensor.is_floating_point()]
