"""Weights on disk. Loading never unpickles code."""

from collections.abc import Sequence
from pathlib import Path

import safetensors.torch
from torch import Tensor, nn

from bench.core.config import Checkpoint, Model
from bench.core.errors import BadInput
from bench.core.files import atomic_write
from bench.core.references import is_file_reference
from bench.models.checkpoints.key_matching import find_copies
from bench.models.checkpoints.reader import CheckpointItem, read_entries
from bench.models.zoo import build_model, unwrapped
from bench.records.damage import damaged_model_files
from bench.records.run_folder import RunFolder

Weights = dict[str, Tensor]


def copy_weights(model: nn.Module) -> Weights:
    """Return a copy of the model's state on the CPU, as a checkpoint holds it."""
    state = unwrapped(model).state_dict()
    return {name: tensor.to("cpu", copy=True).contiguous() for name, tensor in state.items()}


def save_weights(weights: Weights, path: Path) -> None:
    """Write the weights as a safetensors file, atomically."""
    with atomic_write(path) as file:
        file.write(safetensors.torch.save(weights))


def model_settings(run: RunFolder) -> Model:
    """Return the run's model settings. For a user's model, they name the run's own copy of its file."""
    settings = run.spec.model
    if not is_file_reference(settings.name):
        return settings
    factory = settings.name.rpartition(":")[2]
    return settings.model_copy(update={"name": f"{run.model_file}:{factory}"})


def new_model(run: RunFolder, *, starting_weights: bool = True) -> nn.Module:
    """Return a run's network as its training begins. Without `starting_weights`, it needs no file of those."""
    if damaged := damaged_model_files(run):
        raise BadInput(f"{damaged[0]} is damaged or missing: the launch command makes it again")
    data = run.spec.data
    model = build_model(model_settings(run), data.shape, data.classes, starting_weights=starting_weights)
    if starting_weights and run.spec.starting_weights:
        load_partial(model, safetensors.torch.load_file(starting_file(run)))
    return model


def starting_file(run: RunFolder) -> Path:
    """Return the experiment's copy of its runs' initial weights. The first run to train writes it."""
    assert run.spec.starting_weights
    return run.experiment_dir / f"start-{run.spec.starting_weights.content}.safetensors"


def load_partial(model: nn.Module, weights: Weights) -> None:
    """Load some of a model's weights, and leave the rest as they are."""
    network = unwrapped(model)
    state = network.state_dict()
    state.update(weights)  # in place, since some layers need its metadata
    network.load_state_dict(state)


def trained_model(run: RunFolder, checkpoint: Checkpoint) -> nn.Module:
    """Return a run's network with the weights of a checkpoint, on the CPU and in eval mode."""
    file = run.weights_file(checkpoint)
    if not file.exists():
        again = "only its records were kept, so restore them, or move the folder away and launch the run again"
        fix = again if run.is_trained() else "finish training it"
        raise BadInput(f"{run.path} has no weights: {fix}")
    model = new_model(run, starting_weights=False)
    _load(model, _read_run_weights(file), file)
    model.eval()
    return model


def _read_run_weights(path: Path) -> list[CheckpointItem]:
    try:
        return [CheckpointItem(name, tensor) for name, tensor in safetensors.torch.load_file(path).items()]
    except safetensors.SafetensorError:
        raise BadInput(f"{path} is damaged: restore it, or let the launch command make it again") from None


def load_weights(model: nn.Module, path: Path) -> None:
    """Load a file that holds one copy of the model's weights."""
    _load(model, read_entries(path), path)


def _load(model: nn.Module, entries: Sequence[CheckpointItem], path: Path) -> None:
    network = unwrapped(model)
    copy = find_copies(network, entries)[0]
    if copy.problems:
        raise BadInput(f"{path} does not fit the model: it {'; it '.join(copy.problems)}")
    load_partial(network, copy.weights)
