"""A model under attack: a fast copy for attacks to search on, and the model itself for the verdict."""

import copy
import gc
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from bench.core.cli import print_stderr
from bench.core.config import Search
from bench.core.failures import Unsupported, try_twice
from bench.core.precision import tf32
from bench.core.worker_context import WorkerContext
from bench.models.execution import (
    at_least_fp32,
    check_device,
    fold_batch_norm,
    frozen_copy,
    in_bf16,
    takes_one_image,
    trial_batch,
    use_layout,
)

T = TypeVar("T")

# Activations in one network call, and in all the graphs that an attack holds at once.
CPU_CALL_BYTES = 2**27
CPU_GRAPH_BYTES = 2**30
GPU_CALL_SHARE = 0.15
GPU_GRAPH_SHARE = 0.4
# For a model that saves none for a backward pass, in multiples of its input's size.
ASSUMED_ACTIVATIONS = 100
WRONG = -1

# (logits, labels) -> the loss, summed over images
Loss = Callable[[Tensor, Tensor], Tensor]


def cross_entropy(logits: Tensor, labels: Tensor) -> Tensor:
    """Return the sum of each image's cross-entropy."""
    return functional.cross_entropy(logits, labels, reduction="sum")


def margin(logits: Tensor, labels: Tensor) -> Tensor:
    """Return the sum of each image's largest wrong logit minus its true one (Carlini and Wagner, 2017)."""
    true = logits.gather(1, labels[:, None])
    wrong = logits.scatter(1, labels[:, None], -torch.inf)
    return wrong.max(1).values.sum() - true.sum()


def class_margins(logits: Tensor, labels: Tensor) -> Tensor:
    """Return the true logit minus each class's, shaped as `logits`. It is infinite at the label, and -1 for NaN."""
    margins = logits.gather(1, labels[:, None]) - logits
    return margins.nan_to_num(nan=-1.0).scatter(1, labels[:, None], torch.inf)


@dataclass
class PassCounter:
    """Forward-equivalents, summed over images. A forward pass counts 1, and so does a backward pass to the images."""

    passes: int = 0


