"""A model under attack: a fast copy for attacks to search on, and the model itself for the verdict."""

import copy
from collections.abc import Callable
from typing import Literal

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from bench.models.execution import (
    at_least_fp32,
    folded,
    frozen_copy,
    in_bf16,
    output_layer,
    tf32,
    use_channels_last,
)

Search = Literal["fp32", "tf32", "fast"]

# Activations in one network call, and in all the graphs that an attack holds at once.
CPU_CALL_BYTES, CPU_GRAPH_BYTES = 2**27, 2**30
GPU_CALL_SHARE, GPU_GRAPH_SHARE = 0.15, 0.4
WRONG = -1


class Target(nn.Module):
    """Calling it gives the logits that attacks see. Large batches go through the network in parts."""

    def __init__(
        self, model: nn.Module, example: Tensor, search: Search = "fp32", on_call: Callable[[], None] = lambda: None
    ) -> None:
        super().__init__()
        example = example[:2]
        self.search, self.on_call = search, on_call
        self.model = frozen_copy(model).to(example.device)
        self.layout = use_channels_last(self.model, example)
        self.network = folded(self.model, example)
        use_channels_last(self.network, example)
        self.call_size, self.graph_size = _images_that_fit(self.network, example)
        if search == "fast":
            self.network = in_bf16(self.network, output_layer(self.network, example))
        self.eval()

    def exact(self) -> "Target":
        """The same target, with attacks searching on the model that judges them."""
        exact = copy.copy(self)
        exact._modules, exact.search = {"model": self.model, "network": self.model}, "fp32"
        return exact

    def forward(self, images: Tensor) -> Tensor:
        if len(images) <= self.call_size:
            return self._call(images)
        parts, outputs = images.split(self.call_size), []
        for index, part in enumerate(parts):
            recompute = part.requires_grad and torch.is_grad_enabled() and index * self.call_size >= self.graph_size
            outputs.append(checkpoint(self._call, part, use_reentrant=False) if recompute else self._call(part))
        return torch.cat(outputs)

    def loss_gradient(self, images: Tensor, labels: Tensor) -> Tensor:
        """Of each image's cross-entropy."""
        gradients = []
        with torch.enable_grad():
            for part, truth in zip(images.split(self.call_size), labels.split(self.call_size), strict=True):
                part = part.detach().requires_grad_()
                loss = functional.cross_entropy(self._call(part), truth, reduction="sum")
                gradients += torch.autograd.grad(loss, part)
        return torch.cat(gradients)

    @torch.no_grad()
    def judge(self, images: Tensor) -> Tensor:
        """The classes that the model itself predicts. NaN logits give WRONG."""
        with tf32(False):
            logits = self.exact()(images)
        return logits.argmax(1).masked_fill(logits.isnan().any(1), WRONG)

    def _call(self, images: Tensor) -> Tensor:
        self.on_call()
        return at_least_fp32(self.network(_Relayout.apply(images, self.layout)))


class _Relayout(torch.autograd.Function):
    """Gradients come back contiguous, since attack libraries call `.view` on them."""

    @staticmethod
    def forward(_context: object, images: Tensor, layout: torch.memory_format) -> Tensor:
        return images.clone(memory_format=layout)

    @staticmethod
    def backward(_context: object, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient.contiguous(), None


def _images_that_fit(network: nn.Module, example: Tensor) -> tuple[int, int]:
    """In one call, and in the graphs of one attack step."""
    activations: dict[int, int] = {}
    weights = {tensor.data_ptr() for tensor in network.state_dict().values()}

    def note(tensor: Tensor) -> Tensor:
        if tensor.data_ptr() not in weights:
            activations[tensor.data_ptr()] = tensor.nbytes
        return tensor.detach()

    with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        network(example.clone().requires_grad_())
    per_image = max(sum(activations.values()), example.nbytes) / len(example)
    call: float = CPU_CALL_BYTES
    graph: float = CPU_GRAPH_BYTES
    if example.device.type == "cuda":
        memory = torch.cuda.get_device_properties(example.device).total_memory
        call, graph = GPU_CALL_SHARE * memory, GPU_GRAPH_SHARE * memory
    return max(1, int(call / per_image)), int(graph / per_image)
