"""Two processes against one, in float64."""

import subprocess
import sys

import pytest
import torch

from bench.core.errors import BadInput
from tests.support import environment, tiny_plan, write
from tests.training import split_trials

SIZE = 2
LONER = """
from methods import register
from methods.fgsm import FGSM

@register("loner", splits=False)
class Loner(FGSM): ...
"""


@pytest.fixture(scope="module", autouse=True)
def in_float64():
    torch.set_default_dtype(torch.float64)
    yield
    torch.set_default_dtype(torch.float32)


@pytest.fixture(scope="module")
def by_rank(tmp_path_factory):
    folder = tmp_path_factory.mktemp("group")
    command = [sys.executable, "-m", split_trials.__name__, str(folder)]
    processes = [subprocess.Popen([*command, str(rank), str(SIZE)], env=environment()) for rank in range(SIZE)]
    try:
        assert [process.wait(600) for process in processes] == [0] * SIZE
    finally:
        for process in processes:
            process.kill()
    return [torch.load(folder / f"{rank}.pt") for rank in range(SIZE)]


def assert_alike(first, second, tolerance):
    # Settings are among a method's state, and may be text.
    first, second = ({**each, "method": without_text(each["method"])} for each in (first, second))
    torch.testing.assert_close(first, second, rtol=0, atol=tolerance)


def without_text(state):
    return {name: value for name, value in state.items() if not isinstance(value, str)}


# One test, so that the processes start once however the tests are shared among workers.
@pytest.mark.slow
def test_a_process_group(by_rank, subtests):
    first, other = by_rank[0], by_rank[-1]
    alone = split_trials.equal_trials(None)
    assert len(split_trials.SPLIT_ROWS) == 28
    for name in alone:
        with subtests.test(f"{name} has the weights, state, losses and cost of one process"):
            assert_alike(first[name], alone[name], 1e-9)
    for name in (*alone, "batch norm", "careless dropout"):
        with subtests.test(f"{name} leaves the same bits in every process"):
            assert_alike(first[name], other[name], 0)

    with subtests.test("BatchNorm sees one share, with all versions of its images"):
        trainer = split_trials.trainer_of("fgsm", None, model=split_trials.batch_norm)
        for rank in range(SIZE):
            share = trainer.example[rank::SIZE]
            expected = trainer.learner.model(torch.cat([share, share / 2])).view(2, -1, 5)
            torch.testing.assert_close(first["normalised"].view(2, 8, 5)[:, rank::SIZE], expected)
    with subtests.test("each image of each pass has its own dropout"):
        assert len(first["dropped"].unique(dim=0)) == 16
    with subtests.test("a method that differs between processes is refused by name"):
        assert "Unseeded cannot be split" in first["unseeded"]


def test_what_cannot_be_split_is_refused_at_launch(tmp_path):
    plugins = [write(tmp_path / "loner.py", LONER)]
    with pytest.raises(BadInput, match="loner cannot be split"):
        tiny_plan(tmp_path, "fgsm,loner", "train.processes=2", plugins=plugins)
    plan = tiny_plan(tmp_path, "fgsm,loner", "train.processes=2", "methods.loner.train.processes=1", plugins=plugins)
    assert [spec.recipe.train.processes for spec in plan.specs] == [2, 1]
    with pytest.raises(BadInput, match="fewer than 2 images for each of 33"):
        tiny_plan(tmp_path, "fgsm", "train.processes=33")
