"""The one training loop. It is handed its model, batches and noise, and knows nothing of files or clocks."""

import copy
import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.swa_utils import get_ema_multi_avg_fn

from bench.schema.settings import Train
from bench.system.hardware import Precision
from bench.training.batches import Batches
from bench.training.learner import NetworkLearner
from bench.training.method_state import method_state, modules_of, restore_method
from bench.training.schedule import learning_rate
from methods import Method, Noise, Setup, Step
from methods.core.noise import RandomSource
from methods.core.objectives import PLAIN, qub_share


class Diverged(ArithmeticError):
    """The loss is no longer finite."""


class Trainer:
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
    ) -> None:
        self.method, self.batches, self.noise = method, batches, noise
        self.objective, self.train, self.eps = objective, train, eps
        self.example = batches.get(0, 0).images
        self.learner = NetworkLearner(model, self.example, train, precision)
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
        """Batches in the whole run."""
        return self.epochs * len(self.batches)

    @property
    def lr(self) -> float:
        return self.learner.optimizer.param_groups[0]["lr"]

    def advance(self) -> None:
        """Train on the next batch. The loop itself never waits for the device."""
        epoch, index = divmod(self.position, len(self.batches))
        batch, replays = self.batches.get(epoch, index), self.method.replays
        share = qub_share(self.objective, epoch + self.train.qub_counts_from, self.epochs)
        for update in range(self.position * replays, (self.position + 1) * replays):
            for group in self.learner.optimizer.param_groups:
                group["lr"] = learning_rate(self.train, update, self.length * replays, len(self.batches))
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
            self._update(step)
        self.position += 1

    def drain(self) -> tuple[list[float], list[tuple[str, float]]]:
        """The losses and the logged values since the last call. This waits for the device."""
        learner = self.learner
        losses = torch.stack(learner.losses).tolist() if learner.losses else []
        logged = [(name, float(value)) for name, value in learner.logged]
        learner.losses, learner.logged = [], []
        for update, loss in enumerate(losses, self.position * self.method.replays - len(losses)):
            if not math.isfinite(loss):
                epoch = update // (len(self.batches) * self.method.replays)
                raise Diverged(f"the loss is {loss} at step {update + 1}, in epoch {epoch + 1}")
        return losses, logged

    def state(self) -> dict[str, Any]:
        return {
            "position": self.position,
            "passes": self.learner.passes,
            "model": self.learner.model.state_dict(),
            "result": self.result.state_dict(),
            "optimizer": self.learner.optimizer.state_dict(),
            "method": method_state(self.method, self._prepared),
        }

    def restore(self, state: dict[str, Any]) -> None:
        self.position, self.learner.passes = state["position"], state["passes"]
        self.learner.model.load_state_dict(state["model"])
        self.result.load_state_dict(state["result"])
        self.learner.optimizer.load_state_dict(state["optimizer"])
        restore_method(self.method, state["method"], self.example.device)

    def _update(self, step: Step) -> None:
        if self.objective != PLAIN and self.method.clean_forward == "first":
            step._clean_forward()
        updates_before = len(self.learner.losses)
        self.method.update(step)
        if len(self.learner.losses) == updates_before:
            raise RuntimeError(f"{type(self.method).__name__}.update trained nothing: it must call step.descend(loss)")
        if self.train.weight_averaging:
            get_ema_multi_avg_fn(self.train.weight_averaging)(*self._averaged, None)


def _floating(model: nn.Module) -> list[Tensor]:
    """Weights and BatchNorm's statistics."""
    return [tensor for tensor in model.state_dict().values() if tensor.is_floating_point()]
