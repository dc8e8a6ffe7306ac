"""The scoring benchmark. The baselines are stock Foolbox and pyautoattack, on the unmodified model."""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import foolbox
import torch
from pyautoattack import AutoAttack
from torch import Tensor, nn

from bench.core.config import LAYOUTS, Execution, Layout, Search
from bench.core.device import deterministic_kernels
from bench.core.precision import has_fast_bf16, has_tf32, tf32
from bench.core.worker_context import WorkerContext
from bench.data.dataset import Images
from bench.evaluation.attacks.audit import MIN_SAMPLED, SAMPLED_SHARE
from bench.evaluation.attacks.autoattack import FULL, Budget, collecting_warnings
from bench.evaluation.scorer import Scorer
from bench.evaluation.shards import final_score
from bench.records.columns import DEFAULT_PGD_STEP
from bench.records.run_folder import RunFolder
from bench.records.scores import AUDITED, MARGIN, Measurement
from bench.tools.speed.benchmark import Case

Attacker = Callable[[Images], int]  # returns how many images stay robust

SHARD = 1000


@dataclass(frozen=True)
class AttackBudgets:
    """How hard the timed attacks try."""

    pgd_steps: int
    restarts: int
    autoattack: Budget


STANDARD = AttackBudgets(pgd_steps=50, restarts=10, autoattack=FULL)
# About the same mix of forward and backward passes.
REDUCED = AttackBudgets(pgd_steps=8, restarts=3, autoattack=Budget(iterations=5, targets=2, queries=50))


@dataclass(frozen=True)
class AttackSetup:
    """What all cases attack, and how hard."""

    model: nn.Module
    images: Images
    eps: float
    device: torch.device
    budgets: AttackBudgets


def scoring_cases(setup: AttackSetup, benchmarks: Collection[str]) -> list[Case]:
    """Return the cases in the `benchmarks`, "pgd" and "aa"."""
    setup.model.to(setup.device).eval()
    searches: list[Search] = ["fp32"]
    if has_tf32(setup.device):
        searches.append("tf32")
    if has_fast_bf16(setup.device):
        searches.append("fast")
    # Torch's default lets cuDNN round to TF32, and the stock libraries leave it so.
    stock: Search = "tf32" if has_tf32(setup.device) else "fp32"

    def ours(work: str, attack: str, search: Search, layout: Layout = "auto") -> Case:
        name = f"fatbench {search}"
        if layout != "auto":
            name += f", {layout} layout"
        if attack in (AUDITED, MARGIN):
            name += f", {attack}"
        return _attack_case(setup, work, name, partial(_ours, setup, attack, search, layout), search)

    cases = []
    if "pgd" in benchmarks:
        pgd = f"pgd{setup.budgets.pgd_steps}-{setup.budgets.restarts}"
        cases.append(_attack_case(setup, pgd.upper(), f"stock Foolbox {stock}", partial(_stock_pgd, setup), stock))
        cases += [ours(pgd.upper(), pgd, search, layout) for search in searches for layout in ("auto", *LAYOUTS)]
    if "aa" in benchmarks:
        work = "AA" if setup.budgets == STANDARD else "AutoAttack, cut"
        cases.append(_attack_case(setup, work, f"stock pyautoattack {stock}", partial(_stock_autoattack, setup), stock))
        cases += [ours(work, "aa", search) for search in searches if search in (stock, "fast")]
        if len(setup.images) * SAMPLED_SHARE >= MIN_SAMPLED:
            cases += [ours(work, AUDITED, stock), ours(work, MARGIN, stock)]
    return cases


def _attack_case(setup: AttackSetup, work: str, name: str, attacker: Attacker, search: Search) -> Case:
    def turn(size: int) -> int:
        with deterministic_kernels(), collecting_warnings():
            return attacker(setup.images[:size])

    precision = "bf16" if search == "fast" else search
    return Case(work, name, partial(turn, len(setup.images)), precision=precision, warm_up=partial(turn, 2))


def _ours(setup: AttackSetup, attack: str, search: Search, layout: Layout, images: Images) -> int:
    """Return how many images stay robust.

    It does all that a run's scoring does, with the check of the search's precision and the saving of stages.
    """
    measurement = Measurement(
        name=attack, eps=setup.eps, size=len(images), shard=SHARD, pgd_step=DEFAULT_PGD_STEP, search=search
    )
    worker = WorkerContext(setup.device, torch.get_num_threads(), execution=Execution(search_layout=layout))
    with TemporaryDirectory() as folder:
        options: dict[str, Any] = {"budget": setup.budgets.autoattack, "tries_search": setup.budgets == STANDARD}
        scorer = Scorer(setup.model, images, RunFolder(Path(folder)), worker, **options)
        score = final_score(scorer, measurement, scorer.all_shards(measurement))
    return score.robust.count("1")


def _stock_pgd(setup: AttackSetup, images: Images) -> int:
    pixels, labels = images.floats(setup.device)
    attack = foolbox.attacks.LinfPGD(rel_stepsize=DEFAULT_PGD_STEP, steps=setup.budgets.pgd_steps)
    model = foolbox.PyTorchModel(setup.model, (0, 1), setup.device)
    restarted = attack.repeat(setup.budgets.restarts)
    _, found, _ = restarted(model, pixels, labels, epsilons=setup.eps)
    return _count_robust(setup.model, pixels, found, labels)


def _stock_autoattack(setup: AttackSetup, images: Images) -> int:
    pixels, labels = images.floats(setup.device)
    ensemble = AutoAttack(setup.model, norm="Linf", eps=setup.eps, seed=0, version="standard", device=setup.device)
    setup.budgets.autoattack.apply(ensemble, classes=setup.model(pixels[:1]).shape[1])
    found, _ = ensemble.run_standard_evaluation(pixels, labels, batch_size=SHARD)
    return _count_robust(setup.model, pixels, found, labels)


@torch.no_grad()
@tf32(False)
def _count_robust(model: nn.Module, clean: Tensor, found: Tensor, labels: Tensor) -> int:
    """Return how many images are classified correctly both when clean and after the attack."""
    right_when_clean = model(clean).argmax(1) == labels
    right_when_attacked = model(found).argmax(1) == labels
    return int((right_when_clean & right_when_attacked).sum())
