import random
import sys
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.utils._pytree import tree_leaves

from bench.core.worker_context import Stopped
from bench.records.published import table1
from bench.training.build import run_every_batch_shape
from bench.training.graphs.replayer import CudaRecorder
from bench.training.graphs.verification import try_graphs
from bench.training.randomness import generator_states
from methods import Method
from tests.support import (
    CUDA,
    CUDA_MODEL,
    TINY_FLAGS,
    fingerprint,
    finished,
    on_stand_in,
    read_csv,
    tiny_plan,
    work_here,
    write,
)
from tests.training.trainers import DISTINCT_LATER_ROWS, ROWS, VARIANTS, losses_of, shortened, trainer_for

GRAPHED_ROWS = [row for row in (*table1(), *DISTINCT_LATER_ROWS) if ROWS[row].entry.graphs]
GRAPHED_VARIANTS = [key for key, row in VARIANTS.items() if row.entry.graphs]
GRAPHS = "execution.graphs=true"
DETERMINISTIC = "execution.deterministic=true"
# Five full batches and a short one.
SIZES = {"batch_size": 4, "samples": 22}

LATE_PLUGIN = """
import torch
from methods import Method, register

@register("late", qub=False, graphs=True)
class Late(Method):
    def prepare(self, setup):
        self.seen = 0

    def perturb(self, step):
        if step.epoch:
            {fault}
        return step.project(step.images + step.noise.uniform(step.eps / (1 + self.seen)))
"""

FULL_CARD = """
import torch
from bench.training.graphs.replayer import CudaRecorder

total = torch.ones(2, device="cuda")
torch.empty(62 * 2**20, dtype=torch.uint8, device="cuda")
print(torch.cuda.memory_reserved() // 2**20, "MiB reserved")
replay = CudaRecorder(torch.Generator("cuda"))(lambda: total.add_(2 * total))
replay()
print(total.tolist())
"""

cuda_trainer = partial(trainer_for, device=CUDA)


def two_passes(row):
    """The options for two passes over the data. Free-AT replays each batch twice, where its default is eight times."""
    if row.startswith("free-at"):
        return {"epochs": 4, "method": (ROWS | VARIANTS)[row].entry.method(replays=2)}
    return {"epochs": 2}


def everything(trainer, batches):
    for _ in range(batches):
        trainer.advance()
    leaves = tree_leaves([trainer.drain(), trainer.state(), generator_states(trainer.noise)])
    return [leaf.tolist() if isinstance(leaf, torch.Tensor) else leaf for leaf in leaves]


def test_all_methods_but_two_allow_graphs():
    assert {row.entry.name for row in ROWS.values() if not row.entry.graphs} == {"nuat", "liet"}


@pytest.mark.cuda
@pytest.mark.usefixtures("deterministic")
@pytest.mark.parametrize(("number", "row"), list(enumerate(GRAPHED_ROWS + GRAPHED_VARIANTS)))
def test_a_graphed_row_equals_eager_training_bit_for_bit(replays, number, row):
    # Each method meets every schedule, in one of its three rows.
    recipe = {"schedule": ("step", "one-cycle", "triangular")[number % 3], "milestones": (0.3, 0.7), **SIZES}
    recipe |= {"weight_averaging": 0.9, "label_smoothing": 0.1}
    eager = shortened(cuda_trainer(row, **recipe, **two_passes(row)))
    eager.fuse_optimizers(True)
    expected = everything(eager, eager.length)

    graphed = shortened(cuda_trainer(row, **recipe, **two_passes(row)))
    assert try_graphs(graphed, allowed=True) is None
    replays.clear()
    assert everything(graphed, graphed.length) == expected
    assert len(replays) == 8 * graphed.method.replays


@pytest.mark.cuda
@pytest.mark.usefixtures("deterministic")
@pytest.mark.parametrize(
    ("row", "recipe"),
    [
        ("n-fgsm+qub-decreasing", {"optimizer": "adam"}),
        ("n-fgsm+qub-decreasing", {"precision": "bf16"}),
        ("n-fgsm+qub-decreasing", {"model": "small-cnn"}),
        ("pgd-at", {"norm": "l2"}),
        ("trades", {"norm": "l2"}),
        ("sora", {}),  # without smoothing, it takes a gradient from the training backward pass
    ],
)
def test_graphs_under_adam_bf16_dropout_and_l2(row, recipe):
    eager = shortened(cuda_trainer(row, epochs=2, **SIZES, **recipe))
    eager.fuse_optimizers(True)
    expected = everything(eager, 12)
    graphed = shortened(cuda_trainer(row, epochs=2, **SIZES, **recipe))
    assert try_graphs(graphed, allowed=True) is None
    assert everything(graphed, 12) == expected


@pytest.mark.parametrize("optimizer", ["sgd", "adam"])
def test_a_fused_optimiser_takes_the_same_steps_from_a_state_in_another_layout(optimizer):
    plain, fused = (trainer_for("no-at", "tiny-cnn", (3, 32, 32), optimizer=optimizer, **SIZES) for _ in range(2))
    losses_of(plain, 2)
    state = torch.utils._pytree.tree_map_only(torch.Tensor, lambda each: each.contiguous().clone(), plain.state())
    fused.fuse_optimizers(True)
    fused.restore(state)
    assert losses_of(fused, 3) == pytest.approx(losses_of(plain, 3), rel=1e-4)
    torch.testing.assert_close(fused.result.state_dict(), plain.result.state_dict(), atol=1e-4, rtol=0)


