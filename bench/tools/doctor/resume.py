"""Checking that a row goes on from a saved state as if it had never stopped."""

import math
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import torch

from bench.core.files import atomic_write
from bench.launch.estimate import doctor_folder
from bench.records.specs import Spec
from bench.tools.doctor.context import CheckContext
from bench.tools.doctor.report import Finding
from bench.training.build import training_kernels
from bench.training.randomness import NoiseSource, generator_states, restore_generators
from bench.training.trainer import Trainer
from bench.training.trainer_copy import TrainerCopy, distance, is_repeat, outcome_after

UPDATES = 2
CURE = (
    "A preempted run would not give the result of an undisturbed one. Keep all of a method's state on self, and a "
    "model's in its buffers, and draw random numbers from step.noise."
)


def check_resume(context: CheckContext, spec: Spec) -> Finding:
    """Save after one batch, and compare the next ones in a new trainer with those in the old."""
    found = partial(Finding, check="resume", subject=spec.row.name)
    folder = doctor_folder(context.plan)
    folder.mkdir(exist_ok=True)
    repeatable = context.worker.execution.model_copy(update={"deterministic": True})
    with (
        training_kernels(repeatable, warn_only=not context.worker.execution.deterministic),
        TemporaryDirectory(dir=folder) as temporary,
    ):
        file = Path(temporary) / "resume.pt"
        trainer = context.small_trainer(spec, context.new_network())
        trainer.advance()
        trainer.drain()
        _save(trainer, file)
        batches = min(math.ceil(UPDATES / trainer.method.replays), trainer.length - trainer.position)
        saved = TrainerCopy(trainer)
        expected = outcome_after(trainer, batches)

        resumed = context.small_trainer(spec, context.new_network())
        _load(resumed, file)
        outcome = outcome_after(resumed, batches)
        if distance(expected, outcome) == 0:
            return found(outcome="ok", detail="equal bit for bit")
        if context.worker.device.type == "cuda":
            saved.restore()
            if is_repeat(outcome, expected, outcome_after(trainer, batches)):
                return found(outcome="warning", detail="as near as a second run is, which is not equal bit for bit")
    return found(outcome="failed", detail="it ends elsewhere after a save and a resume", cure=CURE)


def _save(trainer: Trainer, path: Path) -> None:
    assert isinstance(trainer.noise, NoiseSource)
    with atomic_write(path) as file:
        torch.save([trainer.state(), generator_states(trainer.noise)], file)


def _load(trainer: Trainer, path: Path) -> None:
    assert isinstance(trainer.noise, NoiseSource)
    state, generators = torch.load(path, "cpu", weights_only=True)
    trainer.restore(state)
    restore_generators(generators, trainer.noise)
