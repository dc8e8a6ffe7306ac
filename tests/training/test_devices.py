"""Every method on other devices, precisions, models and shapes."""

from functools import partial

import numpy as np
import pytest
import torch

from bench.core.precision import tf32
from bench.core.worker_context import Stopped, WorkerContext
from bench.evaluation.attacks.autoattack import Budget
from bench.models.zoo import build_model
from bench.records.published import table1
from bench.training.build import build_trainer, run_every_batch_shape
from methods import Method, Step
from tests import cuda_stand_in
from tests.support import CPU, CUDA, CUDA_MODEL, finished, tiny_plan, work_here
from tests.training.trainers import ROWS, losses_of, trainer_for

METHODS = [row for row in table1() if "+" not in row]
# Counted by hand from each method's forward and backward passes.
COSTS = {
    "no-at": 3, "nuat": 9, "gat": 9, "trades": 30, "free-at": 3, "fgsm-rs": 5, "fgsm-ckpt": 7, "fgsm-ga": 11,
    "fgsm-pgi": 7, "n-fgsm": 5, "fgsm-uap": 8, "elle-a": 14, "pgd-at": 24,
}  # fmt: skip


@pytest.mark.parametrize("row", table1())
def test_a_step_never_reads_a_value_or_makes_a_stray_tensor(row):
    """Meta tensors have no values, and do not mix with the CPU's."""
    trainer = trainer_for(row, device=torch.device("meta"), weight_averaging=0.9, label_smoothing=0.1)
    for _ in range(5 if row.startswith("elle-a") else 2):
        trainer.advance()
    updates = trainer.position * trainer.method.replays
    assert trainer.learner.counters.passes / (2 * updates) == COSTS[row.partition("+")[0]] + 3 * ("+" in row)


@pytest.mark.parametrize(
    ("model", "shape"),
    [
        pytest.param("resnet18", (3, 32, 32), marks=pytest.mark.slow),
        pytest.param("preact-resnet18", (3, 64, 64), marks=pytest.mark.slow),
        ("wrn-10-1", (1, 28, 28)),
        ("small-cnn", (1, 28, 28)),
        ("fast-mnist", (3, 32, 32)),
        ("tiny-cnn", (3, 64, 64)),
        ("digits-cnn", (3, 9, 14)),
    ],
)
def test_every_method_trains_on_every_model(model, shape):
    for method in METHODS:
        trainer = trainer_for(method, model, shape, weight_decay=0)
        trainer.method.steps = trainer.method.replays = 1
        before = trainer.learner.output_layer.bias.detach().clone()
        assert np.isfinite(losses_of(trainer, 1)).all(), method
        assert not trainer.learner.output_layer.bias.equal(before), method


@pytest.mark.parametrize("clipped", [True, False])
def test_fgsm_rs_can_start_outside_the_pixel_range(clipped):
    trainer, seen = trainer_for("fgsm-rs", batch_size=32), []
    trainer.method.clip_start = clipped
    trainer.result.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0].detach()))
    trainer.advance()
    assert [bool(images.min() >= 0) for images in seen] == [clipped, True]


@pytest.mark.parametrize("row", [*METHODS, "n-fgsm+qub-static"])
def test_bf16_follows_fp32_and_keeps_fp32_weights(row):
    exact, reduced = (trainer_for(row, precision=precision, batch_size=32) for precision in ("fp32", "bf16"))
    found, expected = losses_of(reduced, 1)[0], losses_of(exact, 1)[0]
    assert found != expected
    assert found == pytest.approx(expected, rel=0.03)
    assert {parameter.dtype for parameter in reduced.result.parameters()} == {torch.float32}
    logits = reduced.learner.logits(reduced.example, "eval")
    assert not logits.equal(logits.bfloat16().float())


def test_bf16_leaves_elle_s_linearity_error_alone(monkeypatch):
    def first_error(precision):
        trainer = trainer_for("elle-a", precision=precision, batch_size=32)
        trainer.advance()
        return dict(trainer.drain()[1])["linearity_error"]

    expected = first_error("fp32")
    assert first_error("bf16") == expected > 0
    # Without its exact passes it would be far off.
    monkeypatch.setattr(
        Step, "logits", lambda step, images, mode="train", exact=False: step._learner.logits(images, mode)
    )
    assert first_error("bf16") != pytest.approx(expected, rel=0.1)