@pytest.mark.cuda
@pytest.mark.parametrize("row", ["elle-a+qub-decreasing@max_weight=4", "fgsm-uap", "free-at@replays=2"])
def test_a_graphed_run_resumes_to_the_same_bits_and_says_how_it_ran(tmp_path, row):
    settings = GRAPHS, DETERMINISTIC, "train.batch_size=40", "train.epochs=2", "eval.attacks=sa"
    (uninterrupted,) = finished(tiny_plan(tmp_path / "uninterrupted", row, *settings), device=CUDA)
    plan = tiny_plan(tmp_path, row, *settings)
    run = plan.folder(plan.specs[0])
    with pytest.raises(Stopped):
        work_here(plan, stop=run.resume_file.exists, save_every=0, device=CUDA)
    finished(plan, device=CUDA)
    assert fingerprint(run) == fingerprint(uninterrupted)
    assert [part.ways for part in run.training().slices] == [["CUDA graphs", "deterministic kernels"]] * 2
    assert work_here(tiny_plan(tmp_path, row, *settings[1:])) == []


@pytest.mark.cuda
def test_a_run_may_begin_with_graphs_and_end_without(cli):
    plan = tiny_plan("results", "fgsm-uap", GRAPHS)
    with pytest.raises(Stopped):
        work_here(plan, stop=plan.folder(plan.specs[0]).resume_file.exists, save_every=0, device=CUDA)
    finished(tiny_plan("results", "fgsm-uap"))
    cli("report", "--no-figures")
    (line,) = read_csv(plan.experiment_dir / "leaderboard.csv")
    assert ", CUDA graphs then CPU" in line["timed_on"]


class Misbehaving(Method):
    def __init__(self, fault):
        self.fault = fault

    def prepare(self, setup):
        self.count = 0
        self.recent = [setup.zeros()]
        self.longer = setup.zeros(1)

    def perturb(self, step):
        return step.images * (1 + 0.01 * (self.fault(self, step) or 0))


@pytest.mark.cuda
@pytest.mark.usefixtures("deterministic")
@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        (lambda self, step: step.images.mean().item(), "needs the host"),
        (lambda self, step: len(step.labels[step.labels > 1]), "needs the host"),
        (lambda self, step: setattr(self, "count", self.count + 1), "changes self.count"),
        (lambda self, step: self.recent.append(step.images.mean()), "changes self.recent"),
        (lambda self, step: setattr(self, "longer", self.longer.repeat(2)), "changes self.longer"),
        (lambda self, step: random.random(), "Python's random generator"),
        (lambda self, step: np.random.rand(), "NumPy's random generator"),
        (lambda self, step: step.batch_index > 300, "step.batch_index"),
        (lambda self, step: step.batch_index % 100 == 0, "step.batch_index"),
        (lambda self, step: 0.5 * step.batch_index, "step.batch_index"),
    ],
)
def test_what_a_graph_cannot_repeat_is_refused_and_leaves_no_trace(fault, reason):
    outcomes = []
    for attempt in (False, True):
        random.seed(0)
        np.random.seed(0)
        trainer = cuda_trainer("no-at", method=Misbehaving(fault), **SIZES)
        if attempt:
            assert reason in try_graphs(trainer, allowed=True)
        outcomes.append(everything(trainer, 6))
    assert outcomes[0] == outcomes[1]


@pytest.mark.cuda
def test_verification_catches_what_the_host_checks_miss():
    def hidden(_, step):  # it depends on the batch, by a way that nothing watches
        return trainer.position

    trainer = cuda_trainer("no-at", method=Misbehaving(hidden), **SIZES)
    assert "trial steps" in try_graphs(trainer, allowed=True)
    assert trainer.replayer is None


@pytest.mark.cuda
def test_nuat_would_be_refused_even_if_it_allowed_graphs():
    assert "svd" in try_graphs(cuda_trainer("nuat", **SIZES), allowed=True)


def test_a_cpu_trains_eagerly_and_says_nothing_about_graphs(capsys, tmp_path):
    (run,) = finished(tiny_plan(tmp_path, "no-at", GRAPHS))
    assert "graphs" not in capsys.readouterr().err
    assert run.training().slices[0].ways == []


@pytest.mark.cuda
def test_a_method_that_does_not_allow_graphs_trains_eagerly(capsys, tmp_path):
    (run,) = finished(tiny_plan(tmp_path, "nuat", GRAPHS), device=CUDA)
    assert "not registered with graphs=True" in capsys.readouterr().err
    assert run.training().slices[0].ways == []


@pytest.mark.cuda
def test_a_run_that_nearly_fills_its_card_trains_eagerly(monkeypatch, capsys, tmp_path):
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _=None: (1024, 2**34))
    (run,) = finished(tiny_plan(tmp_path, "n-fgsm", GRAPHS), device=CUDA)
    assert "too little free memory" in capsys.readouterr().err
    assert run.training().slices[0].ways == []


