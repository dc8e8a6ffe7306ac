"""The other attacks of the TRADES paper's white-box table, from Foolbox. Images are in [0, 1]."""

import foolbox
from foolbox import attacks
from torch import Tensor

from bench.evaluation.target import Target
from methods.core.threat import Ball

# Foolbox's default for Carlini-Wagner is up to 90,000 steps an image.
CW_STEPS = 100
CW_SEARCH_STEPS = 5
CW_FIRST_CONSTANT = 0.01
MI_FGSM_STEPS = 20
FAST_GRADIENT = {"linf": attacks.LinfFastGradientAttack, "l2": attacks.L2FastGradientAttack}
MOMENTUM = {
    "linf": attacks.LinfMomentumIterativeFastGradientMethod,
    "l2": attacks.L2MomentumIterativeFastGradientMethod,
}
DEEPFOOL = {"linf": attacks.LinfDeepFoolAttack, "l2": attacks.L2DeepFoolAttack}


def foolbox_attack(target: Target, images: Tensor, labels: Tensor, ball: Ball, _seed: int, *, name: str) -> Tensor:
    """Return the adversarial images of the named attack, in its form for the ball's norm, projected onto the ball."""
    attack = {
        "fgsm": FAST_GRADIENT[ball.norm](),
        "mi-fgsm": MOMENTUM[ball.norm](steps=MI_FGSM_STEPS, rel_stepsize=2 / MI_FGSM_STEPS),
        "deepfool": DEEPFOOL[ball.norm](),
        "cw": attacks.L2CarliniWagnerAttack(CW_SEARCH_STEPS, CW_STEPS, initial_const=CW_FIRST_CONSTANT),
    }[name]
    model = foolbox.PyTorchModel(target, bounds=(0, 1), device=images.device)
    raw, _, _ = attack(model, images, labels, epsilons=ball.eps)
    # A minimum-norm attack succeeds only where its result is still misclassified inside the ball.
    return ball.project(raw.where(raw.isfinite(), images), images)
