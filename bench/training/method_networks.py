"""A method's own networks and trainable tensors: counting their arithmetic, and checking that they train."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from bench.core.errors import BadInput
from bench.models.execution import call_flops
from bench.training.learner import Call, NetworkLearner
from bench.training.method_state import optimizers_of
from methods import Method


class MethodNetworks:
    """Watches what `Method.prepare` has made. An update only tallies calls, whose FLOPs are counted later."""

    def __init__(self, method: Method, learner: NetworkLearner, result: nn.Module) -> None:
        self._method = method
        self._learner = learner
        self._result = result  # the harness's copy, which need not train
        self._is_counting = False
        self._depth = 0  # of nested module calls. Only the outermost is counted
        self._arguments: dict[Call, tuple[Any, Any]] = {}  # of each call whose FLOPs are not yet known
        self._flops: dict[Call, int] = {}
        self._initial = {name: weight.detach().clone() for name, weight in self._weights().items()}
        self._used: set[nn.Module] = set()  # those that ran with gradients enabled
        self._stepped: set[torch.optim.Optimizer] = set()

        networks = [value for value in vars(method).values() if isinstance(value, nn.Module)]
        for module in nn.ModuleList(networks).modules():
            if not isinstance(module, torch.jit.ScriptModule):  # which takes no hooks
                # Plain functions, since a copy of the module would take along a copy of a bound method's object.
                module.register_forward_pre_hook(lambda *_: self._enter())
                module.register_forward_hook(lambda *call: self._leave(*call), with_kwargs=True, always_call=True)
        for optimizer in optimizers_of(method):
            optimizer.register_step_post_hook(lambda stepped, *_: self._stepped.add(stepped))

    @contextmanager
    def counting(self) -> Iterator[None]:
        """Wrap one update. Outside it the same modules may run for validation, which is no part of the cost."""
        self._is_counting = True
        try:
            yield
        finally:
            self._is_counting = False

    def total_flops(self) -> int:
        """Return the FLOPs of all calls so far. This runs each new kind of call once, so keep it out of timed work."""
        counters = self._learner.counters
        for call, (args, kwargs) in self._arguments.items():
            self._flops[call] = call_flops(call.module, args, kwargs, self._learner.device)
        self._arguments.clear()
        counters.method_flops += sum(self._flops[call] * passes for call, passes in counters.method_calls.items())
        counters.method_calls.clear()
        return counters.method_flops

    def check_training(self) -> None:
        """Refuse a trainable tensor that has been in use, and is still as `prepare` made it."""
        stepped = {weight for each in self._stepped for group in each.param_groups for weight in group["params"]}
        used = {weight for module in self._used for weight in module.parameters()}
        for name, weight in self._weights().items():
            if name not in self._initial:
                continue
            is_used = weight in used if weight.grad is None else bool(weight.grad.any())
            if weight in stepped or not weight.equal(self._initial[name]):
                del self._initial[name]
            elif is_used:
                raise BadInput(
                    f"{type(self._method).__name__} uses self.{name}, which never trains: step.descend updates only "
                    "the main network. Assign an optimiser for it to self in prepare(), and in update() call its "
                    "zero_grad(), then step.descend(loss), then its step(). If it is meant to stay as it is, call "
                    "requires_grad_(False) on it."
                )

    def _weights(self) -> dict[str, Tensor]:
        return {
            path: tensor
            for name, value in vars(self._method).items()
            if value is not self._result
            for path, tensor in _tensors(value, name)
            if tensor.requires_grad and tensor.is_leaf
        }

    def _enter(self) -> None:
        self._depth += 1

    def _leave(self, module: nn.Module, args: Any, kwargs: Any, output: Any) -> None:
        self._depth -= 1
        if not self._is_counting or self._depth:
            return
        if torch.is_grad_enabled():
            self._used.add(module)
        call = Call(module, tuple(tensor.shape for _, tensor in _tensors([args, kwargs])))
        if call not in self._flops and call not in self._arguments:
            self._arguments[call] = _copied((args, kwargs))
        self._learner.counters.method_calls[call] += 1
        if results := [tensor for _, tensor in _tensors(output) if tensor.grad_fn]:
            torch.autograd.graph.register_multi_grad_hook(results, lambda _: self._count_backward(call), mode="any")

    def _count_backward(self, call: Call) -> None:
        """Count as for the main network: 1 for the gradient of the inputs, and 2 with that of the weights."""
        is_trainable = any(weight.requires_grad for weight in call.module.parameters())
        self._learner.counters.method_calls[call] += (self._learner.backward_cost or 2) if is_trainable else 1


def _tensors(value: Any, path: str = "") -> Iterator[tuple[str, Tensor]]:
    """Yield the tensors in a module or in nested containers, each with the Python expression that reaches it."""
    if isinstance(value, Tensor):
        yield path, value
    elif isinstance(value, nn.Module):
        yield from value.named_parameters(path)
    elif isinstance(value, list | tuple | dict):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _tensors(item, f"{path}[{key!r}]")


def _copied(value: Any) -> Any:
    """Return nested containers with a detached copy of each tensor."""
    if type(value) in (list, tuple):
        return type(value)(map(_copied, value))
    if type(value) is dict:
        return {key: _copied(item) for key, item in value.items()}
    return value.detach().clone() if isinstance(value, Tensor) else value
