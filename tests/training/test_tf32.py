"""train.precision=tf32 is torch's default: convolutions in TF32, and matrix products in fp32."""

import pytest
import torch
from torch import nn

from bench.core.config import Execution
from bench.core.precision import resolve_precision
from bench.training.build import training_kernels
from tests.support import CPU
from tests.training.trainers import ROWS, losses_of, shortened, trainer_for


def precisions_of_passes(row):
    """Return what the switches said in each forward and backward pass of one update, by the size of its batch."""
    seen = []

    def note(kind, size):
        backends = torch.backends
        seen.append((kind, size, backends.cudnn.conv.fp32_precision, backends.cuda.matmul.fp32_precision))

    def watch(_, __, output):
        note("forward", len(output))
        output.register_hook(lambda gradient: note("backward", len(gradient)))

    trainer = trainer_for(row, lambda: nn.Sequential(nn.Conv2d(1, 5, 8), nn.Flatten()), precision="tf32")
    trainer.learner.model[0].register_forward_hook(watch)
    with training_kernels(Execution()):
        trainer.advance()
    return set(seen)


def test_both_directions_use_tf32_in_convolutions_alone():
    assert precisions_of_passes("n-fgsm") == {("forward", 2, "tf32", "ieee"), ("backward", 2, "tf32", "ieee")}


def test_an_exact_pass_is_strict_in_both_directions():
    passes = precisions_of_passes("elle-a")
    assert {each for each in passes if each[1] == 6} == {
        ("forward", 6, "ieee", "ieee"),
        ("backward", 6, "ieee", "ieee"),
    }
    assert ("forward", 2, "tf32", "ieee") in passes


def test_a_cpu_records_fp32():
    assert resolve_precision("tf32", CPU) == "fp32"


@pytest.mark.cuda
def test_every_method_has_deterministic_kernels():
    for row in (row for row in ROWS if "+" not in row):
        trainer = shortened(trainer_for(row, "tiny-cnn", (3, 16, 16), torch.device("cuda"), "tf32", epochs=2))
        with training_kernels(Execution(deterministic=True)):
            assert torch.tensor(losses_of(trainer)).isfinite().all(), row


@pytest.mark.cuda
def test_a_kernel_that_is_not_deterministic_is_an_error_and_no_silent_exception():
    def pooled():
        return nn.Sequential(nn.Conv2d(1, 2, 3), nn.AdaptiveAvgPool2d(4), nn.Flatten(), nn.Linear(32, 5)).cuda()

    trainer = trainer_for("no-at", pooled, device=torch.device("cuda"))
    with training_kernels(Execution(deterministic=True)), pytest.raises(RuntimeError, match="deterministic"):
        trainer.advance()
