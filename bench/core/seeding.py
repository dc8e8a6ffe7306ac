"""The global random generators of Python, NumPy and torch."""

import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch


def seed_globals(seed: int) -> None:
    """Seed the generators that initialisation, dropout and some plug-ins draw from."""
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)


@contextmanager
def fork_all_rngs(*, uses_gpu: bool = False) -> Iterator[None]:
    """Restore the generators afterwards. Those of GPUs are skipped if that would initialise CUDA needlessly."""
    python_state = random.getstate()
    numpy_state = np.random.get_state()
    with_gpus = torch.cuda.is_initialized() or (uses_gpu and torch.cuda.is_available())
    try:
        with torch.random.fork_rng(range(torch.cuda.device_count()) if with_gpus else []):
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
