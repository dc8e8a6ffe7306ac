"""FGSM-UAP: Pan, Li and Yao, "Adversarial Initialization with Universal Adversarial Perturbation", AAAI 2024.

Table 1's version has no label smoothing or weight averaging, and 50 patterns on every data set. As in the official
code, the patterns follow the attack's gradient plus the regulariser's.
"""

import torch
from pydantic import NonNegativeFloat, PositiveInt
from torch import Tensor, nn
from torch.nn import functional

from methods import Method, Setup, Step, register, to_pixel_range
from methods.core.gradients import unit_l1


@register("fgsm-uap", title="FGSM-UAP", source="Pan et al., AAAI 2024", graphs=True)
class FGSMUAP(Method):
    """Start each attack from one of a few universal patterns, which a small head picks from the image's features."""

    patterns: PositiveInt = 50
    pattern_size: NonNegativeFloat = 1.25
    weight: NonNegativeFloat = 10.0
    decay: NonNegativeFloat = 0.3
    head_lr: NonNegativeFloat = 0.001

    def prepare(self, setup: Setup) -> None:
        if setup.features is None:
            raise ValueError("FGSM-UAP needs a model whose logits come from a torch.nn.Linear layer")
        self.bank = setup.noise.signs(self.pattern_size * setup.eps, (self.patterns, *setup.image_shape))
        self.momentum = torch.zeros_like(self.bank)
        self.head = nn.Sequential(
            nn.Linear(setup.features, self.patterns), nn.ReLU(), nn.Linear(self.patterns, setup.classes)
        ).to(setup.device, setup.dtype)
        self.head_optimizer = torch.optim.Adam(self.head.parameters(), self.head_lr)

    def update(self, step: Step) -> None:
        noisy = to_pixel_range(step.images + step.noise.uniform(step.eps))
        chosen = self.choose_patterns(step, noisy)
        start = step.project(noisy + self.bank[chosen]).requires_grad_()
        start_logits = step.logits(start)
        gradient = step.gradient(step.attack_loss(start_logits), start)
        logits = step.logits(step.project(start.detach() + step.eps * gradient.sign()))
        step.descend(step.objective(logits) + self.weight * functional.mse_loss(logits, start_logits), start)
        assert start.grad is not None
        self.move_patterns(chosen, unit_l1(gradient + start.grad), self.pattern_size * step.eps)

    def choose_patterns(self, step: Step, images: Tensor) -> Tensor:
        """Return the index of each image's pattern, shaped (batch,), and train the head for one step."""
        scores = self.head[0](step.features(images))
        self.head_optimizer.zero_grad()
        step.attack_loss(self.head[1:](scores)).backward()
        self.head_optimizer.step()
        return scores.argmax(1)

    def move_patterns(self, chosen: Tensor, gradient: Tensor, size: float) -> None:
        """Step each chosen pattern by the sign of the momentum of its images' mean gradient, within `size`."""
        members = (torch.arange(self.patterns, device=chosen.device)[:, None] == chosen).to(gradient.dtype)
        counts = members.sum(1).view(-1, 1, 1, 1)
        mean = torch.tensordot(members, gradient, dims=1) / counts.clamp_min(1)
        self.momentum = torch.where(counts > 0, mean + self.decay * self.momentum, self.momentum)
        self.bank = (self.bank + size * self.momentum.sign() * (counts > 0)).clamp(-size, size)
