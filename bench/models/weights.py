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
from bench.common.usercode import names_file
from bench.models.zoo import build_model, unwrapped
from bench.schema.settings import Checkpoint, Model
from bench.store.runs import RunFolder

USUAL_KEYS = ("state_dict", "model_state_dict", "model", "net")
WRAPPER_PREFIXES = ("module.", "_orig_mod.")
# The TRADES code builds this block of its WideResNet and never runs it.
UNUSED_PREFIX = "sub_block1."

Weights = dict[str, Tensor]


def copy_weights(model: nn.Module) -> Weights:
    state = unwrapped(model).state_dict()
    return {name: tensor.to("cpu", copy=True).contiguous() for name, tensor in state.items()}


def save_weights(weights: Weights, path: Path) -> None:
    with replacing(path) as file:
        file.write(safetensors.torch.save(weights))


def model_settings(run: RunFolder) -> Model:
    """With the run's own copy of a user's model file."""
    settings = run.spec.shared.model
    if not names_file(settings.name):
        return settings
    return settings.model_copy(update={"name": f"{run.model_file}:{settings.name.rpartition(':')[2]}"})


def new_model(run: RunFolder) -> nn.Module:
    """A run's network, with fresh weights."""
    return build_model(model_settings(run), run.spec.data.shape, run.spec.data.classes)


def trained_model(run: RunFolder, checkpoint: Checkpoint) -> nn.Module:
    """On the CPU, in eval mode."""
    if not run.weights_file(checkpoint).exists():
        fix = "only its records were kept, so train it again elsewhere" if run.is_trained() else "finish training it"
        raise BadInput(f"{run.path} has no weights: {fix}")
    model = new_model(run)
    load_weights(model, run.weights_file(checkpoint))
    return model.eval()


def load_weights(model: nn.Module, path: Path) -> None:
    """Strictly, once the usual wrappings are off."""
    network = unwrapped(model)
    wanted = network.state_dict()
    names = {_bare(name): name for name in wanted}
    found = {_bare(name): tensor for name, tensor in _read(path).items()}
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