@pytest.mark.slow
@pytest.mark.parametrize("row", [*METHODS, "n-fgsm+qub-static"])
def test_compiled_steps_match_eager_ones(monkeypatch, row):
    if row != "n-fgsm+qub-static":  # the same graphs, without the time that generating code takes
        monkeypatch.setattr(torch, "compile", partial(torch.compile, backend="aot_eager"))
    eager, compiled = (trainer_for(row, batch_size=8, compile=choice) for choice in (False, True))
    assert losses_of(compiled) == pytest.approx(losses_of(eager), rel=1e-3)
    assert compiled.learner.counters.passes == eager.learner.counters.passes


@pytest.mark.parametrize("row", ["fgsm-pgi", "fgsm-uap", "elle-a", "free-at"])
def test_a_warm_up_leaves_no_trace(tmp_path, row):
    plan = tiny_plan(tmp_path, row, "model.name=small-cnn", "train.weight_averaging=0.5")
    model, outcomes = partial(build_model, plan.protocol.settings.model, (1, 8, 8), 10), []
    for warm_up in (run_every_batch_shape, lambda _: None):
        trainer = build_trainer(
            plan.specs[0], model, partial(plan.method, plan.specs[0]), plan.source.load(), WorkerContext(CPU, 1), "fp32"
        )
        warm_up(trainer)
        outcomes.append(
            (losses_of(trainer, 4), trainer.learner.counters.passes, trainer.result.classifier.fc3.bias.tolist())
        )
    assert outcomes[0] == outcomes[1]


@pytest.mark.cuda
@pytest.mark.parametrize("row", ROWS)
def test_no_step_waits_for_the_gpu(row):
    trainer = trainer_for(row, CUDA_MODEL, (3, 32, 32), CUDA, "bf16", weight_averaging=0.9)
    with tf32(False):
        trainer.advance()
        torch.cuda.set_sync_debug_mode("default" if row == "nuat" else "error")
        try:
            trainer.advance()
        finally:
            torch.cuda.set_sync_debug_mode("default")
    assert np.isfinite(trainer.drain()[0]).all()


@pytest.mark.cuda
def test_a_gpu_run_resumes_learns_and_is_scored(monkeypatch, tmp_path):
    if cuda_stand_in.is_active():
        monkeypatch.setattr(Budget, "apply", Budget(iterations=20, targets=2, queries=50).apply)
    settings = "train.epochs=8", "data.train_size=none", "train.precision=auto", "eval.attacks=pgd20,aa"
    row = "fgsm-uap+qub-decreasing@variant=table1"  # the authors' version learns unsteadily in so few epochs
    plan = tiny_plan(tmp_path, row, *settings)
    with pytest.raises(Stopped):
        work_here(plan, stop=plan.folder(plan.specs[0]).resume_file.exists, save_every=0, device=CUDA)
    for search in ("fp32", "fast"):
        plan = tiny_plan(tmp_path, row, *settings, f"eval.search={search}")
        (run,) = finished(plan, device=CUDA)
        clean, pgd, aa = (run.score(measurement).accuracy for measurement in plan.measurements)
        assert clean > 70
        assert 10 < aa <= pgd + 2.5


class Learning(Method):
    """One tensor is trained through the loss, and one is handed its gradient."""

    def prepare(self, setup):
        self.scale, self.offset = setup.zeros().requires_grad_(), setup.zeros()
        self.optimizer = torch.optim.SGD([self.scale, self.offset], 0.25)

    def update(self, step):
        self.optimizer.zero_grad()
        step.descend(step.objective(step.logits(step.images)) - 2 * self.scale)
        self.offset.grad = torch.ones_like(self.offset)
        self.optimizer.step()


def test_a_method_s_own_weights_learn_after_a_restore():
    trainer = trainer_for("no-at", method=Learning())
    run_every_batch_shape(trainer)
    losses_of(trainer, 2)
    assert (trainer.method.scale.item(), trainer.method.offset.item()) == (1, -0.5)
