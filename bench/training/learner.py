"""The forward and backward passes behind a method's `Step`: layout, precision, compilation and pass counts."""

import weakref
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from bench.core.config import DEFAULT_EXECUTION, Execution, Train
from bench.core.errors import BadInput, error_summary
from bench.core.precision import Precision, tf32
from bench.models.execution import (
    at_least_fp32,
    autocast,
    check_device,
    keep_logits_exact,
    output_layer,
    takes_one_image,
    trains_on,
    use_layout,
)
from bench.training.optim import make_optimizer
from bench.training.second_order import closed_forms, closed_forms_work
from methods import Mode

# torch.compile makes a graph for each mode, batch size and requires_grad setting.
MAX_COMPILED_GRAPHS = 64


class Call(NamedTuple):
    """A call of one of a method's own networks."""

    module: nn.Module
    shapes: tuple[torch.Size, ...]  # of its arguments


@dataclass
class Counters:
    """Pass counts, losses and logged values. Tensors stay on the device until `Trainer.drain` reads them."""

    passes: int = 0  # forward-equivalents, summed over images
    exact_passes: int = 0  # those that the method forced to fp32 with exact=True
    method_flops: int = 0  # of the method's own networks
    method_calls: Counter[Call] = field(default_factory=Counter)  # their passes that are not yet in `method_flops`
    losses: list[Tensor] = field(default_factory=list)
    logged: list[tuple[str, Tensor | float]] = field(default_factory=list)

    def add_copy(self, other: "Counters") -> None:
        self.passes += other.passes
        self.exact_passes += other.exact_passes
        self.method_calls += other.method_calls
        self.losses += [loss.clone() for loss in other.losses]
        self.logged += [(name, value.clone() if isinstance(value, Tensor) else value) for name, value in other.logged]


