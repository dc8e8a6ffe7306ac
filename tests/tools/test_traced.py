"""A traced export runs on the device that it is moved to, and is not given up over a failure of the device."""

import runpy
from pathlib import Path

import pytest
import torch
from torch import nn

from bench.tools.export import traced
from tests.planning.test_starting_weights import fine_tuned
from tests.support import CPU, CUDA, write


class Shifted(nn.Module):
    def __init__(self, shift):
        super().__init__()
        self.shift = shift
        self.linear = nn.Linear(4, 3)

    def forward(self, x):
        return self.linear(self.shift(x))


@pytest.mark.cuda
@pytest.mark.parametrize(
    "shift",
    [
        lambda x: x.float(),
        lambda x: x - torch.tensor([1.0, 2.0, 3.0, 4.0]).to(x.device),
        lambda x: x - torch.arange(4, device=x.device),
    ],
)
def test_a_trace_follows_its_model_to_a_card_and_back(shift):
    model, images = Shifted(shift), torch.rand(5, 4)
    Path(traced.PROGRAM_FILE).write_bytes(traced.traced_program(model, images))
    exported = runpy.run_path(write(Path("model.py"), traced.SOURCE))["load_model"]()
    for each in (model, exported):  # a move must keep what was changed since loading
        next(each.parameters()).detach().mul_(2)
    for device in (CUDA, CPU):
        inputs = images.to(device).requires_grad_()
        logits = [each.to(device)(inputs) for each in (exported, model)]
        torch.testing.assert_close(*logits)
        torch.testing.assert_close(*(torch.autograd.grad(each.sum(), inputs) for each in logits))


def test_a_lack_of_memory_while_tracing_exports_nothing(cli, monkeypatch):
    def exhausted(*_):
        raise torch.OutOfMemoryError("CUDA out of memory")

    run, _ = fine_tuned("", True)
    monkeypatch.setattr(traced, "traced_program", exhausted)
    with pytest.raises(torch.OutOfMemoryError):
        cli("evaluate", run.path, "--attacks", "sa", "--export", "out")
    assert not Path("out/model.py").exists()
