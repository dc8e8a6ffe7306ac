"""Weights on disk. Loading never unpickles code."""

import pickle
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn

from bench.common.errors import BadInput, summary
from bench.common.files import replacing
from bench.models.zoo import build_model, unwrapped
from bench.schema.settings import Checkpoint, Model
from bench.store.damage import damaged_model_files
from bench.store.runs import RunFolder
from bench.usercode.references import names_file

USUAL_KEYS = ("state_dict", "model_state_dict", "model", "net")
WRAPPER_PREFIXES = ("module.", "_orig_mod.")
# The TRADES code builds this block of its WideResNet and never runs it.
UNUSED_PREFIX = "sub_block1."

Weights = dict[str, Tensor]


def copy_weights(model: nn.Module) -> Weights:
    """Return a copy of the model's state on the CPU, as a checkpoint holds it."""
    state = unwrapped(model).state_dict()
    return {name: tensor.to("cpu", copy=True).contiguous() for name, tensor in state.items()}


def save_weights(weights: Weights, path: Path) -> None:
    """Write the weights as a safetensors file, wholly or not at all."""
    with replacing(path) as file:
        file.write(safetensors.torch.save(weights))


def model_settings(run: RunFolder) -> Model:
    """Return the run's model settings. For a user's model, they name the run's own copy of its file."""
    settings = run.spec.shared.model
    if not names_file(settings.name):
        return settings
    factory = settings.name.rpartition(":")[2]
    return settings.model_copy(update={"name": f"{run.model_file}:{factory}"})


def new_model(run: RunFolder) -> nn.Module:
    """Return a run's network, with fresh weights."""
    if damaged := damaged_model_files(run):
        raise BadInput(f"{damaged[0]} is damaged or missing: the launch command makes it again")
    return build_model(model_settings(run), run.spec.data.shape, run.spec.data.classes)


def trained_model(run: RunFolder, checkpoint: Checkpoint) -> nn.Module:
    """Return a run's network with the weights of a checkpoint, on the CPU and in eval mode."""
    file = run.weights_file(checkpoint)
    if not file.exists():
        fix = "only its records were kept, so train it again elsewhere" if run.is_trained() else "finish training it"
        raise BadInput(f"{run.path} has no weights: {fix}")
    model = new_model(run)
    _load(model, _read_own(file), file)
    return model.eval()


def _read_own(path: Path) -> Weights:
    try:
        return safetensors.torch.load_file(path)
    except safetensors.SafetensorError:
        raise BadInput(f"{path} is damaged: restore it, or let the launch command make it again") from None


def load_weights(model: nn.Module, path: Path) -> None:
    """Load a file of weights from anywhere. That is strict, once the usual wrappings are off."""
    _load(model, _read(path), path)


def _load(model: nn.Module, weights: Mapping[str, Tensor], path: Path) -> None:
    network = unwrapped(model)
    wanted = network.state_dict()
    names = {_bare(name): name for name in wanted}
    found = {_bare(name): tensor for name, tensor in weights.items()}
    found = {name: tensor for name, tensor in found.items() if name in names or not name.startswith(UNUSED_PREFIX)}
    # Old checkpoints lack this counter, which evaluation never reads.
    found = {bare: wanted[name] for bare, name in names.items() if name.endswith("num_batches_tracked")} | found
    problems = {
        "lacks": [name for name in names if name not in found],
        "has the extra": [name for name in found if name not in names],
        "has another shape for": [
            f"{name} ({list(tensor.shape)}, not {list(wanted[names[name]].shape)})"
            for name, tensor in found.items()
            if name in names and tensor.shape != wanted[names[name]].shape
        ],
    }
    if said := [f"{problem} {_some(culprits)}" for problem, culprits in problems.items() if culprits]:
        raise BadInput(f"{path} does not fit the model: it {'; it '.join(said)}. Check --model and --dataset.")
    network.load_state_dict({names[name]: tensor for name, tensor in found.items()})


def _read(path: Path) -> Mapping[str, Tensor]:
    if not path.is_file():
        raise BadInput(f"there is no checkpoint {path}: check the path")
    try:
        if path.suffix.lower() == ".safetensors":
            return safetensors.torch.load_file(path)
        content: Any = torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError:
        raise BadInput(
            f"{path} is not a file of plain weights, and pickled code is never run: "
            "save it with torch.save(model.state_dict(), FILE)"
        ) from None
    except Exception as error:
        raise BadInput(f"{path} is truncated or not a checkpoint ({summary(error)}): fetch it again") from None
    if isinstance(content, list) and len(content) == 1:
        content = content[0]
    if isinstance(content, Mapping):
        for state in (*(content.get(key) for key in USUAL_KEYS), content):
            if isinstance(state, Mapping) and state and all(isinstance(value, Tensor) for value in state.values()):
                return state
    raise BadInput(f"{path} holds no state dict, bare or under {', '.join(USUAL_KEYS)}: save the weights alone")


def _bare(name: str) -> str:
    while name.startswith(WRAPPER_PREFIXES):
        name = name.partition(".")[2]
    return name


def _some(names: list[str]) -> str:
    return ", ".join(names[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")
