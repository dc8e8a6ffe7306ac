"""The other attacks of the TRADES paper's white-box table, from Foolbox. Images are in [0, 1]."""

import foolbox
from foolbox import attacks
from torch import Tensor

from bench.scoring.target import Target
from methods.core.threat import project

# Foolbox's default for Carlini-Wagner is up to 90,000 steps an image.
CW_STEPS = 100
CW_SEARCH_STEPS = 5
CW_FIRST_CONSTANT = 0.01
MI_FGSM_STEPS = 20


def foolbox_attack(target: Target, images: Tensor, labels: Tensor, eps: float, _seed: int, *, name: str) -> Tensor:
    """Return the adversarial images of the named attack, projected to within `eps` of `images`."""
    attack = {
        "fgsm": attacks.LinfFastGradientAttack(),
        "mi-fgsm": attacks.LinfMomentumIterativeFastGradientMethod(steps=MI_FGSM_STEPS, rel_stepsize=2 / MI_FGSM_STEPS),
        "deepfool": attacks.LinfDeepFoolAttack(),
        "cw": attacks.L2CarliniWagnerAttack(CW_SEARCH_STEPS, CW_STEPS, initial_const=CW_FIRST_CONSTANT),
    }[name]
    model = foolbox.PyTorchModel(target, bounds=(0, 1), device=images.device)
    raw, _, _ = attack(model, images, labels, epsilons=eps)
    # A minimum-norm attack succeeds only where its result is still misclassified inside the ball.
    return project(raw.where(raw.isfinite(), images), images, eps)