class NetworkLearner:
    def __init__(
        self,
        model: nn.Module,
        example: Tensor,
        train: Train,
        precision: Precision,
        execution: Execution = DEFAULT_EXECUTION,
    ) -> None:
        model.train()
        check_device(model, example)
        self.model = model
        self.device = example.device
        self._may_change_input = _may_change_input(model)
        self._takes_one_image = _takes_one_image(model, example)
        self.output_layer = output_layer(model, example)
        self._precision = precision
        self._layout = use_layout(model, example, execution.layout, reduced=precision != "fp32")
        self._parameters = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
        self.optimizer = make_optimizer(list(self._parameters.values()), train)
        self._clip_norm = train.clip_norm
        if precision == "bf16":
            keep_logits_exact(self.output_layer)
        self._compiled = _compiled(model) if train.compile else None
        self._allows_closed_forms = execution.closed_forms and not example.is_meta
        self.counters = Counters()
        self.method_has_weights = False
        self.backward_cost: int | None = None  # per image, while a backward pass of this class runs
        # For each forward pass that a method's own .backward() went through: did its images or logits get a .grad?
        self._method_backwards: list[bool] = []
        self._has_exact_pass = False  # since the last update

    @contextmanager
    def updating(self, batch_size: int) -> Iterator[None]:
        """Wrap one whole update. This is a hook for `SplitLearner`."""
        yield

    def trains_on_one_image(self, example: Tensor) -> bool:
        """Return whether the network takes a batch of one image in train mode."""
        return not self._takes_one_image or trains_on(self.model, example[:1])

    def ranks_agree(self) -> bool:
        """Return whether all ranks saw the same images and losses since the last call."""
        return True

    def logits(self, images: Tensor, mode: Mode, *, frozen: bool = False, exact: bool = False) -> Tensor:
        if images.requires_grad and not frozen:
            # This pass may be differentiated twice, which neither a compiled graph nor fused attention can be.
            with sdpa_kernel(SDPBackend.MATH):
                return self._forward(self.model, images, mode, exact)
        if self._compiled is None:
            return self._forward(self.model, images, mode, exact)
        try:
            self._set_trainable(not frozen)  # or a compiled graph would compute the weights' gradients too
            return self._forward(self._compiled, images, mode, exact)
        finally:
            self._set_trainable(True)

    def logits_and_features(self, images: Tensor, mode: Mode) -> tuple[Tensor, Tensor]:
        if self.output_layer is None:
            raise ValueError("step.features needs a model whose logits come from a torch.nn.Linear layer")
        seen: list[Tensor] = []
        attention = sdpa_kernel(SDPBackend.MATH) if images.requires_grad else nullcontext()
        with attention, self.output_layer.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0])):
            logits = self._forward(self.model, images, mode)
        return logits, self._network_output(images, seen[-1])

    def gradient(self, loss: Tensor, images: Tensor, *, keep_graph: bool, differentiable: bool) -> Tensor:
        use_closed_forms = differentiable and self._allows_closed_forms and closed_forms_work(images.device.type)
        with closed_forms(loss) if use_closed_forms else nullcontext(), self._backward(cost=1):
            (gradient,) = torch.autograd.grad(loss, images, retain_graph=keep_graph, create_graph=differentiable)
        return self._counted(gradient, images).contiguous()

    def descend(self, loss: Tensor, images: Tensor | None) -> None:
        self._refuse_lost_gradients()
        self.optimizer.zero_grad()
        if images is not None:
            images.retain_grad()
        with self._backward(cost=2):
            loss.backward()  # to every leaf, since a method may have weights of its own
        self._has_exact_pass = False
        self._finish_gradients()
        self.optimizer.step()
        self.counters.losses.append(loss.detach().reshape(()))

    def weights(self) -> dict[str, Tensor]:
        return {name: weight.detach() for name, weight in self._parameters.items()}

    @torch.enable_grad()
    def weight_gradient(self, loss: Callable[[], Tensor]) -> dict[str, Tensor]:
        logged = len(self.counters.logged)
        with _restoring_buffers(self.model):
            value = loss()
            with self._backward(cost=2):
                gradients = torch.autograd.grad(value, list(self._parameters.values()), materialize_grads=True)
        del self.counters.logged[logged:]
        return dict(zip(self._parameters, gradients, strict=True))

    @contextmanager
    def shifted(self, shifts: Mapping[str, Tensor]) -> Iterator[None]:
        # These changes are visible to autograd, so it refuses a loss that was computed with other weights.
        weights = self.weights()
        for name, shift in shifts.items():
            weights[name].add_(shift.detach())
        try:
            yield
        finally:
            for name, shift in shifts.items():
                weights[name].sub_(shift.detach())

    @torch.no_grad()
    def blend(self, copy: nn.Module, share: Tensor | float) -> None:
        for kept, live in zip(floating_state(copy), floating_state(self.model), strict=True):
            kept.lerp_(live, share)

    def log(self, name: str, value: Tensor | float) -> None:
        if isinstance(value, Tensor):
            value = at_least_fp32(value.detach()).mean()
        self.counters.logged.append((name, value))

    def _forward(self, network: Callable[[Tensor], Tensor], images: Tensor, mode: Mode, exact: bool = False) -> Tensor:
        if mode not in ("train", "eval"):
            raise ValueError(f'the mode is "train" or "eval", not {mode!r}')
        if self.model.training != (mode == "train"):
            self.model.train(mode == "train")
        inputs = self._network_input(images).contiguous(memory_format=self._layout)
        if inputs is images and self._may_change_input:
            inputs = images.clone()
        with autocast(images.device, self._precision == "bf16" and not exact), self._tf32_unless(exact):
            logits = network(inputs)
        self._has_exact_pass |= exact
        self._count(len(images), exact)
        return self._counted(self._network_output(images, logits), images, exact)

    def _network_input(self, images: Tensor) -> Tensor:
        """Return the batch to run the network on. A single image is doubled if the network needs two."""
        return torch.cat([images, images]) if len(images) == 1 and not self._takes_one_image else images

    def _network_output(self, images: Tensor, rows: Tensor) -> Tensor:
        """Undo `_network_input` on the network's output, to give one row for each image."""
        rows = at_least_fp32(_with_batch_axis(rows))
        return rows[:1] if len(images) == 1 else rows

    def _finish_gradients(self) -> None:
        if self._clip_norm:
            nn.utils.clip_grad_norm_(self._parameters.values(), self._clip_norm)

    def _counted(self, result: Tensor, images: Tensor, exact: bool = False) -> Tensor:
        """Return `result`, which was computed from `images`, with a hook that counts its backward passes."""
        size = len(result)
        reaches_images = images.requires_grad
        result_ref = weakref.ref(result)  # weak, since the result holds the hook

        def count(_: Tensor) -> None:
            if self.backward_cost is None:
                self._method_backwards.append(reaches_images or getattr(result_ref(), "retains_grad", False))
                self.optimizer.zero_grad()  # so that any gradient that is found later is the method's
            self._count((self.backward_cost or 1) * size, exact)

        if result.requires_grad:
            result.register_hook(count)
        return result

    @contextmanager
    def _backward(self, cost: int) -> Iterator[None]:
        self.backward_cost = cost
        try:
            # Unlike autocast, TF32 is read when a kernel runs, so an exact pass needs TF32 off in its backward too.
            with self._tf32_unless(self._has_exact_pass):
                yield
        finally:
            self.backward_cost = None

    def _tf32_unless(self, exact: bool) -> AbstractContextManager[None]:
        return tf32(not exact, cudnn_only=True) if self._precision == "tf32" else nullcontext()

    def _refuse_lost_gradients(self) -> None:
        """Refuse a method's own backward pass if it can only have been meant for the network's weights."""
        had_no_other_use = self._method_backwards and not any(self._method_backwards) and not self.method_has_weights
        self._method_backwards.clear()
        if had_no_other_use and any(weight.grad is not None for weight in self._parameters.values()):
            raise RuntimeError(
                "step.descend would discard the gradients of the method's own .backward(): "
                "add that loss to the one that it is given"
            )

    def _count(self, passes: int, exact: bool) -> None:
        self.counters.passes += passes
        if exact:
            self.counters.exact_passes += passes

    def _set_trainable(self, trainable: bool) -> None:
        for parameter in self._parameters.values():
            parameter.requires_grad_(trainable)


