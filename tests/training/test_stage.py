import errno
import itertools

import pytest
import safetensors.torch
import torch

from bench.core.worker_context import Stopped
from bench.records.history import Validation
from bench.records.locks import Lock
from bench.training import stage
from bench.training.trainer import Trainer
from tests.support import fingerprint, finished, tiny_plan, work_here, write
from tests.training.trainers import VARIANTS

CARELESS = """
import random
import numpy as np
import torch
from methods import Method, register

@register("careless")
class Careless(Method):
    scale: float = 1.0

    def prepare(self, setup):
        self.setup, self.squash = setup, lambda x: x.tanh()
        self.shift = setup.zeros(*setup.image_shape).requires_grad_()
        self.optimizer = torch.optim.Adam([self.shift], 0.01)

    def perturb(self, step):
        self.scale *= 0.99
        self.recent = [*getattr(self, "recent", []), step.images.mean()][-3:]
        self.optimizer.zero_grad()
        (self.shift - step.images).square().mean().backward()
        self.optimizer.step()
        noise = torch.randn_like(step.images) * random.random() * np.random.rand() * sum(self.recent)
        step.log(scale=self.scale)
        return step.project(step.images + self.scale * self.squash(noise + self.shift))
"""


class Killed(BaseException):
    pass


def after_steps(monkeypatch, steps, action):
    """Call `action` after every `steps` batches."""
    advance, counter = Trainer.advance, itertools.count(1)

    def counted(self):
        advance(self)
        if next(counter) % steps == 0:
            action()

    monkeypatch.setattr(Trainer, "advance", counted)


def kill():
    raise Killed


@pytest.mark.parametrize(
    "row",
    ["free-at+qub-static@replays=2", "fgsm-pgi+qub-decreasing", "fgsm-uap", "elle-a@max_weight=4", "gat", "careless"],
)
def test_a_run_that_is_stopped_again_and_again_ends_with_the_same_bits(tmp_path, monkeypatch, row):
    # With dropout, augmentation and averaging, so that every generator and every copy of the weights matters.
    settings = "model.name=small-cnn", "train.crop_padding=1", "train.weight_averaging=0.5", "train.epochs=4"
    plugins = [write(tmp_path / "careless.py", CARELESS)]
    (uninterrupted,) = finished(tiny_plan(tmp_path / "uninterrupted", row, *settings, plugins=plugins))

    plan, asked, stops = tiny_plan(tmp_path / "interrupted", row, *settings, plugins=plugins), [], 0
    after_steps(monkeypatch, 2 if row == "gat" else 3, lambda: asked.append(True))
    while True:
        try:
            (interrupted,) = finished(plan, stop=lambda: bool(asked))
            break
        except Stopped:
            stops += 1
            asked.clear()
    assert stops >= 2
    assert fingerprint(interrupted) == fingerprint(uninterrupted)
    assert not interrupted.resume_file.exists()


def test_lost_work_and_validation_are_kept_out_of_the_training_time(tmp_path, monkeypatch):
    clock, validate = [0.0], stage.validate_model

    def pass_time(seconds):
        clock[0] += seconds

    monkeypatch.setattr(stage, "perf_counter", lambda: clock[0])
    monkeypatch.setattr(stage, "validate_model", lambda *arguments: pass_time(0.25) or validate(*arguments))
    after_steps(monkeypatch, 1, lambda: pass_time(2))
    plan = tiny_plan(tmp_path, "n-fgsm")
    with monkeypatch.context() as patch:
        after_steps(patch, 8, kill)
        with pytest.raises(Killed):
            work_here(plan, save_every=9)  # saves after 5 of the 12 steps, and last reports after 7
    training = finished(plan)[0].training()
    assert (training.train_seconds, training.lost_seconds, training.validation_seconds) == (24, 4, 0.5)


def test_a_full_disk_keeps_the_last_save(tmp_path, monkeypatch):
    (uninterrupted,), plan, save, saves = (
        finished(tiny_plan(tmp_path / "uninterrupted")),
        tiny_plan(tmp_path),
        torch.save,
        itertools.count(),
    )

    def until_full(state, file):
        if next(saves) < 2:
            return save(state, file)
        file.write(b"half a sta")
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(torch, "save", until_full)
        patch.setattr(stage, "MAX_SAVING_SHARE", 1e9)
        assert "resume.pt is full" in work_here(plan, save_every=0)[0]
    run = plan.folder(plan.specs[0])
    assert torch.load(run.resume_file)["trainer"]["position"] == 2
    assert not list(run.path.glob(".*"))
    assert fingerprint(finished(plan)[0]) == fingerprint(uninterrupted)


