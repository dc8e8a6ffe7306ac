"""Finding an attack by name, running it, and checking the images that it returns."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from bench.core.errors import BadInput
from bench.core.precision import tf32
from bench.evaluation.attacks.autoattack import SCREENING, STANDARD, Ensemble
from bench.evaluation.attacks.margin import margin_search
from bench.evaluation.attacks.pgd import bim, pgd
from bench.evaluation.target import Target, cross_entropy, margin
from bench.plugins.importer import UserFunction
from bench.records.columns import pgd_budget
from bench.records.scores import AUDITED, MARGIN, Measurement
from methods.core.threat import Ball

# (target, images in [0, 1], labels, ball, seed) -> adversarial images of the same shape
Attack = Callable[[Target, Tensor, Tensor, Ball, int], Tensor]

# In L2, the rounding of every pixel adds up.
ROUNDING = {"linf": 1e-6, "l2": 1e-5}


class Attacked(NamedTuple):
    """What an attack found, after the harness has checked it."""

    images: Tensor  # the clean image, where the model gets that wrong already
    robust: Tensor  # whether the model gets each image right both clean and attacked


def foolbox_attack(linf: str, l2: str, **options: Any) -> Attack:
    """Return an attack from Foolbox, given the name of its class for each norm and that class's options."""

    def attack(target: Target, images: Tensor, labels: Tensor, ball: Ball, _seed: int) -> Tensor:
        import foolbox  # slow to import, and seldom needed

        run = getattr(foolbox.attacks, {"linf": linf, "l2": l2}[ball.norm])(**options)
        model = foolbox.PyTorchModel(target, bounds=(0, 1), device=images.device)
        raw, _, _ = run(model, images, labels, epsilons=ball.eps)
        # A minimum-norm attack succeeds only where its result is still misclassified inside the ball.
        return ball.project(raw.where(raw.isfinite(), images), images)

    return attack


# The code of each attack in COLUMNS (bench/records/columns.py).
ATTACKS: dict[str, Attack] = {
    "fgsm": foolbox_attack("LinfFastGradientAttack", "L2FastGradientAttack"),
    "mi-fgsm": foolbox_attack(
        "LinfMomentumIterativeFastGradientMethod", "L2MomentumIterativeFastGradientMethod", steps=20, rel_stepsize=0.1
    ),
    "deepfool": foolbox_attack("LinfDeepFoolAttack", "L2DeepFoolAttack"),
    # Foolbox's defaults would take up to 90,000 steps an image.
    "cw": foolbox_attack(
        "L2CarliniWagnerAttack", "L2CarliniWagnerAttack", binary_search_steps=5, steps=100, initial_const=0.01
    ),
    "square": Ensemble(["square"]),
    "apgd": Ensemble(SCREENING),
    MARGIN: margin_search,  # masking.py does the rest
    AUDITED: margin_search,  # audit.py does the rest
    "aa": Ensemble(STANDARD),
}


def find_attack(measurement: Measurement, files: Mapping[str, UserFunction]) -> Attack:
    """Return the measurement's attack. `files` has the user's own attacks, by name."""
    name = measurement.name
    if budget := pgd_budget(name):
        assert measurement.pgd_step is not None
        if name.startswith("bim"):
            return partial(bim, steps=budget[0], step=measurement.pgd_step)
        loss = margin if name.startswith("cw") else cross_entropy
        return partial(pgd, steps=budget[0], restarts=budget[1], step=measurement.pgd_step, loss=loss)
    if name in files:
        function = files[name].load()
        return lambda target, images, labels, ball, _seed: function(target, images, labels, ball.eps)
    return ATTACKS[name]


def run_attack(attack: Attack, target: Target, images: Tensor, labels: Tensor, ball: Ball, seed: int) -> Attacked:
    """Return the attacked images, and the verdict on each."""
    (found, robust), retry = _attack_once(attack, target, images, labels, ball, seed)
    if retry.any() and target.draws == 1:  # a random model disagrees even with itself
        # The attack stopped at images that fool only its faster copy of the model.
        again, _ = _attack_once(attack, target.exact(), images[retry], labels[retry], ball, seed)
        found[retry], robust[retry] = again
    return Attacked(found, robust)


def _attack_once(
    attack: Attack, target: Target, images: Tensor, labels: Tensor, ball: Ball, seed: int
) -> tuple[Attacked, Tensor]:
    """Attack once. Return the result, and which of its robust examples fooled the copy that was searched."""
    correct = target.judge(images) == labels
    if not correct.any():
        return Attacked(images, correct), correct
    torch.manual_seed(seed)
    with tf32(target.search != "fp32"):
        with torch.enable_grad():
            found = attack(target, images.clone(), labels.clone(), ball, seed)
        found = _checked(found, images, correct, ball)
        with torch.no_grad():
            fooled_copy = target(found).argmax(1) != labels
    if isinstance(attack, Ensemble):
        # AutoAttack changes only images that it has broken, perhaps so narrowly that another batch size disagrees.
        fooled_copy |= (found != images).flatten(1).any(1)
    robust = correct & (target.judge(found) == labels)
    return Attacked(found, robust), robust & fooled_copy


def _checked(found: object, images: Tensor, correct: Tensor, ball: Ball) -> Tensor:
    if not isinstance(found, Tensor) or found.shape != images.shape:
        raise BadInput("the attack must return one tensor, shaped as the images that it was given")
    found = found.detach().to(images).where(correct.view(-1, 1, 1, 1), images)
    if not found.isfinite().all():
        raise BadInput("the attack returned images that are not finite: check the model's gradients")
    if found.min() < 0 or found.max() > 1:
        raise BadInput("the attack returned pixels outside [0, 1]: clip its result")
    distance = float(ball.measure((found - images).double()).max())
    if distance > ball.eps + ROUNDING[ball.norm] * max(1, ball.eps):
        moved = "a pixel" if ball.norm == "linf" else "an image"
        raise BadInput(f"the attack moved {moved} by {distance:.6g}, beyond eps = {ball.eps:.6g}: project its result")
    return found
