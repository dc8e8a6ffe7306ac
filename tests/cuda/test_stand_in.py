"""The stand-in computes what the CPU does, and refuses what a card would."""

import pytest
import torch
from torch.nn import functional

from bench.core.config import Model
from bench.core.precision import tf32
from bench.models.zoo import build_model
from tests import cuda_stand_in
from tests.support import CPU, CUDA, ROOT, on_stand_in

# A failed capture leaves its process unusable.
ITEM_IN_CAPTURE = """
import pytest, torch

value = torch.ones((), device="cuda")
with pytest.raises(RuntimeError) as raised, torch.cuda.graph(torch.cuda.CUDAGraph()):
    value.item()
print(raised.value.__context__)
"""
ROUNDING = """
import torch

factor, identity = (1 + 2**-12) * torch.eye(2, device="cuda"), torch.eye(2, device="cuda")
for precision in ("ieee", "tf32"):
    torch.backends.cuda.matmul.fp32_precision = precision
    print(torch.cuda.get_device_name(), (factor @ identity)[0, 0].item())
"""


@pytest.mark.cuda
@pytest.mark.parametrize("name", ["wrn-10-1", "vit-tiny"])
def test_logits_and_gradients_are_the_cpu_s(name):
    results = []
    for device in (CPU, CUDA):
        torch.manual_seed(0)
        model = build_model(Model(name=name), (3, 8, 8), 5).to(device)
        images = torch.rand(4, 3, 8, 8).to(device).requires_grad_()
        with tf32(False):
            logits = model(images)
            gradients = torch.autograd.grad(logits.square().sum(), [images, *model.parameters()])
        results.append([logits, *gradients, *model.buffers()])
    torch.testing.assert_close(*results, check_device=False, rtol=1e-3, atol=1e-3)


@pytest.mark.cuda
@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda x: x + torch.ones(3), "same device"),
        (lambda x: x @ torch.ones(3, 3), "same device"),
        (lambda x: functional.conv2d(x[None], torch.ones(1, 1, 1, 1)), "should be the same|same device"),
        (lambda x: x.uniform_(generator=torch.Generator()), "device type for generator"),
        (lambda x: x.numpy(), "can't convert cuda"),
    ],
)
def test_mixed_devices_are_caught(mistake, message):
    with pytest.raises((RuntimeError, TypeError), match=message):
        mistake(torch.ones(3, 3, device=CUDA))


@pytest.mark.cuda
@pytest.mark.filterwarnings("ignore:Synchronization debug mode")
@pytest.mark.parametrize(
    "mistake", [lambda x: x.sum().item(), lambda x: x[x > 0], lambda x: x.cpu(), lambda x: x.new_tensor([1, 2])]
)
def test_a_host_synchronisation_is_caught(mistake):
    values = torch.ones(3, device=CUDA)
    torch.cuda.set_sync_debug_mode("error")
    try:
        values.add_(1)
        with pytest.raises(RuntimeError, match="synchronizing CUDA operation"):
            mistake(values)
    finally:
        torch.cuda.set_sync_debug_mode("default")


@pytest.mark.cuda
def test_reading_a_value_in_a_capture_is_caught():
    assert "not permitted when stream is capturing" in on_stand_in("-c", ITEM_IN_CAPTURE).stdout


@pytest.mark.cuda
def test_a_capture_does_no_work_and_a_replay_keeps_python_s_values_and_addresses():
    total, step, graph = torch.zeros((), device=CUDA), 1, torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        total.add_(step)
    assert total.item() == 0
    captured, total, step = total, total.clone(), 10
    graph.replay()
    graph.replay()
    assert (captured.item(), total.item()) == (2, 0)


@pytest.mark.cuda
def test_it_names_itself_and_rounds_to_tf32_on_request():
    result = on_stand_in("--round-tf32", "-c", ROUNDING)
    assert result.stdout.splitlines() == [f"Stand-in sm_80 {1 + 2**-12}", "Stand-in sm_80 1.0"]
    assert "no GPU" in result.stderr


def test_no_stored_result_was_made_on_it(reference):
    files = [file for folder in (reference, ROOT / "tests" / "released") for file in folder.rglob("*")]
    contents = {file: file.read_bytes() for file in files if file.is_file()}
    assert any(b'"device": "CPU' in content or b'"device":"CPU' in content for content in contents.values())
    assert [file for file, content in contents.items() if cuda_stand_in.NAME.encode() in content] == []
