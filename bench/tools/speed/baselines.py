"""Training baselines: plain loops as papers publish them, and the trainers of adversarial-robustness-toolbox.

A plain loop has fp32, eager mode, a DataLoader and `backward()` in the attack, and computes the same loss as its row
of Table 1. As in both published versions, TRADES repeats its clean forward pass in every step of the attack.
"""

import io
import warnings
from collections.abc import Callable, Iterator
from contextlib import redirect_stderr
from importlib.util import find_spec

import torch
from PIL import Image
from torch import Tensor, nn
from torch.nn.functional import cosine_similarity, cross_entropy, kl_div
from torch.utils.data import DataLoader, Dataset, RandomSampler
from torchvision import transforms

from bench.core.config import Train
from bench.data.dataset import Images
from bench.records.specs import Spec

# A batch's loss, from the model, images in [0, 1], labels, eps and the number of steps in the attack.
Loss = Callable[[nn.Module, Tensor, Tensor, float, int], Tensor]
# The toolbox has no N-FGSM. Its FGSM-RS does the same work.
TRAINERS = {"n-fgsm": "ART FGSM-RS", "trades": "ART TRADES"} if find_spec("art") else {}


def _ascent(loss: Callable[[Tensor], Tensor], images: Tensor) -> Tensor:
    """Return the sign of the loss's gradient at the images."""
    images = images.detach().requires_grad_()
    loss(images).backward()
    assert images.grad is not None
    return images.grad.sign()


def _noise(images: Tensor, radius: float) -> Tensor:
    return torch.empty_like(images).uniform_(-radius, radius)


def _projected(images: Tensor, clean: Tensor, eps: float) -> Tensor:
    return (clean + (images - clean).clamp(-eps, eps)).clamp(0, 1)


def n_fgsm(model: nn.Module, x: Tensor, y: Tensor, eps: float, _steps: int) -> Tensor:
    """Return the cross-entropy after noise of up to 2 eps and one sign step, with no projection onto the ball."""
    start = (x + _noise(x, 2 * eps)).clamp(0, 1)
    ascent = _ascent(lambda v: cross_entropy(model(v), y), start)
    adversarial = (start + eps * ascent).clamp(0, 1)
    return cross_entropy(model(adversarial), y)


def pgd_at(model: nn.Module, x: Tensor, y: Tensor, eps: float, steps: int) -> Tensor:
    """Return the cross-entropy after PGD from a random start, with steps of eps / 4."""
    adversarial = x + _noise(x, eps)
    for _ in range(steps):
        ascent = _ascent(lambda v: cross_entropy(model(v), y), adversarial)
        adversarial = _projected(adversarial + eps / 4 * ascent, x, eps)
    with torch.no_grad():
        model(adversarial)
    return cross_entropy(model(adversarial), y)


def trades(model: nn.Module, x: Tensor, y: Tensor, eps: float, steps: int) -> Tensor:
    """Return the clean cross-entropy plus 6 times the KL divergence that PGD finds."""

    def divergence(images: Tensor) -> Tensor:
        adversarial = model(images).log_softmax(1)
        with torch.set_grad_enabled(model.training):
            clean = model(x).softmax(1)
        return kl_div(adversarial, clean, reduction="batchmean")

    natural = cross_entropy(model(x), y)
    model.eval()
    adversarial = x + 0.001 * torch.randn_like(x)
    for _ in range(steps):
        ascent = _ascent(divergence, adversarial)
        adversarial = _projected(adversarial + eps / 4 * ascent, x, eps)
    model.train()
    return natural + 6 * divergence(adversarial)


def fgsm_ga(model: nn.Module, x: Tensor, y: Tensor, eps: float, _steps: int) -> Tensor:
    """Return the cross-entropy after FGSM, plus a penalty where gradients at clean and noisy images disagree."""

    def gradient(images: Tensor) -> Tensor:
        images = images.detach().requires_grad_()
        return torch.autograd.grad(cross_entropy(model(images), y), images, create_graph=True)[0].flatten(1)

    model.eval()
    ascent = _ascent(lambda v: cross_entropy(model(v), y), x)
    adversarial = _projected(x + eps * ascent, x, eps)
    model.train()
    loss = cross_entropy(model(adversarial), y)
    clean_gradient = gradient(x)
    noisy = (x + _noise(x, eps)).clamp(0, 1)
    alignment = cosine_similarity(clean_gradient, gradient(noisy)).mean()
    return loss + 0.2 * (1 - alignment)


LOSSES: dict[str, Loss] = {"n-fgsm": n_fgsm, "pgd-at": pgd_at, "trades": trades, "fgsm-ga": fgsm_ga}


class _Pictures(Dataset[tuple[Tensor, int]]):
    """A data set that treats each image as torchvision's CIFAR10 does."""

    def __init__(self, images: Images, train: Train) -> None:
        self.pixels = images.pixels.permute(0, 2, 3, 1).squeeze(3).numpy()
        self.labels = images.labels.tolist()
        augmentations = []
        if train.crop_padding:
            augmentations.append(transforms.RandomCrop(images.pixels.shape[2:], train.crop_padding))
        if train.flip:
            augmentations.append(transforms.RandomHorizontalFlip())
        self.transform = transforms.Compose([*augmentations, transforms.ToTensor()])

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        return self.transform(Image.fromarray(self.pixels[index])), self.labels[index]


def plain_step(model: nn.Module, images: Images, spec: Spec, device: torch.device) -> Callable[[], None]:
    """Return a function that trains `model` on one random batch, with the plain loop of the spec's method."""
    train = spec.recipe.train
    on_gpu = device.type == "cuda"
    endless = RandomSampler(range(len(images)), replacement=True, num_samples=2**31)
    loader = DataLoader(
        _Pictures(images, train),
        train.batch_size,
        sampler=endless,
        num_workers=2 if on_gpu else 0,
        pin_memory=on_gpu,
    )
    batches: Iterator[tuple[Tensor, Tensor]] = iter(loader)
    optimizer = torch.optim.SGD(
        model.to(device).parameters(), train.lr, train.momentum, weight_decay=train.weight_decay
    )

    loss = LOSSES[spec.row.method]
    eps = spec.shared.threat.eps
    steps = spec.row.steps

    def step() -> None:
        x, y = next(batches)
        model.train()
        value = loss(model, x.to(device), y.to(device), eps, steps)
        optimizer.zero_grad()
        value.backward()
        optimizer.step()
        value.item()  # such loops log the loss of every step

    return step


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
