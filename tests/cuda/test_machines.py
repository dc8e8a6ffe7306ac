"""Whole runs on the CUDA path: on other cards than the usual one, and with other models and data."""

from pathlib import Path

import pytest

from bench.data import dataset
from bench.training.loader import StreamedBatches
from tests.support import CUDA, TINY_FLAGS, fingerprint, finished, on_stand_in, tiny_plan, write

pytestmark = pytest.mark.cuda

# It notes the card that each process trains on.
NOTING_PLUGIN = """
import os
from pathlib import Path
from methods import register
from methods.table1.fgsm_pgi import Table1FGSMPGI

@register("noting", qub=False)
class Noting(Table1FGSMPGI):
    def loss(self, step):
        if step.images.is_cuda:
            card = os.environ["CUDA_VISIBLE_DEVICES"].split(",")[step.images.device.index]
            Path({folder!r}, f"card-{{card}}").write_text(str(os.getpid()))
        return super().loss(step)
"""
VIT = """
from bench.models.vit import VisionTransformer

def vit():
    return VisionTransformer((1, 8, 8), 10, width=16, depth=1, heads=2)
"""
# Scores a trained network on an empty card, and again once a tensor has taken nearly all of it.
CROWDED = """
import torch
from tests.support import CUDA, finished, tiny_plan, work_here

(run,) = finished(tiny_plan("results", "no-at"), device=CUDA)
plan = tiny_plan("results", "no-at", "eval.attacks=pgd20", "eval.size=200")
torch.cuda.empty_cache()
ballast = []
try:
    while True:
        ballast.append(torch.empty(2**14, dtype=torch.uint8, device=CUDA))
except torch.OutOfMemoryError:
    del ballast[-16:]
while any(causes := work_here(plan, device=CUDA)):
    print(causes[0].partition(":")[0])
    del ballast[-64:]
print(run.score(plan.measurements[-1]).accuracy)
"""


def run_on(machine, grid, *settings, flags=()):
    """Return what `bench.run` printed, and its runs."""
    assignments = [f"--set={setting}" for setting in settings]
    result = on_stand_in(*machine.split(), "-m", "bench.run", "--grid", grid, *TINY_FLAGS, *assignments, *flags)
    plan = tiny_plan("results", grid, *settings, plugins=flags[1:])
    return result, [plan.folder(spec) for spec in plan.specs]


@pytest.mark.parametrize(("setting", "ways"), [("seeds=0,1", []), ("train.processes=2", ["2 processes"])])
def test_two_cards_each_get_a_worker_or_a_part_of_a_split_run(tmp_path, setting, ways):
    plugin = write(tmp_path / "noting.py", NOTING_PLUGIN.format(folder=str(tmp_path)))
    _, runs = run_on("--cards 2", "noting", setting, flags=["--plugin", plugin])
    assert len({Path(f"card-{card}").read_text() for card in (0, 1)}) == 2
    for run in runs:
        (part,) = run.training().slices
        assert (part.device, part.sharing, part.ways) == ("Stand-in sm_80", 1, ways)
        clean, attacked = (run.score(measurement).accuracy for measurement in run.requested())
        assert clean > max(attacked, 30)


def test_a_card_without_bf16_trains_and_attacks_in_fp32():
    _, (run,) = run_on("--capability 75", "n-fgsm", "train.precision=auto", "eval.search=tf32")
    assert (run.training().slices[0].device, run.training().precision) == ("Stand-in sm_75", "fp32")
    assert run.score(run.requested()[-1]).searches == {"fp32"}


def test_a_nearly_full_card_gives_an_error_or_the_true_score():
    *errors, accuracy = on_stand_in("--mib", 128, "-c", CROWDED).stdout.split()
    plan = tiny_plan("roomy", "no-at", "eval.attacks=pgd20", "eval.size=200")
    (run,) = finished(plan, device=CUDA)
    assert set(errors) == {"OutOfMemoryError"}
    assert float(accuracy) == pytest.approx(run.score(plan.measurements[-1]).accuracy, abs=2)


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_a_vit_learns_with_graphs_and_is_attacked(tmp_path, precision):
    recipe = "optimizer=adamw", "lr=0.01", "epochs=6", f"precision={precision}"
    settings = f"model.name={write(tmp_path / 'net.py', VIT)}:vit", "data.train_size=none", "execution.graphs=true"
    plan = tiny_plan(tmp_path, "no-at", *settings, *(f"train.{setting}" for setting in recipe))
    (run,) = finished(plan, device=CUDA)
    clean, attacked = (run.score(measurement).accuracy for measurement in plan.measurements)
    assert run.training().slices[0].ways == ["CUDA graphs"]
    assert clean > 40 > attacked


@pytest.mark.parametrize("graphs", ["false", "true"])
def test_streamed_data_gives_the_bits_of_data_on_the_card(monkeypatch, graphs):
    settings = f"execution.graphs={graphs}", "execution.deterministic=true", "train.crop_padding=1"
    (resident,) = finished(tiny_plan("resident", "fgsm-pgi", *settings), device=CUDA)
    plan = tiny_plan("streamed", "fgsm-pgi", *settings)
    devices, get = set(), StreamedBatches.get

    def noted(*arguments):
        batch = get(*arguments)
        devices.add(batch.images.device.type)
        return batch

    monkeypatch.setattr(dataset, "MAX_BYTES", 0)
    monkeypatch.setattr(StreamedBatches, "get", noted)
    (streamed,) = finished(plan, device=CUDA)
    assert devices == {"cuda"}
    assert fingerprint(streamed) == fingerprint(resident)
