"""Models as a hub publishes them: a folder with weights, `config.json` and perhaps `preprocessor_config.json`."""

import json
import re
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from bench.core.errors import BadInput, error_summary
from bench.core.parsing import validate
from bench.models.checkpoints.reference import CheckpointFile
from bench.models.libraries import has_timm_weights
from bench.models.zoo import check_library_name

CONFIG = "config.json"
PROCESSOR = "preprocessor_config.json"
WEIGHTS = ("model.safetensors", "pytorch_model.bin")  # in the order that the libraries prefer
SUFFIXES = (".pt", ".pth", ".pth.tar", ".ckpt", ".safetensors", ".bin")
TRANSFORMERS = "transformers"  # the model of a folder that this library builds


def is_hub_name(name: str, folder: Path) -> bool:
    """Return whether a name is timm:NAME or OWNER/NAME, and not a path that starts from `folder`."""
    if name.startswith(("timm:", "hf-hub:")):
        return True
    match = re.fullmatch(r"(\w[\w.-]*)/\w[\w.-]*", name)
    return bool(match and not name.lower().endswith(SUFFIXES) and not (folder / match[1]).exists())


def is_hub_folder(folder: Path) -> bool:
    return (folder / CONFIG).is_file() and any((folder / name).is_file() for name in WEIGHTS)


def weight_files(folder: Path) -> list[Path]:
    return [file for file in folder.iterdir() if file.name.lower().endswith(SUFFIXES) and file.name[0] != "."]


def weights_in(folder: Path) -> Path | None:
    """Return the folder's file of weights: the one with a hub's name for it, or else the only one."""
    files = weight_files(folder)
    usual = [folder / name for name in WEIGHTS if folder / name in files]
    return usual[0] if usual else files[0] if len(files) == 1 else None


def download(name: str) -> Path:
    """Return the folder of a hub's model in the client's cache. Only its weights and settings are fetched."""
    if name.startswith("timm:"):
        name = _repository_of(name.removeprefix("timm:"))
    if not find_spec("huggingface_hub"):
        raise BadInput(f"there is no checkpoint {name}: check the path, or for a hub's model pip install '.[timm]'")
    from huggingface_hub import snapshot_download

    for weights in WEIGHTS:
        try:
            folder = Path(snapshot_download(name.removeprefix("hf-hub:"), allow_patterns=[CONFIG, PROCESSOR, weights]))
        except Exception as error:  # each version of the client has errors of its own
            raise BadInput(
                f"there is no checkpoint {name} here, and the hub did not give it ({error_summary(error)}): "
                "check the name, or download the model elsewhere and give its folder"
            ) from None
        if (folder / weights).exists():
            return folder
    raise BadInput(f"{name} has no {' or '.join(WEIGHTS)}: download its file of weights, and give that")


def _repository_of(name: str) -> str:
    check_library_name("timm", name)
    import timm

    if not (has_timm_weights(name) and (repository := timm.get_pretrained_cfg(name).hf_hub_id)):
        raise BadInput(f"timm has no weights called {name} on its hub: see timm.list_pretrained(), or give a file")
    return repository


def checkpoint_at(path: Path, keys: dict[str, Any], prefix: str = "", name: str | None = None) -> CheckpointFile:
    """Return how to read a file of weights or a hub's folder. Its settings name the model, unless `keys` do.

    `prefix` goes before a key in an error, and `name` is what the user called a folder that was downloaded.
    """
    file = weights_in(path) if path.is_dir() else path
    if file is None:
        raise BadInput(f"{path} is not a run, and has no single file of weights such as {WEIGHTS[0]}: give one file")
    found: dict[str, Any] = {"file": file, "name": (name or path.resolve().name) if path.is_dir() else None}
    config = settings_beside(file, CONFIG)
    if isinstance(config.get("architecture"), str) and ("pretrained_cfg" in config or "input_size" in config):
        found["model"] = f"timm:{config['architecture']}"
    elif "model_type" in config and "architectures" in config:
        found["model"] = TRANSFORMERS
    return validate(CheckpointFile, found | keys, prefix)


def settings_beside(file: Path, name: str) -> dict[str, Any]:
    """Return what a JSON file beside the weights holds, or nothing if there is none that is about them."""
    path = file.parent / name
    if not path.is_file() or not (file.name in WEIGHTS or file == weights_in(file.parent)):
        return {}
    try:
        return dict(json.loads(path.read_bytes()))
    except (ValueError, TypeError, RecursionError) as error:
        raise BadInput(f"{path} is not a JSON object ({error_summary(error)}): fetch it again") from None
