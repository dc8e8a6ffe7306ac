"""The weights that `model.weights` starts training from. They are identified by their content, not their file."""

import hashlib
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import safetensors.torch
import torch
from torch import nn

from bench.core.config import Model
from bench.core.errors import BadInput
from bench.core.formatting import first_few
from bench.models.checkpoints.key_matching import COUNTER, find_copies, own_entries
from bench.models.checkpoints.metadata import Standardisation, standardisations
from bench.models.checkpoints.reader import CheckpointItem, read_entries
from bench.models.weights import Weights, new_model, save_weights, starting_file
from bench.models.zoo import Shape, build_network, unwrapped
from bench.records.run_folder import RunFolder
from bench.records.specs import StartingWeights


@dataclass(frozen=True)
class InitialWeights:
    """A file's weights, less any that the network starts afresh."""

    weights: Weights
    fresh: list[str]  # the names of the head's parameters, where the file has none for this many classes
    record: StartingWeights
    overridden: Standardisation | None = None  # the file's, where the recipe has another


def read_initial_weights(file: Path, settings: Model, shape: Shape, classes: int) -> InitialWeights:
    """Return a file's weights for a model, with the standardisation that it stores unless `settings` has one."""
    entries = read_entries(file)
    stored = dict.fromkeys(() if settings.mean else standardisations(entries))
    if stored and standardisations(own_entries(build_network(settings, shape, classes, starting_weights=False))):
        stored = {}  # the network applies it itself
    if len(stored) > 1:
        raise BadInput(f"{file} stores several standardisations: choose one with model.mean and model.std")
    mean, std = next(((each.mean, each.std) for each in stored), ((), ()))
    record = StartingWeights(content="", mean=[round(x, 6) for x in mean], std=[round(x, 6) for x in std])
    network = build_network(record.applied_to(settings), shape, classes, starting_weights=False)
    weights = _matching_weights(network, entries, classes, file)
    fresh = [name for name in _head(network, classes) if name not in weights]
    own = Standardisation(settings.mean, settings.std)
    others = (each for each in standardisations(entries) if settings.mean and not each.is_close(own))
    return InitialWeights(
        weights, fresh, record.model_copy(update={"content": _weights_hash(weights)}), next(others, None)
    )


def save_initial_weights(run: RunFolder, file: Path) -> None:
    """Copy the run's initial weights from `file` into the experiment's folder, unless they are there already."""
    assert run.spec.starting_weights
    content = run.spec.starting_weights.content
    with suppress(OSError, safetensors.SafetensorError):
        if _weights_hash(safetensors.torch.load_file(starting_file(run))) == content:
            return
    network = unwrapped(new_model(run, starting_weights=False))
    weights = _matching_weights(network, read_entries(file), run.spec.data.classes, file)
    if _weights_hash(weights) != content:
        raise BadInput(f"{file} has changed since this run was launched: restore it, or launch again for new runs")
    save_weights(weights, starting_file(run))


def _matching_weights(network: nn.Module, entries: Sequence[CheckpointItem], classes: int, file: Path) -> Weights:
    first, *others = find_copies(network, entries, replaceable=_head(network, classes))
    if first.problems:
        raise BadInput(f"{file} does not fit the model: it {'; it '.join(first.problems)}. Check model.name.")
    if differing := [other.name for other in others if not first.equals(other)]:
        raise BadInput(
            f"{file} has several sets of weights ({first_few([first.name, *differing])}): save one by itself"
        )
    state = network.state_dict()
    weights = {
        name: tensor.detach().to(state[name].dtype, copy=True).contiguous()
        for name, tensor in first.weights.items()
        if tensor.shape == state[name].shape and not name.endswith(COUNTER)
    }
    if broken := [name for name, tensor in weights.items() if tensor.isnan().any()]:
        raise BadInput(f"{file} has NaN in {first_few(broken)}: start from other weights")
    return weights


def _head(network: nn.Module, classes: int) -> list[str]:
    """Return the names of the parameters that may give logits: those of any linear layer, or a last convolution."""
    layers = {name: layer for name, layer in network.named_modules() if isinstance(layer, nn.Linear | nn.Conv2d)}
    last = next(reversed(layers.values()), None)
    return [
        name
        for prefix, layer in layers.items()
        if len(layer.weight) == classes and (layer is last or isinstance(layer, nn.Linear))
        for name, _ in layer.named_parameters(prefix)
    ]


def _weights_hash(weights: Weights) -> str:
    content = hashlib.sha256()
    for name in sorted(weights):
        content.update(name.encode())
        content.update(weights[name].flatten().view(torch.uint8).numpy().data)
    return content.hexdigest()[:16]