class Target(nn.Module):
    """Calling it gives the logits that attacks see. Large batches go through the network in parts.

    Args:
        model: It takes images in [0, 1] and returns logits. It is copied, and left as it is.
        example: At least one image, shaped (n, channels, height, width), on the device to work on.
        search: The precision of the copy that attacks search on.
        worker: It gives how many workers share the device, which layout to use, and when to stop.
        draws: How many calls a gradient is averaged over, for a model that is random.
        has_gradient: False only for a model that is known to have none. Otherwise a pass that gives none is an error.
    """

    def __init__(
        self,
        model: nn.Module,
        example: Tensor,
        search: Search = "fp32",
        worker: WorkerContext | None = None,
        draws: int = 1,
        has_gradient: bool = True,
    ) -> None:
        super().__init__()
        example = trial_batch(example)
        self.search = search
        self.worker = worker or WorkerContext(example.device, torch.get_num_threads())
        self.draws = draws
        self.counter = PassCounter()
        layout = self.worker.execution.search_layout
        self.model = frozen_copy(model).to(example.device)
        check_device(self.model, example)
        self.has_gradient = has_gradient
        self._takes_one_image = takes_one_image(self.model, example)
        self._model_layout = use_layout(self.model, example, layout, reduced=False)
        self.network = fold_batch_norm(self.model, example)
        self.layout = use_layout(self.network, example, layout, reduced=search != "fp32")
        self.call_size, self.graph_size = _images_that_fit(self.network, example, self.worker.sharing)
        if search == "fast":
            reduced = in_bf16(self.network, example)
            if reduced is None:
                self.search = "fp32"
            else:
                self.network = reduced
        self.eval()

    def exact(self) -> "Target":
        """Return the same target, with attacks searching on the model that judges them."""
        exact = copy.copy(self)
        vars(exact)["network"] = self.model  # an assignment would go to the submodules, which the copy shares
        exact.search = "fp32"
        exact.layout = self._model_layout
        return exact

    def forward(self, images: Tensor) -> Tensor:
        if len(images) <= self.call_size:
            return self._call(images)
        outputs = []
        for index, part in enumerate(images.split(self.call_size)):
            keeps_graph = part.requires_grad and torch.is_grad_enabled()
            if keeps_graph and index * self.call_size >= self.graph_size:
                outputs.append(checkpoint(self._call, part, use_reentrant=False))
            else:
                outputs.append(self._call(part))
        return torch.cat(outputs)

    def loss_gradient(self, images: Tensor, labels: Tensor, loss: Loss = cross_entropy) -> Tensor:
        """Return the gradient of each image's loss, shaped as `images`. It is zero without `has_gradient`."""
        if not self.has_gradient:
            return torch.zeros_like(images)
        parts = zip(images.split(self.call_size), labels.split(self.call_size), strict=True)
        return torch.cat([self.logits_and_gradient(part, truth, loss)[1] for part, truth in parts])

    @torch.enable_grad()
    def logits_and_gradient(self, images: Tensor, labels: Tensor, loss: Loss) -> tuple[Tensor, Tensor]:
        """Return the logits and the gradient of the loss, for at most `call_size` images."""
        images = images.detach().requires_grad_()
        gradients: list[Tensor] = []
        for _ in range(self.draws):
            logits = self._call(images)
            gradients += torch.autograd.grad(loss(logits, labels), images)
        return logits.detach(), torch.stack(gradients).mean(0) if self.draws > 1 else gradients[0]

    @torch.no_grad()
    def judge(self, images: Tensor) -> Tensor:
        """Return the class that the model itself predicts for each image. NaN logits give WRONG."""
        with tf32(False):
            logits = self.exact()(images)
        return logits.argmax(1).masked_fill(logits.isnan().any(1), WRONG)

    @torch.no_grad()
    def margins(self, images: Tensor, labels: Tensor) -> Tensor:
        """Return each image's true logit minus its largest wrong one, in the model itself."""
        with tf32(False):
            return class_margins(self.exact()(images), labels).amin(1)

    def within_memory(self, work: Callable[[], T], images: int) -> T:
        """Return what `work` on this many images gives, repeating it in smaller parts while memory runs out."""
        while True:
            try:
                return work()
            except torch.OutOfMemoryError:
                if self.call_size == 1:
                    raise
            self.call_size = max(1, min(self.call_size, images) // 2)
            self.graph_size = min(self.graph_size, images) // 2
            print_stderr(f"The device ran out of memory: trying again with {self.call_size:,} images at a time.")
            gc.collect()

    def _call(self, images: Tensor) -> Tensor:
        self.worker.check_stop()
        self.counter.passes += len(images)
        entered = _InputBoundary.apply(images, self.layout, self.counter)
        if len(images) == 1 and not self._takes_one_image:
            return at_least_fp32(self.network(torch.cat([entered, entered]))[:1])
        return at_least_fp32(self.network(entered))


class _InputBoundary(torch.autograd.Function):
    """Copies images to the network's layout. It counts gradients, and makes them contiguous for libraries' `.view`."""

    @staticmethod
    def forward(context: Any, images: Tensor, layout: torch.memory_format, counter: PassCounter) -> Tensor:
        context.counter = counter
        return images.clone(memory_format=layout)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        context.counter.passes += len(gradient)
        return gradient.contiguous(), None, None


def memory_budget(device: torch.device, sharing: int) -> tuple[float, float]:
    """Return the bytes of activations that one of `sharing` workers may hold: in one call, and in one attack step."""
    if device.type != "cuda":
        return CPU_CALL_BYTES, CPU_GRAPH_BYTES
    memory = torch.cuda.get_device_properties(device).total_memory / sharing
    return GPU_CALL_SHARE * memory, GPU_GRAPH_SHARE * memory


def _images_that_fit(network: nn.Module, example: Tensor, sharing: int) -> tuple[int, int]:
    """Return how many images fit in one call, and in the graphs of one attack step."""
    try:
        saved = try_twice(partial(_saved_bytes, network, example))
    except Unsupported:  # as from a call of .numpy()
        saved = 0
    per_image = max(saved or ASSUMED_ACTIVATIONS * example.nbytes, example.nbytes) / len(example)
    call_bytes, graph_bytes = memory_budget(example.device, sharing)
    return max(1, int(call_bytes / per_image)), int(graph_bytes / per_image)


def _saved_bytes(network: nn.Module, example: Tensor) -> int:
    """Return the size of the activations that a forward pass saves for its backward pass."""
    activations: dict[int, int] = {}
    weights = {tensor.data_ptr() for tensor in network.state_dict().values()}

    def pack(tensor: Tensor) -> Tensor:
        if tensor.data_ptr() not in weights:
            activations[tensor.data_ptr()] = tensor.nbytes
        return tensor.detach()

    with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        network(example.clone().requires_grad_().clone())  # not the leaf, which a model cannot change in place
    return sum(activations.values())