def _may_change_input(model: nn.Module) -> bool:
    """Return whether any layer works in place or runs the user's own code."""
    return any(
        not type(module).__module__.startswith(("torch.nn.", "bench.models."))
        or getattr(module, "inplace", False)
        or getattr(module, "_forward_pre_hooks", True)  # private to torch, so assume hooks if it is missing
        or "forward" in vars(module)
        for module in model.modules()
    )


def _takes_one_image(model: nn.Module, example: Tensor) -> bool:
    """Return whether the model runs on one image, even if its logits then lack their first axis."""
    with model.register_forward_hook(lambda _, __, logits: _with_batch_axis(logits)):
        return takes_one_image(model, example)


def _with_batch_axis(rows: Tensor) -> Tensor:
    """Return the rows as a matrix. A model's `.squeeze()` takes the first axis from a batch of one image."""
    return rows[None] if rows.dim() == 1 else rows


def _compiled(model: nn.Module) -> Callable[[Tensor], Tensor]:
    try:  # these names are private to torch
        from torch._dynamo import config
        from torch.autograd import _unsafe_preserve_version_counter

        config.recompile_limit = MAX_COMPILED_GRAPHS
    except (ImportError, AttributeError) as error:
        raise BadInput(
            f"this torch cannot compile the model ({error_summary(error)}): set train.compile=false"
        ) from error
    compiled = torch.compile(model, dynamic=False)

    def forward(images: Tensor) -> Tensor:
        # Hide BatchNorm's updates from autograd, as eager mode does, or an earlier forward's backward pass would fail.
        with _unsafe_preserve_version_counter(tuple(model.buffers())):
            return compiled(images)

    return forward


def floating_state(model: nn.Module) -> list[Tensor]:
    """Return the floating-point weights and buffers, detached. A shared tensor is listed once."""
    tensors = dict.fromkeys(model.state_dict(keep_vars=True).values())
    return [tensor.detach() for tensor in tensors if tensor.is_floating_point()]


@contextmanager
def _restoring_buffers(model: nn.Module) -> Iterator[None]:
    saved = {name: buffer.clone() for name, buffer in model.named_buffers()}
    yield
    for name, buffer in model.named_buffers():
        buffer.data.copy_(saved[name])  # through .data, or an earlier forward's backward pass would fail
