"""The rows beyond Table 1: their cost, and resuming, bf16 and compiling them."""

import io
from functools import partial

import pytest
import torch

from bench.launch.counting import count_rows, state_bytes
from bench.launch.estimate import count_run
from bench.training.randomness import generator_states, restore_generators
from bench.training.trainer_copy import distance, outcome_after
from tests.support import tiny_plan
from tests.training.trainers import DISTINCT_LATER_ROWS, LATER_ROWS, losses_of, shortened, trainer_for

# By hand, without and with QUB. A forward pass is 1, a backward pass to the images 1, and one to the weights 2.
ATTACK, TRAINED = 1 + 1, 1 + 2
ONE_STEP = ATTACK + TRAINED
COSTS = {
    **dict.fromkeys(["fgsm", "zerograd", "rs-aaer", "n-aaer", "atas"], (ONE_STEP, ONE_STEP + TRAINED)),
    "multigrad": (3 * ATTACK + TRAINED, 3 * ATTACK + 2 * TRAINED),
    "sora": (ONE_STEP, ONE_STEP + TRAINED + 1),
    # The regulariser trains through the attack's forward pass.
    **dict.fromkeys(["liet", "tdat"], (ONE_STEP + 2, ONE_STEP + 2 + TRAINED)),
    "fgsm-pco": (ONE_STEP + 2 + TRAINED, ONE_STEP + 2 + 2 * TRAINED),
    "fgsm-rs-cs": (ONE_STEP + TRAINED, ONE_STEP + 2 * TRAINED),
    # QUB shares their clean pass.
    "fgsm-law": (ONE_STEP + TRAINED,) * 2,
    "mart": (10 * ATTACK + 2 * TRAINED,) * 2,
    "pgd-at-awp": (10 * ATTACK + 1 + 2 * TRAINED, 10 * ATTACK + 1 + 3 * TRAINED),
    "trades-awp": (1 + 10 * ATTACK + 2 * 3 * TRAINED, None),
}


def test_each_row_s_counted_cost_is_the_count_by_hand(tmp_path):
    """It is counted on meta tensors, so no row reads a value either."""
    plan = tiny_plan(tmp_path, ",".join(DISTINCT_LATER_ROWS), "train.epochs=20", "train.crop_padding=2")
    counted = {spec.row.name: count_run(plan, spec) for spec in plan.specs}
    assert {row: counts.passes / (20 * 256) for row, counts in counted.items()} == {
        row: COSTS[row.partition("+")[0]]["+" in row] for row in DISTINCT_LATER_ROWS
    }
    states = count_rows(state_bytes, plan, plan.specs)
    assert states["atas"] == 256 * (12 * 12 + 1) * 4
    assert all(size for row, size in states.items() if row.startswith(("sora", "liet", "tdat")))


@pytest.mark.parametrize("row", LATER_ROWS)
def test_a_row_resumes_to_the_same_bits(row):
    uninterrupted, resumed = (shortened(trainer_for(row, batch_size=4, samples=10, epochs=3)) for _ in range(2))
    losses_of(uninterrupted, len(uninterrupted.batches) + 1)
    file = io.BytesIO()
    torch.save([uninterrupted.state(), generator_states(uninterrupted.noise)], file)
    expected = outcome_after(uninterrupted, uninterrupted.length - uninterrupted.position)

    state, generators = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    resumed.restore(state)
    restore_generators(generators, resumed.noise)
    assert distance(expected, outcome_after(resumed, resumed.length - resumed.position)) == 0


@pytest.mark.parametrize("row", COSTS)
def test_bf16_follows_fp32(row):
    exact, reduced = (trainer_for(row, precision=precision, batch_size=16) for precision in ("fp32", "bf16"))
    exact.method.steps = reduced.method.steps = 2
    assert losses_of(reduced, 1) == pytest.approx(losses_of(exact, 1), rel=0.03)


def test_shifted_weights_reach_a_compiled_network(monkeypatch):
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend="aot_eager"))
    eager, compiled = (trainer_for("pgd-at-awp", batch_size=8, compile=choice) for choice in (False, True))
    for trainer in (eager, compiled):
        trainer.method.steps, trainer.method.awp_size = 1, 0.1
    assert losses_of(compiled) == pytest.approx(losses_of(eager), rel=1e-3)
    torch.testing.assert_close(compiled.result.state_dict(), eager.result.state_dict(), atol=1e-4, rtol=0)
