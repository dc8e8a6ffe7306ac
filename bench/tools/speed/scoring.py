"""The rivals at scoring. The baselines are stock Foolbox and pyautoattack, on the unmodified model."""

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
from bench.evaluation.attacks.audit import MIN_SAMPLED, SAMPLED_SHARE, audited
from bench.evaluation.attacks.autoattack import FULL, Budget, collecting_warnings
from bench.evaluation.measure import joined
from bench.evaluation.scorer import Scorer
from bench.records.columns import DEFAULT_PGD_STEP
from bench.records.run_folder import RunFolder
from bench.records.scores import AUDITED, Measurement
from bench.tools.speed.benchmark import Case

Attacker = Callable[[Images], int]  # returns how many images survive

SHARD = 1000


@dataclass(frozen=True)
class Effort:
    """How hard the timed attacks try."""

    pgd_steps: int
    restarts: int
    autoattack: Budget


STANDARD = Effort(pgd_steps=50, restarts=10, autoattack=FULL)
# About the same mix of forward and backward passes.
CUT = Effort(pgd_steps=8, restarts=3, autoattack=Budget(iterations=5, targets=2, queries=50))


@dataclass(frozen=True)
class Scene:
    """What all rivals attack."""

    model: nn.Module
    images: Images
    eps: float
    device: torch.device
    effort: Effort


def scoring_rivals(scene: Scene, contests: Collection[str]) -> list[Case]:
    """Return the rivals in the `contests`, "pgd" and "aa"."""
    scene.model.to(scene.device).eval()
    searches: list[Search] = ["fp32"]
    if has_tf32(scene.device):
        searches.append("tf32")
    if has_fast_bf16(scene.device):
        searches.append("fast")
    # Torch's default lets cuDNN round to TF32, and the stock libraries leave it so.
    stock: Search = "tf32" if has_tf32(scene.device) else "fp32"

    def ours(work: str, attack: str, search: Search, layout: Layout = "auto") -> Case:
        name = f"fatbench {search}"
        if layout != "auto":
            name += f", {layout} layout"
        if attack == AUDITED:
            name += f", {AUDITED}"
        return _rival(scene, work, name, partial(_ours, scene, attack, search, layout), search)

    rivals = []
    if "pgd" in contests:
        pgd = f"pgd{scene.effort.pgd_steps}-{scene.effort.restarts}"
        rivals.append(_rival(scene, pgd.upper(), f"stock Foolbox {stock}", partial(_stock_pgd, scene), stock))
        rivals += [ours(pgd.upper(), pgd, search, layout) for search in searches for layout in ("auto", *LAYOUTS)]
    if "aa" in contests:
        work = "AA" if scene.effort == STANDARD else "AutoAttack, cut"
        rivals.append(_rival(scene, work, f"stock pyautoattack {stock}", partial(_stock_autoattack, scene), stock))
        rivals += [ours(work, "aa", search) for search in searches if search in (stock, "fast")]
        if len(scene.images) * SAMPLED_SHARE >= MIN_SAMPLED:
            rivals.append(ours(work, AUDITED, stock))
    return rivals


def _rival(scene: Scene, work: str, name: str, attacker: Attacker, search: Search) -> Case:
    def turn(size: int) -> int:
        with deterministic_kernels(), collecting_warnings():
            return attacker(scene.images[:size])

    precision = "bf16" if search == "fast" else search
    return Case(work, name, partial(turn, len(scene.images)), precision=precision, warm_up=partial(turn, 2))


def _ours(scene: Scene, attack: str, search: Search, layout: Layout, images: Images) -> int:
    """Return how many images survive.

    It does all that a run's scoring does, with the trial of the search and the saving of stages.
    """
    measurement = Measurement(
        name=attack, eps=scene.eps, size=len(images), shard=SHARD, pgd_step=DEFAULT_PGD_STEP, search=search
    )
    place = WorkerContext(scene.device, torch.get_num_threads(), execution=Execution(search_layout=layout))
    with TemporaryDirectory() as folder:
        effort: dict[str, Any] = {"budget": scene.effort.autoattack, "tries_search": scene.effort == STANDARD}
        scorer = Scorer(scene.model, images, RunFolder(Path(folder)), place, **effort)
        shards = [scorer.shard(measurement, index) for index in range(len(measurement.shards))]
        score = joined(measurement, shards)
        if attack == AUDITED:
            score = audited(scorer, score)
    return score.robust.count("1")


def _stock_pgd(scene: Scene, images: Images) -> int:
    pixels, labels = images.floats(scene.device)
    attack = foolbox.attacks.LinfPGD(rel_stepsize=DEFAULT_PGD_STEP, steps=scene.effort.pgd_steps)
    model = foolbox.PyTorchModel(scene.model, (0, 1), scene.device)
    restarted = attack.repeat(scene.effort.restarts)
    _, found, _ = restarted(model, pixels, labels, epsilons=scene.eps)
    return _standing(scene.model, pixels, found, labels)


def _stock_autoattack(scene: Scene, images: Images) -> int:
    pixels, labels = images.floats(scene.device)
    ensemble = AutoAttack(scene.model, norm="Linf", eps=scene.eps, seed=0, version="standard", device=scene.device)
    scene.effort.autoattack.apply(ensemble, classes=scene.model(pixels[:1]).shape[1])
    found, _ = ensemble.run_standard_evaluation(pixels, labels, batch_size=SHARD)
    return _standing(scene.model, pixels, found, labels)


@torch.no_grad()
@tf32(False)
def _standing(model: nn.Module, clean: Tensor, found: Tensor, labels: Tensor) -> int:
    """Return how many images are classified correctly both when clean and after the attack."""
    right_when_clean = model(clean).argmax(1) == labels
    right_when_attacked = model(found).argmax(1) == labels
    return int((right_when_clean & right_when_attacked).sum())