@pytest.mark.cuda
def test_a_torch_that_lacks_their_private_names_trains_eagerly(monkeypatch, capsys, tmp_path):
    monkeypatch.setitem(sys.modules, "bench.training.graphs.verification", None)  # which makes its import fail
    finished(tiny_plan(tmp_path, "n-fgsm", GRAPHS), device=CUDA)
    assert "this torch lacks a name that they need" in capsys.readouterr().err


@pytest.mark.cuda
def test_the_default_protocol_replays_graphs(tmp_path):
    settings = "data.name=digits", "model.name=digits-cnn", "train.batch_size=32", "train.precision=fp32", "seeds=0"
    (run,) = finished(tiny_plan(tmp_path, "n-fgsm", *settings, protocol="cifar10"), device=CUDA)
    assert run.training().slices[0].ways == ["CUDA graphs"]


@pytest.mark.cuda
def test_a_replay_waits_for_the_stream_of_its_capture(monkeypatch):
    """Without that, a busy card can draw the first replay's noise from the wrong offset."""
    waits = []
    monkeypatch.setattr(torch.cuda.Stream, "wait_stream", lambda stream, other: waits.append((stream, other)))
    captured_on = []
    total = torch.ones(2, device=CUDA)

    def work():
        captured_on.append(torch.cuda.current_stream())
        total.add_(1)

    CudaRecorder(torch.Generator(CUDA))(work)
    assert waits == [(torch.cuda.current_stream(), *captured_on)]


@pytest.mark.cuda
def test_a_refusal_in_a_later_epoch_changes_nothing(tmp_path):
    plugins = [write(tmp_path / "late.py", LATE_PLUGIN.format(fault="self.seen += 1"))]
    (eager,) = finished(tiny_plan(tmp_path / "eager", "late", DETERMINISTIC, plugins=plugins), device=CUDA)
    (graphed,) = finished(tiny_plan(tmp_path, "late", GRAPHS, DETERMINISTIC, plugins=plugins), device=CUDA)
    assert ["CUDA graphs" in part.ways for part in graphed.training().slices] == [True, False]
    losses = [[epoch.loss for epoch in run.training().history] for run in (graphed, eager)]
    assert losses[0] == pytest.approx(losses[1], rel=1e-5)


@pytest.mark.cuda
def test_after_a_failed_capture_the_run_goes_on_in_a_new_process_without_graphs(cli, tmp_path):
    source = LATE_PLUGIN.format(fault="step.images.mean().item()")
    source += "import os\nopen('loaded-by', 'a').write(f'{os.getpid()} ')\n"
    plugin = write(tmp_path / "late.py", source)
    assert cli("run", "--grid", "late", "--plugin", plugin, "--set", GRAPHS, *TINY_FLAGS).status == 0
    assert len(set((tmp_path / "loaded-by").read_text().split())) == 3  # this process, and two workers
    plan = tiny_plan("results", "late", plugins=[plugin])
    run = plan.folder(plan.specs[0])
    assert "stream is capturing" in run.no_graphs_file.read_text()
    assert run.training().slices[-1].ways == []


@pytest.mark.cuda
def test_a_lack_of_memory_in_a_capture_fails_the_run_and_says_nothing_about_graphs(tmp_path):
    fault = "torch.cuda.is_current_stream_capturing() and step.images.new_empty(2**40)"
    plan = tiny_plan(tmp_path, "late", GRAPHS, plugins=[write(Path("late.py"), LATE_PLUGIN.format(fault=fault))])
    (cause,) = work_here(plan, device=CUDA)
    assert cause.startswith("OutOfMemoryError")
    assert not plan.folder(plan.specs[0]).no_graphs_file.exists()


@pytest.mark.cuda
def test_a_capture_prints_nothing(capfd):
    assert try_graphs(cuda_trainer("n-fgsm", **SIZES), allowed=True) is None
    assert capfd.readouterr().err == ""


@pytest.mark.cuda
def test_a_capture_finds_room_on_a_card_that_is_full_of_cached_memory():
    assert on_stand_in("--mib", 65, "-c", FULL_CARD).stdout == "64 MiB reserved\n[3.0, 3.0]\n"


@pytest.mark.cuda
@pytest.mark.usefixtures("deterministic")
@pytest.mark.parametrize("row", GRAPHED_ROWS)
def test_graphs_follow_eager_training_in_bf16_on_colour_images(row):
    recipe = {"schedule": "one-cycle", **SIZES}
    outcomes = []
    for graphs in (False, True):
        trainer = shortened(trainer_for(row, CUDA_MODEL, (3, 32, 32), CUDA, "bf16", **recipe, **two_passes(row)))
        run_every_batch_shape(trainer)
        if graphs:
            assert try_graphs(trainer, allowed=True) is None
        else:
            trainer.fuse_optimizers(True)
        outcomes.append((losses_of(trainer, trainer.length), trainer.learner.counters.passes))
    assert outcomes[0] == outcomes[1]
