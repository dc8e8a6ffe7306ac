"""The images behind a score: an attack is run as the scorer runs it, and what it finds is kept."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import torch
from torch import Tensor, nn

from bench.core.cli import print_stderr
from bench.core.config import Checkpoint, Threat
from bench.core.device import default_device, deterministic_kernels
from bench.core.formatting import pluralize
from bench.core.parsing import validate
from bench.core.precision import tf32
from bench.core.seeding import seed_globals
from bench.core.worker_context import WorkerContext
from bench.data.dataset import Images
from bench.data.sources import DataSource
from bench.evaluation.attacks.autoattack import Ensemble, collecting_warnings
from bench.evaluation.attacks.dispatch import Attack, find_attack, run_attack
from bench.evaluation.attacks.masking import margin_score
from bench.evaluation.attacks.pgd import ball_of
from bench.evaluation.measure import bits
from bench.evaluation.model_checks import needs_gradient
from bench.evaluation.scorer import TRIAL, Scorer
from bench.evaluation.target import Target
from bench.models.weights import trained_model
from bench.plugins.importer import UserFunction
from bench.records.columns import column_title
from bench.records.run_folder import RunFolder
from bench.records.scores import MARGIN, Measurement, Outcome
from bench.tools.analysis.inputs import load_run_data, original_indices, plan_run_attack, scored_checkpoint


class Examples(NamedTuple):
    """Test images before and after an attack. All tensors are on the CPU, with one entry for each image."""

    clean: Tensor
    adversarial: Tensor
    labels: Tensor
    predictions: Tensor  # on the adversarial images
    correct: Tensor  # whether the model is right on the clean image
    robust: Tensor  # whether it is right on both
    indices: Tensor  # where each image is in the user's own data


@dataclass(kw_only=True)
class _KeepingScorer(Scorer):
    """Fills `examples` with the first attack's result for each image, or with a later one's that breaks it."""

    examples: Examples

    def __post_init__(self) -> None:
        self.is_attacked = torch.zeros_like(self.examples.robust)

    def saved_attack(
        self, measurement: Measurement, target: Target, name: str, attack: Attack, images: list[int], seed: int
    ) -> Outcome:
        if attack is TRIAL:  # it only chooses the precision of the search
            return super().saved_attack(measurement, target, name, attack, images, seed)
        indices = torch.tensor(images)
        pixels, labels = self.images[indices].floats(self.worker.device)

        def attack_batch() -> list[Tensor]:
            seed_globals(seed)
            correct = target.judge(pixels) == labels
            found, robust = run_attack(attack, target, pixels, labels, ball_of(measurement.threat), seed)
            return [each.cpu() for each in (found, target.judge(found), target.margins(found, labels), correct, robust)]

        with deterministic_kernels(), tf32(False), collecting_warnings() as warnings:
            found, predictions, margins, correct, robust = target.within_memory(attack_batch, len(images))
        is_first = ~self.is_attacked[indices]
        is_kept = is_first | ~robust
        self.is_attacked[indices] = True
        self.examples.correct[indices[is_first]] = correct[is_first]
        self.examples.adversarial[indices[is_kept]] = found[is_kept]
        self.examples.predictions[indices[is_kept]] = predictions[is_kept]
        self.examples.robust[indices] = robust
        return Outcome(
            correct=bits(correct.tolist()), robust=bits(robust.tolist()), margins=margins.tolist(), alarms=warnings
        )


def adversarial_examples(
    model: nn.Module,
    source: DataSource | None,
    images: Images,
    measurement: Measurement,
    files: Mapping[str, UserFunction],
) -> Examples:
    """Return the examples that the measurement's attack finds among the first of a source's test `images`."""
    indices = original_indices(source, len(images))[: measurement.size]
    images = images[: measurement.size]
    clean, labels = images.floats(torch.device("cpu"))
    nothing = torch.zeros(len(images), dtype=torch.bool)
    examples = Examples(clean, clean.clone(), labels.clone(), labels.clone(), nothing, nothing.clone(), indices)
    worker = WorkerContext(default_device(), torch.get_num_threads())
    with TemporaryDirectory() as folder:
        scorer = _KeepingScorer(model, images, RunFolder(Path(folder)), worker, files, examples=examples)
        if needs_gradient(measurement):
            scorer.properties.refuse_without_gradient(column_title(measurement.name))
        if measurement.name == MARGIN:
            warnings = margin_score(scorer, measurement).alarms
        else:
            outcomes = [_attack_shard(scorer, measurement, index) for index in range(len(measurement.shards))]
            warnings = [warning for outcome in outcomes for warning in outcome.alarms]
    for warning in dict.fromkeys([*scorer.properties.warnings, *warnings]):
        print_stderr(f"warning: {warning.rstrip('.')}.")
    return examples


def _attack_shard(scorer: Scorer, measurement: Measurement, index: int) -> Outcome:
    attack = find_attack(measurement, scorer.attack_files)
    if isinstance(attack, Ensemble):
        return scorer.shard(measurement, index)  # each of its stages goes through `saved_attack`
    shard = list(measurement.shards[index])
    return scorer.saved_attack(measurement, scorer.target_for(measurement), measurement.name, attack, shard, index)


def attack_run(
    run: RunFolder, name: str, checkpoint: Checkpoint | None, eps: float | str | None, size: int | None, data: Path
) -> Examples:
    """Return the examples of a run's model. Each setting that is None is that of the run's leaderboard."""
    threat = run.spec.shared.threat
    if eps is not None:
        threat = validate(Threat, {"norm": threat.norm, "eps": eps})
    checkpoint = checkpoint or scored_checkpoint(run)
    source, dataset = load_run_data(run.spec, data)
    measurement, files = plan_run_attack(name, run, checkpoint, threat, dataset, size)
    examples = adversarial_examples(trained_model(run, checkpoint), source, dataset.test, measurement, files)
    _warn_of_other_verdicts(examples, run, measurement)
    return examples


def _warn_of_other_verdicts(examples: Examples, run: RunFolder, measurement: Measurement) -> None:
    """Print a warning if the run has a stored score for this measurement, and the examples disagree with it."""
    if not (score := run.score(measurement)):
        return
    differing = sum(new != stored for new, stored in zip(bits(examples.robust.tolist()), score.robust, strict=True))
    if differing:
        print_stderr(
            f"warning: the verdict on {pluralize(differing, 'image')} is not that of the stored "
            f"{column_title(measurement.name)} score, which came from {', '.join(score.devices)}. An attack's path "
            "depends on the device, the threads and the versions of the software."
        )
