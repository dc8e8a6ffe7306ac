"""A library's published weights. They are fetched once into a file of their own, and then read as any other file."""

import sys
from contextlib import redirect_stdout
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from bench.core.cli import print_stderr
from bench.core.errors import BadInput, error_summary
from bench.core.failures import raise_if_device_failure
from bench.models.libraries import has_timm_weights, timm_sizing
from bench.models.weights import Weights, save_weights
from bench.models.zoo import LIBRARIES, check_library_name
from bench.records.specs import slug

FOLDER = ".pretrained"  # among the results, which every worker can reach
# With their published weights, these two rescale their input to [-1, 1], and have heads that only training uses.
INCEPTIONS = ("googlenet", "inception_v3")

Statistics = tuple[float, ...]


@dataclass(frozen=True)
class Pretrained:
    model: str  # as `model.name` has it
    size: tuple[int, int]  # of the images, to which a transformer's position embeddings are resampled
    path: Path

    @classmethod
    def find(cls, model: str, size: tuple[int, int], results: Path) -> "Pretrained":
        """Return where a model's published weights are kept, or raise BadInput if it has none."""
        library, _, name = model.partition(":")
        if library not in LIBRARIES:
            raise BadInput(
                f"model.weights=pretrained is for timm:NAME and torchvision:NAME, not {model}: give a file instead"
            )
        check_library_name(library, name)
        if library == "timm" and not has_timm_weights(name):
            raise BadInput(f"timm has no pretrained weights called {name}: see timm.list_pretrained(), or give a file")
        return cls(model, size, results / FOLDER / f"{slug(model)}-{size[1]}x{size[0]}.safetensors")

    @property
    def name(self) -> str:
        return f"the pretrained {self.model}"

    @property
    def is_present(self) -> bool:
        return self.path.exists()

    def fetch(self) -> None:
        """Download the weights through their library, unless they are there. Their standardisation goes with them."""
        if self.is_present:
            return
        print_stderr(f"Downloading {self.name} to {self.path.parent}")
        library, _, name = self.model.partition(":")
        download = _from_timm if library == "timm" else _from_torchvision
        try:
            with redirect_stdout(sys.stderr):
                weights, mean, std = download(name, self.size)
        except Exception as error:  # each library, and each version of its client, has errors of its own
            raise_if_device_failure(error)
            raise BadInput(
                f"{self.name} could not be downloaded ({error_summary(error)}). Launch once with --fetch where there "
                "is a network, or give model.weights a file, with its model.mean and model.std."
            ) from None
        own = {key: tensor.clone(memory_format=torch.contiguous_format) for key, tensor in weights.items()}
        save_weights(own | {"mean": _exact(mean), "std": _exact(std)}, self.path)


def _exact(values: Statistics) -> Tensor:
    return torch.tensor(values, dtype=torch.float64)


def _from_timm(name: str, size: tuple[int, int]) -> tuple[Weights, Statistics, Statistics]:
    import timm
    from huggingface_hub import hf_hub_download

    # timm 1.0.9, which RobustBench pins, cannot download through huggingface_hub 2, so it is handed the file.
    published = timm.models.get_pretrained_cfg(name)
    source = {}
    if published and published.hf_hub_id:
        file = hf_hub_download(published.hf_hub_id, published.hf_hub_filename or "model.safetensors")
        source = {"file": file, "custom_load": False}
    model = timm.create_model(name, pretrained=True, pretrained_cfg_overlay=source, **timm_sizing(name, *size))
    return model.state_dict(), model.pretrained_cfg["mean"], model.pretrained_cfg["std"]


def _from_torchvision(name: str, size: tuple[int, int]) -> tuple[Weights, Statistics, Statistics]:
    from torchvision import models

    published = models.get_model_weights(name).DEFAULT
    model = models.get_model(name, weights=published)
    weights = model.state_dict()
    if name in INCEPTIONS:
        return (
            {key: tensor for key, tensor in weights.items() if not key.lower().startswith("aux")},
            (0.5,) * 3,
            (0.5,) * 3,
        )
    if name.startswith("vit_"):
        weights = models.vision_transformer.interpolate_embeddings(size[0], model.patch_size, weights)
    preparation = published.transforms()
    return weights, preparation.mean, preparation.std
