"""Where `bench.evaluate` keeps finished work, so that the same command goes on from there."""

import hashlib
import os
from pathlib import Path
from tempfile import TemporaryFile

import torch

from bench.core.cli import say
from bench.core.device import default_device, deterministic_kernels, device_name
from bench.core.hashing import digest
from bench.core.precision import tf32
from bench.core.seeding import fork_all_rngs, seed_globals
from bench.evaluation.external.loaded_model import LoadedModel
from bench.evaluation.target import Target
from bench.records.versions import versions

WITNESSES = 8  # test images on which a model's behaviour is hashed


def work_folder(subject: LoadedModel, root: Path | None) -> Path | None:
    """Return the subject's own folder under `root` or the user's cache, or None if it cannot be written."""
    if root is None:
        cache = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
        root = Path(cache) / "fatbench"
    folder = root / _identity(subject)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        TemporaryFile(dir=folder).close()
    except OSError as error:
        say(f"warning: {root} cannot be written ({error.strerror}), so this cannot be resumed. Choose another --work.")
        return None
    if any(folder.iterdir()):
        say(f"Finished work is taken from {folder}")
    return folder


def _identity(subject: LoadedModel) -> str:
    """Return a hash of all that scores depend on. Logits and gradients on a few images stand for the model's code."""
    device = default_device()
    images, labels = subject.dataset.test[:WITNESSES].floats(device)
    with fork_all_rngs(uses_gpu=True), deterministic_kernels(), tf32(False):
        seed_globals(0)  # the model may be random
        target = Target(subject.model, images, has_gradient=not subject.traits.without_gradient).exact()
        behaviour = [target(images), target.loss_gradient(images, labels)]
    content = hashlib.sha256()
    for tensor in (*subject.model.parameters(), *subject.model.buffers(), *behaviour):
        content.update(tensor.detach().to("cpu", torch.float64).numpy().tobytes())
    software = versions("score", "torch", "pyautoattack", "foolbox")
    return digest([content.hexdigest(), subject.dataset.facts.fingerprint, device_name(device), software], 16)
