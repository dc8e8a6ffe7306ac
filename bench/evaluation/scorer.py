"""One model on one set of images. Every piece of work is saved as it ends, and is never done twice."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import astuple, dataclass, field
from functools import cached_property, partial

import torch
from torch import nn

from bench.core.cli import say
from bench.core.config import Search
from bench.core.hashing import digest
from bench.core.precision import emulation_warning, resolve_search
from bench.core.worker_context import WorkerContext
from bench.data.corruptions import corrupted_images
from bench.data.dataset import Images
from bench.evaluation.attacks.autoattack import (
    FOR_RANDOM_MODELS,
    FULL,
    STAGES,
    Budget,
    Ensemble,
    square_warnings,
)
from bench.evaluation.attacks.dispatch import Attack, find_attack
from bench.evaluation.attacks.pgd import ball_of, pgd
from bench.evaluation.measure import bits, effort, measure, standing
from bench.evaluation.model_checks import ModelProperties, inspect_model, needs_gradient
from bench.evaluation.target import Target
from bench.plugins.importer import UserFunction
from bench.records.columns import CORRUPTIONS, DEFAULT_PGD_STEP, ENSEMBLES, column_title, is_attack
from bench.records.run_folder import RunFolder
from bench.records.scores import Measurement, Outcome
from bench.records.versions import versions

# A search in reduced precision is given up if this attack breaks over this many points more in fp32.
TRIAL = partial(pgd, steps=20, restarts=1, step=DEFAULT_PGD_STEP)
MAX_WEAKER_POINTS = 0.5
WITNESSES = 8  # images on which a model's traits are examined
DRAWS = 20  # of a random model for each gradient, as in AutoAttack's version for those
FELL_BACK = "The reduced-precision search was weaker on a sample or did not run, so attacks searched in fp32."


@dataclass
class Scorer:
    model: nn.Module
    images: Images
    folder: RunFolder  # where finished work is kept
    place: WorkerContext
    attack_files: Mapping[str, UserFunction] = field(default_factory=dict)
    before_saving: Callable[[], None] = lambda: None
    budget: Budget = FULL
    tries_search: bool = True  # only timings at a cut budget leave the trial out, which would dwarf their attacks
    _targets: dict[Search, Target] = field(default_factory=dict)

    def shard(self, measurement: Measurement, index: int) -> Outcome:
        """Return a shard's outcome. Its index is its seed, so no launcher or order of work changes it."""
        name = measurement.name
        shard = measurement.shards[index]
        if needs_gradient(measurement):
            self.traits.refuse_without_gradient(column_title(name))
        target = self.target_for(measurement)
        if name in STAGES:
            is_random = self.traits.is_random and name in ENSEMBLES
            outcome = self.in_stages(measurement, FOR_RANDOM_MODELS if is_random else STAGES[name], shard, index)
        else:
            what = find_attack(measurement, self.attack_files) if is_attack(name) else name
            images = corrupted_images(self.images, name) if name in CORRUPTIONS else self.images
            outcome = measure(target, images[shard.start : shard.stop], what, ball_of(measurement.threat), index)
        findings = {"alarms": [*self.traits.alarms, *outcome.alarms]}
        if target.search != resolve_search(measurement.search, self.place.device) and not self.traits.alarms:
            findings["notes"] = [FELL_BACK]
        return outcome.model_copy(update=findings)

    @cached_property
    def traits(self) -> ModelProperties:
        """What about the model would fool an attack."""
        return inspect_model(self.model, self.images[:WITNESSES].floats(self.place.device)[0])

    def in_stages(self, measurement: Measurement, attacks: Sequence[str], images: Sequence[int], seed: int) -> Outcome:
        """Return the outcome of AutoAttack's `attacks` on the numbered `images`, each on the last one's survivors."""
        target = self.target_for(measurement)
        left = list(images)
        outcomes = []
        accuracies = {}
        for name in attacks:
            if left:
                attack = Ensemble([name], self.budget, "rand" if self.traits.is_random else "standard")
                outcomes.append(self._attack(measurement, target, name, attack, left, seed))
                left = standing(left, outcomes[-1])
                accuracies[name] = len(left) / len(images)
        alarms = [alarm for outcome in outcomes for alarm in outcome.alarms] + square_warnings(accuracies)
        survivors = set(left)
        return Outcome(
            correct=outcomes[0].correct,
            robust=bits(image in survivors for image in images),
            alarms=list(dict.fromkeys(alarms)),
            searched=[target.search],
            averaged=self.traits.is_random,
            **effort(outcomes),
        )

    def target_for(self, measurement: Measurement) -> Target:
        """Return the target in the measurement's precision, or in fp32 if that breaks more of the first shard."""
        search = resolve_search(measurement.search, self.place.device)
        if self.traits.is_random or self.traits.without_gradient:
            return self._target("fp32")  # the trial below would say nothing
        if search != "fp32" and self.tries_search:
            sample = list(measurement.shards[0])
            reduced = self._attack(measurement, self._target(search), "trial", TRIAL, sample, 0)
            exact = self._attack(measurement, self._target("fp32"), "trial", TRIAL, sample, 0)
            if round(reduced.accuracy - exact.accuracy, 6) > MAX_WEAKER_POINTS:
                search = "fp32"
        return self._target(search)

    @cached_property
    def _software(self) -> dict[str, str]:
        return versions("score", "torch", "pyautoattack")

    def _target(self, search: Search) -> Target:
        if search not in self._targets:
            if search == "fast" and (warning := emulation_warning("the fast search", self.place.device)):
                say(warning)
            example, _ = self.images[:2].floats(self.place.device)
            draws = DRAWS if self.traits.is_random else 1
            has_gradient = not self.traits.without_gradient
            self._targets[search] = Target(self.model, example, search, self.place, draws, has_gradient)
        return self._targets[search]

    def _attack(
        self, measurement: Measurement, target: Target, name: str, attack: Attack, images: list[int], seed: int
    ) -> Outcome:
        """Return the saved outcome of an attack on the numbered `images`, running it first if there is none."""
        setting = [measurement.checkpoint, measurement.split, measurement.norm, measurement.eps, target.search]
        key = digest([setting, images, seed, astuple(self.budget), self._software], 16)
        file = self.folder.stage_file(f"{name}-{key}")
        if saved := Outcome.read(file):
            return saved
        outcome = measure(target, self.images[torch.tensor(images)], attack, ball_of(measurement.threat), seed)
        self.before_saving()
        outcome.write(file)
        return outcome
