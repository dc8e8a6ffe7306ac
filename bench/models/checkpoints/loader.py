"""The model that a file of weights from elsewhere makes."""

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor, nn

from bench.core.config import Model
from bench.core.errors import BadInput, unknown
from bench.models.checkpoints.key_matching import Copy, bare, find_copies, some
from bench.models.checkpoints.metadata import Standardisation, accuracies, standardisations
from bench.models.checkpoints.reader import SAVE_AGAIN, CheckpointItem, classes_named, read_entries
from bench.models.checkpoints.reference import CheckpointFile
from bench.models.small import Shape
from bench.models.weights import load_copy
from bench.models.zoo import COLOURS, LIBRARIES, RESNETS, SMALL_NETWORKS, adapted, build_network, needs_colour

# Of several copies, one under these keys or under none is scored unless another is chosen.
USUAL_KEYS = ("state_dict", "model_state_dict", "model", "net", "")
USUAL_MODELS = (*RESNETS, *SMALL_NETWORKS, "wrn-28-10", "wrn-34-10", "wrn-34-20", "wrn-16-8")
AVERAGE = re.compile(r"(^|[._])(ema|swa|wa|(?<!exp_)(?<!square_)(?<!grad_)avg|averaged?|shadow)([._]|$)", re.IGNORECASE)
WEIGHTLESS_LAYER = re.compile(r"torch\.nn\.modules\.(?:activation|pooling)\.(\w+)")
GREY_NOTE = "The model takes colour, so it gets each grey image as three equal channels. Attacks keep them equal."
LIBRARY_NOTE = (
    "The network gets the images at their own size. If its authors enlarged them or changed a layer, give their "
    "version as --model FILE.py:FACTORY."
)


@dataclass(frozen=True)
class Foreign:
    """A loaded checkpoint, with all that is needed to question how it was read."""

    described: CheckpointFile
    model: nn.Module  # it takes the data's images, in [0, 1]
    shape: Shape  # of what the network within it takes
    standardisation: Standardisation
    accuracies: dict[str, float]  # those that the file stores
    notes: list[str]
    alarms: list[str]


def load_foreign(described: CheckpointFile, shape: Shape, classes: int) -> Foreign:
    """Return the checkpoint as a model for images of `shape`, or raise BadInput with what would fit instead."""
    entries = read_entries(described.file)
    network, copies = _fitted(described, entries, shape, classes)
    copy, alarms = _chosen(described, copies)
    load_copy(network, copy)
    network.eval()
    if unused := copy.beside or _unread_average(copies, entries):
        alarms.append(f"the file's weights include {some(unused)}, which the model does not use")
    if layers := _other_layers(described.file, network):
        alarms.append(
            f"the file is of a network with {some(layers)} layers, which the model does not have: check --model"
        )
    used, notes, more = _standardisation(described, network, copy, entries)
    model = adapted(network, shape, used.mean, used.std) if used else adapted(network, shape)
    if needs_colour(network, shape):
        notes.append(GREY_NOTE)
        shape = (COLOURS, *shape[1:])
    if described.model.partition(":")[0] in LIBRARIES:
        notes.append(LIBRARY_NOTE)
    return Foreign(described, model, shape, used or Standardisation(), accuracies(entries), notes, alarms + more)


def _unread_average(copies: Sequence[Copy], entries: Sequence[CheckpointItem]) -> list[str]:
    """Return the names of tensors that look like averaged weights, and are in none of the copies."""
    read = {entry.name for copy in copies for entry in copy.found.values()}
    tensors = [entry for entry in entries if isinstance(entry.value, Tensor) and entry.name not in read]
    averaged = [entry for entry in tensors if AVERAGE.search(entry.name)]
    size = sum(tensor.numel() for tensor in copies[0].weights.values())
    is_large = sum(entry.value.numel() for entry in averaged) > size / 2
    return [entry.name for entry in averaged] if is_large else []