def test_a_worker_that_has_been_taken_over_writes_nothing_more(tmp_path, monkeypatch):
    plan = tiny_plan(tmp_path)
    run = plan.folder(plan.specs[0])

    def take_over():
        (run.locks / "train.1").write_text("released")
        assert Lock.take(run.locks, "train")

    after_steps(monkeypatch, 4, take_over)
    with pytest.raises(Stopped):
        # The request to stop ends its wait for the new owner.
        work_here(plan, stop=(run.locks / "train.2").exists)
    assert not run.training_file.exists()
    assert not run.resume_file.exists()


@pytest.mark.parametrize("row", ["n-fgsm", "nuat", "fgsm-ga"])
def test_a_non_finite_loss_fails_that_run_by_step(tmp_path, row):
    causes = work_here(tiny_plan(tmp_path, f"{row}@train.lr=1e30,no-at"))
    assert causes[0].startswith("Diverged: the loss is ")
    assert " at step " in causes[0]
    assert causes[1] is None


def test_rows_of_one_seed_start_from_the_same_weights(tmp_path):
    runs = finished(tiny_plan(tmp_path, "no-at,fgsm-uap+qub-static", "train.lr=1e-30", "seeds=0,1"))
    first = [safetensors.torch.load_file(run.weights_file("last"))["0.weight"] for run in runs]
    assert first[0].equal(first[1])
    assert first[2].equal(first[3])
    assert not first[0].equal(first[2])


@pytest.mark.parametrize(
    ("row", "settings", "accuracies", "best"),
    [
        ("n-fgsm", ["train.epochs=6"], [(0, 1), (0, 3), (0, 3), (9, 2)], 3),
        ("n-fgsm", ["train.epochs=6"], [(0, 1), (0, 2), (0, 3), (0, 4)], 6),
        ("no-at", ["train.epochs=6"], [(1, 9), (2, 0), (3, 0), (1, 0)], 5),
        ("n-fgsm", ["train.epochs=3", "select.rule=last"], [(0, 9), (0, 1)], 3),
        ("n-fgsm", ["train.epochs=100", "select.rule=paper", "select.every=95"], [(0, 1), (0, 2), (0, 9)], 96),
        ("n-fgsm", ["train.epochs=4", "select.rule=paper", "select.every=5"], [(0, 1), (0, 2)], 4),
        ("free-at", ["train.epochs=1"], [(0, 1)], 8),
        ("free-at", ["train.epochs=32", "select.every=5"], [(0, 1), (0, 2), (0, 4), (0, 3)], 24),
        ("free-at@variant=table1", ["train.epochs=32", "select.every=5"], [(0, 1), (0, 2)], 32),
    ],
)
def test_the_best_checkpoint(tmp_path, monkeypatch, row, settings, accuracies, best):
    validations = (Validation(clean, 0, robust, None, None) for clean, robust in accuracies)
    monkeypatch.setattr(stage, "validate_model", lambda *_: next(validations))
    (run,) = finished(tiny_plan(tmp_path, row, "data.train_size=16", *settings))
    training = run.training()
    assert training.best_epoch == best
    assert next(validations, None) is None
    is_last = run.weights_file("best").read_bytes() == run.weights_file("last").read_bytes()
    assert is_last == (best == training.history[-1].epoch)


@pytest.mark.parametrize("row", VARIANTS)
def test_a_worker_trains_the_variant_that_was_launched(tmp_path, monkeypatch, row):
    """Its class differs from the authors' own, even where their settings and their released hashes agree."""
    built = []
    build_method = stage.build_method
    monkeypatch.setattr(stage, "build_method", lambda entry, row: built.append(entry) or build_method(entry, row))
    finished(tiny_plan(tmp_path, row, "data.train_size=16", "train.epochs=1"))
    assert {entry.method.__module__.rpartition(".")[0] for entry in built} == {"methods.table1"}


def test_a_method_logs_into_the_history(tmp_path):
    (run,) = finished(tiny_plan(tmp_path, "careless", plugins=[write(tmp_path / "careless.py", CARELESS)]))
    assert run.training().history[0].logged == {"scale": pytest.approx(sum(0.99**k for k in range(1, 5)) / 4)}


def test_both_checkpoints_hold_the_average(tmp_path):
    (run,) = finished(tiny_plan(tmp_path, "no-at", "train.weight_averaging=0.5", "select.rule=last"))
    (plain,) = finished(tiny_plan(tmp_path, "no-at", "select.rule=last"))
    best, last = (run.weights_file(name).read_bytes() for name in ("best", "last"))
    assert best == last != plain.weights_file("last").read_bytes()
