"""FGSM-UAP: Pan, Li and Yao, "Adversarial Initialization with Universal Adversarial Perturbation", AAAI 2024.

This follows the official code. As there, the patterns follow the attack's gradient plus the regulariser's, and a moving
average of the weights is validated and scored. Here that average has Adam's bias correction, so that the first weights
do not dominate it in a short run.
"""

import math
from typing import Annotated

import torch
from pydantic import Field, NonNegativeFloat, PositiveInt
from torch import Tensor, nn
from torch.nn import functional

from methods import Method, Setup, Step, register, to_pixel_range
from methods.core.gradients import unit_l1
from methods.core.method import Share
from methods.core.objectives import smoothed_targets

AverageDecay = Annotated[float, Field(ge=0, lt=1)]


@register(
    "fgsm-uap",
    title="FGSM-UAP",
    source="Pan et al., AAAI 2024",
    graphs=True,
    defaults={
        "data=cifar100": {"patterns": 200},
        "data=tiny-imagenet": {"patterns": 300},
        # Not from the authors. Their average spans about 2,000 updates, four times a whole run on the digits.
        "data=digits": {"average_decay": 0.0},
    },
    search={"weight": (1, 30), "pattern_size": (0.5, 2)},
)
class FGSMUAP(Method):
    """Start each attack from one of a few universal patterns, which a small head picks from the image's features."""

    patterns: PositiveInt = 50
    pattern_size: NonNegativeFloat = 1.25
    weight: NonNegativeFloat = 10.0
    decay: NonNegativeFloat = 0.3
    head_lr: NonNegativeFloat = 0.001
    smoothing: Share = 0.4  # label smoothing for the head, the attack and the loss; at 0, the protocol's applies
    average_decay: AverageDecay = 0.9995  # of the weights' moving average; at 0, the protocol's averaging applies

    def prepare(self, setup: Setup) -> None:
        if setup.features is None:
            raise ValueError("FGSM-UAP needs a model whose logits come from a torch.nn.Linear layer")
        self.bank = setup.noise.signs(self.pattern_size * setup.eps, (self.patterns, *setup.image_shape))
        self.momentum = torch.zeros_like(self.bank)
        self.head = nn.Sequential(
            nn.Linear(setup.features, self.patterns), nn.ReLU(), nn.Linear(self.patterns, setup.classes)
        ).to(setup.device, setup.dtype)
        self.head_optimizer = torch.optim.Adam(self.head.parameters(), self.head_lr)
        if self.average_decay:
            self.average = setup.own_result()
            self.count = setup.zeros()

    def update(self, step: Step) -> None:
        noisy = to_pixel_range(step.images + step.noise.uniform(step.eps))
        chosen = self.choose_patterns(step, noisy)
        start = step.project(noisy + self.bank[chosen]).requires_grad_()
        start_logits = step.logits(start)
        targets = self.targets(step, start_logits)
        gradient = step.gradient(step.attack_loss(start_logits, targets), start)
        logits = step.logits(step.project(start.detach() + step.eps * gradient.sign()))
        step.descend(step.objective(logits, targets) + self.weight * functional.mse_loss(logits, start_logits), start)
        assert start.grad is not None
        self.move_patterns(chosen, unit_l1(gradient + start.grad), self.pattern_size * step.eps)
        if self.average_decay:
            self.move_average(step)

    def targets(self, step: Step, logits: Tensor) -> Tensor | None:
        return smoothed_targets(step.labels, logits, self.smoothing) if self.smoothing else None

    def choose_patterns(self, step: Step, images: Tensor) -> Tensor:
        """Return the index of each image's pattern, shaped (batch,), and train the head for one step."""
        scores = self.head[0](step.features(images))
        logits = self.head[1:](scores)
        self.head_optimizer.zero_grad()
        step.attack_loss(logits, self.targets(step, logits)).backward()
        self.head_optimizer.step()
        return scores.argmax(1)

    def move_patterns(self, chosen: Tensor, gradient: Tensor, size: float) -> None:
        """Step each chosen pattern by the sign of the momentum of its images' mean gradient, within `size`."""
        members = (torch.arange(self.patterns, device=chosen.device)[:, None] == chosen).to(gradient.dtype)
        counts = members.sum(1).view(-1, 1, 1, 1)
        mean = torch.tensordot(members, gradient, dims=1) / counts.clamp_min(1)
        self.momentum = torch.where(counts > 0, mean + self.decay * self.momentum, self.momentum)
        self.bank = (self.bank + size * self.momentum.sign() * (counts > 0)).clamp(-size, size)

    def move_average(self, step: Step) -> None:
        """Move the average (1 - d) / (1 - d^t) of the way to the network, after update t with decay d."""
        self.count = self.count + 1
        # With expm1, since 1 - d^t would lose most of its digits in fp32.
        log_decay = math.log(self.average_decay)
        step.blend(self.average, math.expm1(log_decay) / (log_decay * self.count).expm1())
