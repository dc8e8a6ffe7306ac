"""The network and its optimiser behind a method's `Step`: layout, precision, compilation and counted cost."""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

from bench.models.execution import at_least_fp32, autocast, keep_logits_exact, output_layer, use_layout
from bench.schema.settings import USUAL_WAY, Execution, Train
from bench.system.precision import Precision
from bench.training.optimizers import make_optimizer
from bench.training.second_order import closed_forms, closed_forms_work
from methods import Mode

# A graph for each mode, batch size and use of gradients.
MAX_COMPILED_GRAPHS = 64


@dataclass
class Accounts:
    """What training has cost and reported. Tensors stay on the device until someone reads them."""

    passes: int = 0  # forward-equivalents, summed over images
    exact_passes: int = 0  # those of them that a method wanted in fp32 whatever the precision
    losses: list[Tensor] = field(default_factory=list)
    logged: list[tuple[str, Tensor | float]] = field(default_factory=list)

    def add_copy(self, other: "Accounts") -> None:
        self.passes += other.passes
        self.exact_passes += other.exact_passes
        self.losses += [loss.clone() for loss in other.losses]
        self.logged += [(name, value.clone() if isinstance(value, Tensor) else value) for name, value in other.logged]


class NetworkLearner:
    def __init__(
        self, model: nn.Module, example: Tensor, train: Train, precision: Precision, execution: Execution = USUAL_WAY
    ) -> None:
        self.model = model.train()
        self.output_layer = output_layer(model, example)
        self._reduced = precision == "bf16"
        self._layout = use_layout(model, example, execution.layout, reduced=self._reduced)
        self._parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
        self.optimizer = make_optimizer(self._parameters, train)
        if self._reduced:
            keep_logits_exact(self.output_layer)
        self._compiled = _compiled(model) if train.compile else None
        self._allows_closed_forms = execution.closed_forms and not example.is_meta
        self.accounts = Accounts()
        self._backward_cost = 1

    def logits(self, images: Tensor, mode: Mode, *, frozen: bool = False, exact: bool = False) -> Tensor:
        # A compiled graph cannot be differentiated twice, and would always compute the weights' gradients too.
        if self._compiled is None or (images.requires_grad and not frozen):
            return self._forward(self.model, images, mode, exact)
        try:
            self._set_trainable(not frozen)
            # Eager BatchNorm moves its statistics unseen by autograd. Were they seen to move here, the backward pass
            # of an earlier eager forward would refuse to run.
            with torch.autograd._unsafe_preserve_version_counter(tuple(self.model.buffers())):
                return self._forward(self._compiled, images, mode, exact)
        finally:
            self._set_trainable(True)

    @torch.no_grad()
    def features(self, images: Tensor, mode: Mode) -> Tensor:
        if self.output_layer is None:
            raise ValueError("step.features needs a model whose logits come from a torch.nn.Linear layer")
        seen: list[Tensor] = []
        with self.output_layer.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0])):
            self._forward(self.model, images, mode)
        return at_least_fp32(seen[-1])

    def gradient(self, loss: Tensor, images: Tensor, *, keep_graph: bool, differentiable: bool) -> Tensor:
        is_closed = differentiable and self._allows_closed_forms and closed_forms_work(images.device.type)
        with closed_forms(loss) if is_closed else nullcontext():
            (gradient,) = torch.autograd.grad(loss, images, retain_graph=keep_graph, create_graph=differentiable)
        return self._counted(gradient).contiguous()

    def descend(self, loss: Tensor, images: Tensor | None) -> None:
        self._backward_cost = 2
        self.optimizer.zero_grad()
        if images is not None:
            images.retain_grad()
        loss.backward()  # to every leaf, since a method may have weights of its own
        self._backward_cost = 1
        self.optimizer.step()
        self.accounts.losses.append(loss.detach().reshape(()))

    def log(self, name: str, value: Tensor | float) -> None:
        if isinstance(value, Tensor):
            value = at_least_fp32(value.detach()).mean()
        self.accounts.logged.append((name, value))

    def _forward(self, network: Callable[[Tensor], Tensor], images: Tensor, mode: Mode, exact: bool = False) -> Tensor:
        if mode not in ("train", "eval"):
            raise ValueError(f'the mode is "train" or "eval", not {mode!r}')
        if self.model.training != (mode == "train"):
            self.model.train(mode == "train")
        with autocast(images.device, self._reduced and not exact):
            logits = network(images.contiguous(memory_format=self._layout))
        self._charge(len(images), exact)
        return self._counted(at_least_fp32(logits), exact)

    def _counted(self, result: Tensor, exact: bool = False) -> Tensor:
        """Charge for every backward pass that comes through `result`."""
        images = len(result)
        if result.requires_grad:
            result.register_hook(lambda _: self._charge(self._backward_cost * images, exact))
        return result

    def _charge(self, passes: int, exact: bool) -> None:
        self.accounts.passes += passes
        if exact:
            self.accounts.exact_passes += passes

    def _set_trainable(self, trainable: bool) -> None:
        for parameter in self._parameters:
            parameter.requires_grad_(trainable)


def _compiled(model: nn.Module) -> Callable[[Tensor], Tensor]:
    torch._dynamo.config.recompile_limit = MAX_COMPILED_GRAPHS
    return torch.compile(model, dynamic=False)
