"""Fitting a trained network to data: the size of its images, and the order of its classes."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

from bench.core.errors import BadInput
from bench.core.failures import Unsupported, try_twice
from bench.models.classes import outputs_of_classes
from bench.models.execution import eval_mode
from bench.models.small import Shape
from bench.models.zoo import with_preprocessing

BINARY_NOTE = "The network has one logit, so it is a binary classifier: a positive logit means {}."
RESHAPES = ("View", "Squeeze", "Unsqueeze", "Reshape", "Select", "Slice", "UnsafeView")


class Adapter(nn.Module):
    """A network that takes images of `shape`, and gives the logits of the data's classes before any others."""

    rows: Tensor
    columns: Tensor
    order: Tensor

    def __init__(self, network: nn.Module, shape: Shape, size: tuple[int, int]) -> None:
        super().__init__()
        self.network = network
        self.resizes = size != shape[1:]
        self.is_binary = False
        self.reorders = False
        self.register_buffer("rows", _resampling(shape[1], size[0]).T, persistent=False)
        self.register_buffer("columns", _resampling(shape[2], size[1]), persistent=False)
        self.register_buffer("order", torch.arange(0), persistent=False)

    def forward(self, images: Tensor) -> Tensor:
        logits = self.network(self.rows @ images @ self.columns if self.resizes else images)
        if self.is_binary:
            half = logits.reshape(-1, 1) / 2
            logits = torch.cat([-half, half], 1)  # their softmax is the logit's sigmoid
        return logits[:, self.order] if self.reorders else logits

    @property
    def changes(self) -> dict[str, object]:
        """What it does to the network's function. It is empty if that is nothing."""
        found = {
            "size": [len(self.rows), self.columns.shape[1]] if self.resizes else None,
            "binary": self.is_binary,
            "order": self.order.tolist() if self.reorders else None,
        }
        return {key: value for key, value in found.items() if value}


def _resampling(old: int, new: int) -> Tensor:
    """Return bilinear resizing along one side as a matrix. Unlike `interpolate`, its gradient repeats on a GPU."""
    return functional.interpolate(torch.eye(old)[None, None], (old, new), mode="bilinear", antialias=True)[0, 0]


def adapt(
    network: nn.Module,
    shape: Shape,
    classes: int,
    names: Sequence[str] = (),
    stored: Sequence[str] = (),
    given: Sequence[int] = (),
    size: tuple[int, int] | None = None,
) -> tuple[nn.Module, int, list[str]]:
    """Return the network fitted to the data, its number of logits, and notes on what was done.

    It gets images of `shape` resized to `size`. The other arguments are those of `outputs_of_classes`.
    """
    adapter = Adapter(network, shape, size or shape[1:])
    notes = []
    if size and adapter.resizes:
        notes.append(
            f"The model resizes each {shape[2]}x{shape[1]} image to the network's {size[1]}x{size[0]}, bilinearly "
            "and without a crop. Attacks change the image before that."
        )
    logits = _trial_logits(adapter, shape)
    if logits is None:  # check_model says what is wrong
        return adapter if adapter.changes else network, classes, notes
    adapter.is_binary = logits.numel() == len(logits) and classes == 2
    if adapter.is_binary and _is_sigmoid(logits):
        raise BadInput("the network ends in a sigmoid, which hides its gradient from attacks: return the logit instead")
    outputs = 2 if adapter.is_binary else logits[0].numel()
    chosen, evidence = outputs_of_classes(outputs, classes, names, stored, given)
    adapter.order = torch.tensor([*chosen, *sorted(set(range(outputs)) - set(chosen))])
    adapter.reorders = chosen != list(range(classes))
    if adapter.is_binary:
        positive = chosen.index(1)
        notes.append(BINARY_NOTE.format(f"the class {names[positive] if names else positive}"))
    if outputs > classes:
        notes.append(
            f"The data has a subset of the network's classes: {classes} of its {outputs:,} outputs, found by "
            f"{evidence}. All outputs compete, so a prediction of any other class is a mistake."
        )
    elif adapter.reorders:
        notes.append(f"The network's outputs are put in the data's order by {evidence}.")
    return adapter if adapter.changes else network, outputs, notes


def _trial_logits(network: nn.Module, shape: Shape) -> Tensor | None:
    """Return the logits of two images, or None if the network does not give any."""
    model = with_preprocessing(network, shape)
    try:
        with eval_mode(model), torch.no_grad():
            logits = try_twice(lambda: model(torch.zeros(2, *shape)))
        if isinstance(logits, Tensor) and logits.numel() == 2:
            with eval_mode(model), torch.enable_grad():
                logits = try_twice(lambda: model(torch.zeros(2, *shape, requires_grad=True).clone()))
    except Unsupported:
        return None
    return logits if isinstance(logits, Tensor) and logits.ndim in (1, 2) and len(logits) == 2 else None


def _is_sigmoid(logits: Tensor) -> bool:
    node = logits.grad_fn
    while node and node.name().startswith(RESHAPES):
        node = node.next_functions[0][0]
    return bool(node and node.name().startswith("Sigmoid"))
