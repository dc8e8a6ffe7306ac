"""Separate random streams from one seed, so that all rows share initial weights, data order and augmentation."""

import random
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from bench.core.hashing import short_hash
from methods.core.noise import RandomSource, Shape


def stream_seed(*names: str | int) -> int:
    """Return a 32-bit seed for the stream that `names` identify, such as ("data", seed, epoch)."""
    return int(short_hash(names, 8), 16)


@dataclass(frozen=True)
class NoiseSource:
    generator: torch.Generator
    device: torch.device

    @classmethod
    def seeded(cls, seed: int, device: torch.device) -> "NoiseSource":
        return cls(torch.Generator(device).manual_seed(stream_seed("noise", seed)), device)

    def rand(self, shape: Shape) -> Tensor:
        return torch.rand(tuple(shape), generator=self.generator, device=self.device)

    def randn(self, shape: Shape) -> Tensor:
        return torch.randn(tuple(shape), generator=self.generator, device=self.device)


def generator_states(noise: RandomSource) -> dict[str, Any]:
    """Return the states of the global generators and of the method's noise, for `restore_generators`."""
    assert isinstance(noise, NoiseSource)
    algorithm, keys, *rest = np.random.get_state()
    return {
        "python": random.getstate(),
        "numpy": (algorithm, np.asarray(keys).tolist(), *rest),
        "torch": torch.get_rng_state(),
        "cuda": torch.cuda.get_rng_state(noise.device) if noise.device.type == "cuda" else None,
        "noise": noise.generator.get_state(),
    }


def restore_generators(states: dict[str, Any], noise: RandomSource) -> None:
    """Restore the states from `generator_states`, which may have been saved on another kind of device."""
    assert isinstance(noise, NoiseSource)
    random.setstate(states["python"])
    np.random.set_state(states["numpy"])
    torch.set_rng_state(states["torch"])
    on_cuda = noise.device.type == "cuda"
    if on_cuda != (states["cuda"] is not None):
        # CPU and CUDA generators are different algorithms: a run that changes device gets a new stream.
        noise.generator.manual_seed(stream_seed(*states["noise"].tolist()))
        return
    noise.generator.set_state(states["noise"])
    if on_cuda:
        torch.cuda.set_rng_state(states["cuda"], noise.device)
