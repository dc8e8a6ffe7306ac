"""The rivals at scoring. Baseline (c) is stock Foolbox and pyautoattack on the unmodified model."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import foolbox
import torch
from pyautoattack import AutoAttack
from torch import Tensor, nn

from bench.models.execution import tf32
from bench.schema.columns import USUAL_PGD_STEP
from bench.scoring.attacks import Attack, survivors
from bench.scoring.autoattack import STANDARD, Ensemble, collecting_warnings
from bench.scoring.pgd import pgd
from bench.scoring.target import Search, Target
from bench.system.hardware import Precision, fixed_kernels, has_fast_bf16
from bench.timing.contest import Rival


@dataclass(frozen=True)
class Budget:
    pgd_steps: int
    restarts: int
    iterations: int  # of APGD and FAB
    targets: int
    queries: int  # of Square

    def applied(self, ensemble: AutoAttack) -> AutoAttack:
        ensemble.apgd.n_iter = ensemble.apgd_targeted.n_iter = ensemble.fab.n_iter = self.iterations
        ensemble.apgd_targeted.n_target_classes = ensemble.fab.n_target_classes = self.targets
        ensemble.square.n_queries = self.queries
        return ensemble


FULL = Budget(pgd_steps=50, restarts=10, iterations=100, targets=9, queries=5000)
# About the same mix of forward and backward passes.
CUT = Budget(pgd_steps=8, restarts=3, iterations=5, targets=2, queries=50)


def scoring_rivals(model: nn.Module, images: Tensor, labels: Tensor, eps: float, budget: Budget) -> list[Rival]:
    model = model.to(images.device).eval()

    def stock_pgd(x: Tensor, y: Tensor) -> int:
        attack = foolbox.attacks.LinfPGD(rel_stepsize=USUAL_PGD_STEP, steps=budget.pgd_steps).repeat(budget.restarts)
        _, found, _ = attack(foolbox.PyTorchModel(model, (0, 1), x.device), x, y, epsilons=eps)
        return _standing(model, x, found, y)

    def stock_aa(x: Tensor, y: Tensor) -> int:
        ensemble = budget.applied(AutoAttack(model, norm="Linf", eps=eps, seed=0, version="standard", device=x.device))
        return _standing(model, x, ensemble.run_standard_evaluation(x, y, batch_size=len(x))[0], y)

    def ours(attack: Attack, search: Search) -> Callable[[Tensor, Tensor], int]:
        target = Target(model, images, search)
        return lambda x, y: int(survivors(attack, target, x, y, eps, 0).sum())

    def rival(work: str, name: str, score: Callable[[Tensor, Tensor], int], search: Search = "fp32") -> Rival:
        def turn(size: int) -> int:
            with fixed_kernels(), collecting_warnings():
                return score(images[:size], labels[:size])

        precision: Precision = "bf16" if search == "fast" else "fp32"
        return Rival(work, name, partial(turn, len(images)), precision=precision, warm_up=partial(turn, 2))

    our_pgd = partial(pgd, steps=budget.pgd_steps, restarts=budget.restarts, step=USUAL_PGD_STEP)
    searches: list[Search] = ["fp32"]
    searches += ["tf32"] if images.is_cuda else []
    searches += ["fast"] if has_fast_bf16(images.device) else []
    contests: list[tuple[str, str, Callable[[Tensor, Tensor], int], Attack]] = [
        (f"PGD{budget.pgd_steps}-{budget.restarts}", "stock Foolbox", stock_pgd, our_pgd),
        (
            "AA" if budget == FULL else "AutoAttack, cut",
            "stock pyautoattack",
            stock_aa,
            Ensemble(STANDARD, budget.applied),
        ),
    ]
    rivals = []
    for work, name, stock, attack in contests:
        rivals += [rival(work, name, stock), *(rival(work, f"fatbench {s}", ours(attack, s), s) for s in searches)]
    return rivals


@torch.no_grad()
@tf32(False)
def _standing(model: nn.Module, clean: Tensor, found: Tensor, labels: Tensor) -> int:
    return int(((model(clean).argmax(1) == labels) & (model(found).argmax(1) == labels)).sum())
