"""Baseline (b): the FGSM-RS and TRADES trainers of adversarial-robustness-toolbox."""

import io
import warnings
from collections.abc import Callable
from contextlib import redirect_stderr
from importlib.util import find_spec

import torch
from torch import nn

from bench.data.dataset import Images
from bench.records.specs import Spec

# The toolbox has no N-FGSM. Its FGSM-RS does the same work.
TRAINERS = {"n-fgsm": "ART FGSM-RS", "trades": "ART TRADES"} if find_spec("art") else {}


def toolbox_steps(model: nn.Module, images: Images, spec: Spec, device: torch.device) -> Callable[[], None]:
    """Return a function that trains `model` with the toolbox for one pass over `images`, with no augmentation."""
    with warnings.catch_warnings(action="ignore"):
        from art.attacks.evasion import ProjectedGradientDescent
        from art.defences.trainer import AdversarialTrainerFBFPyTorch, AdversarialTrainerTRADESPyTorch
        from art.estimators.classification import PyTorchClassifier

    train = spec.recipe.train
    eps = spec.shared.threat.eps
    classes = spec.data.classes
    pixels, labels = images.floats(torch.device("cpu"))
    classifier = PyTorchClassifier(
        _Opaque(model),
        nn.CrossEntropyLoss(),
        input_shape=tuple(pixels.shape[1:]),
        nb_classes=classes,
        optimizer=torch.optim.SGD(model.parameters(), train.lr, train.momentum, weight_decay=train.weight_decay),
        clip_values=(0, 1),
        device_type="gpu" if device.type == "cuda" else "cpu",
    )
    trainer = AdversarialTrainerFBFPyTorch(classifier, eps=eps)
    if spec.row.method == "trades":
        attack = ProjectedGradientDescent(
            classifier, eps=eps, eps_step=eps / 4, max_iter=spec.row.steps, batch_size=train.batch_size, verbose=False
        )
        trainer = AdversarialTrainerTRADESPyTorch(classifier, attack, beta=6.0)
    x = pixels.numpy()
    y = nn.functional.one_hot(labels, classes).float().numpy()

    def fit() -> None:
        with redirect_stderr(io.StringIO()):  # its progress bar
            trainer.fit(x, y, batch_size=train.batch_size, nb_epochs=1)

    return fit


class _Opaque(nn.Module):
    """A wrapper that hides a model's layers. The toolbox takes a bare Sequential apart, and then fails."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        return self.model(images)
