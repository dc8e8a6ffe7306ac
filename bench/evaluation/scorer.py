"""Scoring one model on one set of images. The margin search and each stage of AutoAttack are saved, and reused."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import astuple, dataclass, field
from functools import cached_property, partial

import torch
from torch import nn

from bench.core.cli import print_stderr
from bench.core.config import Search
from bench.core.hashing import short_hash
from bench.core.precision import emulation_warning, resolve_search
from bench.core.worker_context import WorkerContext
from bench.data.corruptions import corrupted_images
from bench.data.dataset import Images
from bench.evaluation.attacks.autoattack import FOR_RANDOM_MODELS, FULL, Budget, Ensemble, square_warnings
from bench.evaluation.attacks.dispatch import Attack, find_attack
from bench.evaluation.attacks.margin import margin_search
from bench.evaluation.attacks.pgd import ball_of, pgd
from bench.evaluation.measure import bits, measure, robust_indices, total_cost
from bench.evaluation.model_checks import ModelProperties, inspect_model, needs_gradient
from bench.evaluation.target import Target
from bench.plugins.importer import UserFunction
from bench.records.columns import CORRUPTIONS, DEFAULT_PGD_STEP, ENSEMBLES, column_title, is_attack
from bench.records.run_folder import RunFolder
from bench.records.scores import MARGIN, Measurement, Outcome
from bench.records.versions import versions

# A reduced-precision search falls back to fp32 if this attack is more than this many points stronger there.
TRIAL = partial(pgd, steps=20, restarts=1, step=DEFAULT_PGD_STEP)
MAX_WEAKER_POINTS = 0.5
INSPECTED_IMAGES = 8  # images on which `inspect_model` runs
DRAWS = 20  # of a random model for each gradient, as in AutoAttack's version for those
FELL_BACK = "The reduced-precision search was weaker on a sample or did not run, so attacks searched in fp32."


@dataclass
class Scorer:
    model: nn.Module
    images: Images
    folder: RunFolder  # where finished work is kept
    worker: WorkerContext
    attack_files: Mapping[str, UserFunction] = field(default_factory=dict)
    before_saving: Callable[[], None] = lambda: None
    announce: Callable[[str], None] = lambda _: None  # is told of each long step that follows the shards
    budget: Budget = FULL
    tries_search: bool = True  # False only for timings at a reduced budget, which TRIAL would dominate
    _targets: dict[Search, Target] = field(default_factory=dict)

    def shard(self, measurement: Measurement, index: int) -> Outcome:
        """Return a shard's outcome. Its index is its seed, so no launcher or order of work changes it."""
        name = measurement.name
        shard = measurement.shards[index]
        if needs_gradient(measurement):
            self.properties.refuse_without_gradient(column_title(name))
        target = self.target_for(measurement)
        what = find_attack(measurement, self.attack_files) if is_attack(name) else name
        if isinstance(what, Ensemble):
            is_random = self.properties.is_random and name in ENSEMBLES
            outcome = self.in_stages(measurement, FOR_RANDOM_MODELS if is_random else what.attacks, shard, index)
        elif what is margin_search:  # saved, since `margin` and `aa-audited` both start from it
            outcome = self.saved_attack(measurement, target, MARGIN, margin_search, list(shard), index)
        else:
            images = corrupted_images(self.images, name) if name in CORRUPTIONS else self.images
            outcome = measure(target, images[shard.start : shard.stop], what, ball_of(measurement.threat), index)
        messages = {"alarms": [*self.properties.warnings, *outcome.alarms]}
        if target.search != resolve_search(measurement.search, self.worker.device) and not self.properties.warnings:
            messages["notes"] = [FELL_BACK]
        return outcome.model_copy(update=messages)

    def all_shards(self, measurement: Measurement) -> list[Outcome]:
        """Return the outcome of each of a measurement's shards, in order."""
        return [self.shard(measurement, index) for index in range(len(measurement.shards))]

    @cached_property
    def properties(self) -> ModelProperties:
        return inspect_model(self.model, self.images[:INSPECTED_IMAGES].floats(self.worker.device)[0])

    def in_stages(self, measurement: Measurement, attacks: Sequence[str], images: Sequence[int], seed: int) -> Outcome:
        """Run AutoAttack's `attacks` in turn on the images with these indices, each on those that are still robust."""
        target = self.target_for(measurement)
        remaining = list(images)
        outcomes = []
        accuracies = {}
        for name in attacks:
            if remaining:
                attack = Ensemble([name], self.budget, "rand" if self.properties.is_random else "standard")
                outcomes.append(self.saved_attack(measurement, target, name, attack, remaining, seed))
                remaining = robust_indices(remaining, outcomes[-1])
                accuracies[name] = len(remaining) / len(images)
        warnings = [warning for outcome in outcomes for warning in outcome.alarms] + square_warnings(accuracies)
        robust = set(remaining)
        return Outcome(
            correct=outcomes[0].correct,
            robust=bits(image in robust for image in images),
            alarms=list(dict.fromkeys(warnings)),
            searched=[target.search],
            averaged=self.properties.is_random,
            **total_cost(outcomes),
        )

    def target_for(self, measurement: Measurement) -> Target:
        """Return the target in the measurement's precision, or in fp32 if that breaks more of the first shard."""
        search = resolve_search(measurement.search, self.worker.device)
        if self.properties.is_random or self.properties.without_gradient:
            return self._target("fp32")  # TRIAL would be meaningless
        if search != "fp32" and self.tries_search:
            sample = list(measurement.shards[0])
            reduced = self.saved_attack(measurement, self._target(search), "trial", TRIAL, sample, 0)
            exact = self.saved_attack(measurement, self._target("fp32"), "trial", TRIAL, sample, 0)
            if round(reduced.accuracy - exact.accuracy, 6) > MAX_WEAKER_POINTS:
                search = "fp32"
        return self._target(search)

    @cached_property
    def _software(self) -> dict[str, str]:
        return versions("score", "torch", "pyautoattack")

    def _target(self, search: Search) -> Target:
        if search not in self._targets:
            if search == "fast" and (warning := emulation_warning("the fast search", self.worker.device)):
                print_stderr(warning)
            example, _ = self.images[:2].floats(self.worker.device)
            draws = DRAWS if self.properties.is_random else 1
            has_gradient = not self.properties.without_gradient
            self._targets[search] = Target(self.model, example, search, self.worker, draws, has_gradient)
        return self._targets[search]

    def saved_attack(
        self, measurement: Measurement, target: Target, name: str, attack: Attack, images: list[int], seed: int
    ) -> Outcome:
        """Return the saved outcome of an attack on the images with these indices, or else run and save it."""
        setting = [measurement.checkpoint, measurement.split, measurement.norm, measurement.eps, target.search]
        key = short_hash([setting, images, seed, astuple(self.budget), self._software], 16)
        file = self.folder.stage_file(f"{name}-{key}")
        if saved := Outcome.read(file):
            return saved
        outcome = measure(target, self.images[torch.tensor(images)], attack, ball_of(measurement.threat), seed)
        self.before_saving()
        outcome.write(file)
        return outcome
