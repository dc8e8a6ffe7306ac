import random

import numpy as np
import pytest
import torch
from torch.utils._pytree import tree_leaves

from bench.schema.published import table1
from bench.schema.settings import Execution
from bench.system.workplace import Restart, Stopped
from bench.training.assembly import training_kernels
from bench.training.graphs.rehearsal import try_graphs
from bench.training.randomness import generator_states
from bench.training.warm_up import rehearse
from methods import Method
from tests.support import TINY_FLAGS, fingerprint, finished, read_csv, tiny_plan, work_here, write
from tests.training import stand_in
from tests.training.trainers import DISTINCT_LATER_ROWS, ROWS, losses_of, shortened, trainer_for

GRAPHED_ROWS = [row for row in (*table1(), *DISTINCT_LATER_ROWS) if ROWS[row].entry.graphs]
GRAPHS = "execution.graphs=true"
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
            {misdeed}
        return step.project(step.images + step.noise.uniform(step.eps / (1 + self.seen)))
"""


@pytest.fixture
def recorders(monkeypatch):
    return stand_in.install(monkeypatch)


def everything(trainer, batches):
    for _ in range(batches):
        trainer.advance()
    leaves = tree_leaves([trainer.drain(), trainer.state(), generator_states(trainer.noise)])
    return [leaf.tolist() if isinstance(leaf, torch.Tensor) else leaf for leaf in leaves]


def test_all_methods_but_two_allow_graphs():
    assert {row.entry.name for row in ROWS.values() if not row.entry.graphs} == {"nuat", "liet"}


@pytest.mark.parametrize(("number", "row"), list(enumerate(GRAPHED_ROWS)))
def test_a_graphed_row_equals_eager_training_bit_for_bit(recorders, number, row):
    # Each method meets every schedule, in one of its three rows.
    recipe = {"schedule": ("step", "one-cycle", "triangular")[number % 3], "milestones": (0.3, 0.7), **SIZES}
    recipe |= {"epochs": 16 if row.startswith("free-at") else 2, "weight_averaging": 0.9, "label_smoothing": 0.1}
    eager = shortened(trainer_for(row, **recipe))
    eager.fuse_optimizers(True)
    expected = everything(eager, eager.length)

    graphed = shortened(trainer_for(row, **recipe))
    assert try_graphs(graphed, allowed=True) is None
    recorders[0].replays = 0
    assert everything(graphed, graphed.length) == expected
    assert recorders[0].replays == 8 * graphed.method.replays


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
def test_graphs_under_adam_bf16_dropout_and_l2(recorders, row, recipe):
    eager = shortened(trainer_for(row, epochs=2, **SIZES, **recipe))
    eager.fuse_optimizers(True)
    expected = everything(eager, 12)
    graphed = shortened(trainer_for(row, epochs=2, **SIZES, **recipe))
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


@pytest.mark.parametrize("row", ["elle-a+qub-decreasing@max_weight=4", "fgsm-uap", "free-at@replays=2"])
def test_a_graphed_run_resumes_to_the_same_bits_and_says_how_it_ran(recorders, tmp_path, row):
    settings = GRAPHS, "train.batch_size=40", "train.epochs=2", "eval.attacks=sa"
    (calm,) = finished(tiny_plan(tmp_path / "calm", row, *settings))
    plan = tiny_plan(tmp_path, row, *settings)
    run = plan.folder(plan.specs[0])
    with pytest.raises(Stopped):
        work_here(plan, stop=run.resume_file.exists, save_every=0)
    finished(plan)
    assert fingerprint(run) == fingerprint(calm)
    assert [part.ways for part in run.training().slices] == [["CUDA graphs"]] * 2
    assert '"format": 2' in run.training_file.read_text()
    assert work_here(tiny_plan(tmp_path, row, *settings[1:])) == []


def test_a_run_may_begin_with_graphs_and_end_without(recorders, cli, tmp_path):
    plan = tiny_plan("results", "fgsm-uap", GRAPHS)
    with pytest.raises(Stopped):
        work_here(plan, stop=plan.folder(plan.specs[0]).resume_file.exists, save_every=0)
    finished(tiny_plan("results", "fgsm-uap"))
    cli("report", "--no-figures")
    (line,) = read_csv(plan.table / "leaderboard.csv")
    assert ", CUDA graphs then CPU" in line["timed_on"]


class Misbehaving(Method):
    def __init__(self, misdeed):
        self.misdeed = misdeed

    def prepare(self, setup):
        self.count = 0
        self.recent = [setup.zeros()]
        self.longer = setup.zeros(1)

    def perturb(self, step):
        return step.images * (1 + 0.01 * (self.misdeed(self, step) or 0))


@pytest.mark.parametrize(
    ("misdeed", "reason"),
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
def test_what_a_graph_cannot_repeat_is_refused_and_leaves_no_trace(recorders, misdeed, reason):
    outcomes = []
    for attempt in (False, True):
        random.seed(0)
        np.random.seed(0)
        trainer = trainer_for("no-at", method=Misbehaving(misdeed), **SIZES)
        if attempt:
            assert reason in try_graphs(trainer, allowed=True)
        outcomes.append(everything(trainer, 6))
    assert outcomes[0] == outcomes[1]


def test_the_rehearsal_catches_what_the_structure_hides(recorders):
    def hidden(_, step):  # it depends on the batch, by a way that nothing watches
        return trainer.position

    trainer = trainer_for("no-at", method=Misbehaving(hidden), **SIZES)
    assert "rehearsal" in try_graphs(trainer, allowed=True)
    assert trainer.replayer is None


def test_nuat_would_be_refused_even_if_it_allowed_graphs(recorders):
    assert "svd" in try_graphs(trainer_for("nuat", **SIZES), allowed=True)


def test_without_a_gpu_or_a_method_s_consent_training_is_eager(monkeypatch, capsys, tmp_path):
    (run,) = finished(tiny_plan(tmp_path, "no-at", GRAPHS))
    assert "this device has none" in capsys.readouterr().err
    stand_in.install(monkeypatch)
    (other,) = finished(tiny_plan(tmp_path, "nuat", GRAPHS))
    assert "not registered with graphs=True" in capsys.readouterr().err
    assert [each.training().slices[0].ways for each in (run, other)] == [[], []]


def test_a_refusal_in_a_later_epoch_changes_nothing(recorders, tmp_path):
    plugins = [write(tmp_path / "late.py", LATE_PLUGIN.format(misdeed="self.seen += 1"))]
    (eager,) = finished(tiny_plan(tmp_path / "eager", "late", plugins=plugins))
    (graphed,) = finished(tiny_plan(tmp_path, "late", GRAPHS, plugins=plugins))
    assert [part.ways for part in graphed.training().slices] == [["CUDA graphs"], []]
    losses = [[epoch.loss for epoch in run.training().history] for run in (graphed, eager)]
    assert losses[0] == pytest.approx(losses[1], rel=1e-5)


def test_a_failed_capture_asks_for_a_new_process_in_which_graphs_are_off(recorders, tmp_path):
    plugins = [write(tmp_path / "late.py", LATE_PLUGIN.format(misdeed="step.images.mean().item()"))]
    plan = tiny_plan(tmp_path, "late", GRAPHS, plugins=plugins)
    with pytest.raises(Restart):
        work_here(plan, save_every=0)
    (run,) = finished(plan)
    assert "stream is capturing" in run.no_graphs_file.read_text()
    assert run.training().slices[-1].ways == []


def test_a_local_worker_is_restarted_after_a_failed_capture(cli, tmp_path):
    source = LATE_PLUGIN.format(misdeed="pass") + (
        "import os\n"
        "from bench.training.graphs import recorder\n"
        "recorder.recorder_for = lambda _: lambda work: 1 / 0\n"
        "open('loaded-by', 'a').write(f'{os.getpid()} ')\n"
    )
    flags = "--grid", "late", "--plugin", write(tmp_path / "late.py", source), "--set", GRAPHS, *TINY_FLAGS
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("bench.training.graphs.recorder.recorder_for", None)  # so that the plug-in's change is undone
        assert cli("run", *flags).status == 0
    assert len(set((tmp_path / "loaded-by").read_text().split())) == 3


@pytest.mark.cuda
@pytest.mark.parametrize("row", GRAPHED_ROWS)
def test_real_graphs_pass_their_rehearsal_and_follow_eager_training(row):
    recipe = {"epochs": 16 if row.startswith("free-at") else 2, "schedule": "one-cycle", **SIZES}
    outcomes = []
    for graphs in (False, True):
        trainer = shortened(trainer_for(row, "resnet18", (3, 32, 32), torch.device("cuda"), "bf16", **recipe))
        with training_kernels(Execution(deterministic=True)):
            rehearse(trainer)
            if graphs:
                assert try_graphs(trainer, allowed=True) is None
            else:
                trainer.fuse_optimizers(True)
            outcomes.append((losses_of(trainer, trainer.length), trainer.learner.accounts.passes))
    assert outcomes[0] == outcomes[1]