def _standardisation(
    described: CheckpointFile, network: nn.Module, copy: Copy, entries: Sequence[CheckpointItem]
) -> tuple[Standardisation | None, list[str], list[str]]:
    """Return what goes in front of the network, with notes and alarms about any that the file stores."""
    own = standardisations(_constants(network))
    stored = [each for each in standardisations(entries) if not any(map(each.is_close, own))]
    layers = [each for each in stored if each.entries[0].holder in copy.holders]
    used = Standardisation(described.mean, described.std) if described.mean else None
    if used == Standardisation():
        return used, [], []
    notes = []
    if layers and not used and not own:
        used = layers[0]
        notes.append(f"Images are standardised by the normaliser that the file stores: {used.flags}.")
    alarms = [
        f"the file stores a standardisation that was not applied ({each.entries[0].name}): "
        f"give {each.flags}, or {Standardisation().flags} if the model needs none from outside"
        for each in stored
        if not each.is_close(used or Standardisation())
    ]
    return used, notes, alarms[:1]


def _constants(network: nn.Module) -> list[CheckpointItem]:
    """Return all tensors that the network holds, also those that it does not save."""
    found = []
    for name, layer in network.named_modules():
        held = vars(layer) | dict(layer.named_buffers(recurse=False)) | dict(layer.named_parameters(recurse=False))
        found += [CheckpointItem(f"{name}.{key}", value) for key, value in held.items() if isinstance(value, Tensor)]
    return found


def _other_layers(file: Path, network: nn.Module) -> list[str]:
    """Return the kinds of activation and pooling that a network which was pickled whole has, and `network` lacks."""
    own = {type(layer) for layer in network.modules()}
    # A network that has no layer for these calls their functions.
    taken_for_granted = {"ReLU", "Softmax", "LogSoftmax", "AdaptiveAvgPool2d"}
    if not any(kind.__module__.endswith(".pooling") for kind in own):
        taken_for_granted.add("AvgPool2d")
    stored = {found[1] for name in classes_named(file) if (found := WEIGHTLESS_LAYER.fullmatch(name))}
    return sorted(stored - taken_for_granted - {kind.__name__ for kind in own})


def _fitted(
    described: CheckpointFile, entries: Sequence[CheckpointItem], shape: Shape, classes: int
) -> tuple[nn.Module, list[Copy]]:
    """Return the network, and the copies of its weights in the file."""
    if not any(isinstance(entry.value, Tensor) for entry in entries):
        raise BadInput(f"{described.file} holds no weights, and pickled code is never run: {SAVE_AGAIN}")
    misses = []
    for each in _shapes(shape):
        network = build_network(Model(name=described.model), each, classes, starting_weights=False)
        copies = find_copies(network, entries)
        if not copies[0].problems:
            return network, copies
        misses += copies
    fix = "Check --model and --dataset, or give the authors' own network as --model FILE.py:FACTORY"
    if others := list(_models_that_fit(entries, shape, classes)):
        fix = f"Its names fit --model {' and '.join(others)}. Any other network is given as --model FILE.py:FACTORY"
    raise BadInput(f"{described.file} does not fit the model: it {'; it '.join(misses[0].problems)}. {fix}.")


def _shapes(shape: Shape) -> list[Shape]:
    """Return what a network for these images may have been built for. Many loaders give grey files three channels."""
    return [shape, (COLOURS, *shape[1:])] if shape[0] == 1 else [shape]


def _models_that_fit(entries: Sequence[CheckpointItem], shape: Shape, classes: int) -> Iterator[str]:
    for name in USUAL_MODELS:
        with suppress(BadInput):  # the images may be too small for it
            with torch.device("meta"):
                network = build_network(Model(name=name), shape, classes)
            if not find_copies(network, entries)[0].problems:
                yield name


def _chosen(described: CheckpointFile, copies: Sequence[Copy]) -> tuple[Copy, list[str]]:
    """Return the copy to score, and an alarm if that was a choice which the user has not made."""
    if choice := described.weights:
        exact = [copy for copy in copies if copy.name == choice]
        within = [copy for copy in copies if f".{choice}." in f".{copy.name}."]
        if not within:
            raise unknown("copy of the weights", choice, [copy.name for copy in copies])
        copies = exact or within
    if all(copy.equals(copies[0]) for copy in copies[1:]):
        return copies[0], []
    listed = f"different copies of the weights ({', '.join(copy.name for copy in copies)})"
    usual = [copy for key in USUAL_KEYS for copy in copies if bare(copy.prefix).strip(".") in (key, f"0.{key}")]
    if choice or not usual:
        raise BadInput(f"{described.file} holds {listed}: choose one with --weights NAME")
    return usual[0], [f"the file holds {listed}, and {usual[0].name} was scored: choose with --weights NAME"]
