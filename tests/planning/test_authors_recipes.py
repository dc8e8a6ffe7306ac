"""Each method's own CIFAR-10 recipe, against torch's schedulers as its authors call them."""

from functools import partial

import pytest
import torch
from torch.optim.lr_scheduler import CyclicLR, MultiStepLR, OneCycleLR

from bench.core.errors import BadInput
from bench.planning import rows
from bench.planning.grid import registered_rows
from bench.planning.planner import make_plan
from bench.planning.protocol import is_packaged, load_protocol, packaged_protocols
from bench.plugins.registry import load_methods
from bench.records.columns import column_key
from bench.records.published import AUTHORS_PREFIX, PUBLICATIONS
from bench.training.optim import Schedule
from tests.support import write

METHODS = [name.removeprefix(AUTHORS_PREFIX) for name in packaged_protocols() if name.startswith(AUTHORS_PREFIX)]
BATCHES = 391


def ours(method, batches=BATCHES):
    """The rate and the momentum of every update."""
    schedule = Schedule(load_protocol(AUTHORS_PREFIX + method).settings.train, batches)
    updates = range(schedule.length)
    return [schedule.rate(update) for update in updates], [schedule.momentum(update) for update in updates]


def torchs(make_scheduler, steps, lr=0.1):
    optimizer = torch.optim.SGD([torch.zeros(1)], lr, momentum=0.9)
    scheduler = make_scheduler(optimizer)
    optimizer.step()
    rates, momenta = [], []
    for _ in range(steps):
        rates.append(optimizer.param_groups[0]["lr"])
        momenta.append(optimizer.param_groups[0]["momentum"])
        scheduler.step()
    return rates, momenta


def assert_close(actual, expected):
    torch.testing.assert_close(torch.tensor(actual), torch.tensor(expected), rtol=1e-6, atol=1e-9)


def test_every_adversarial_method_has_its_recipe():
    methods = {row.entry.name for row in registered_rows(load_methods([])).values()}
    assert set(METHODS) == methods - {"no-at"}


@pytest.mark.parametrize("method", METHODS)
def test_a_recipe_plans_its_method_and_measures_all_that_was_published(method):
    name = AUTHORS_PREFIX + method
    plan = make_plan(name, method)
    (spec,) = plan.specs
    assert all(map(is_packaged, plan.protocol.files))
    assert (spec.shared.data.name, spec.row.variant, spec.row.caveat) == ("cifar10", None, None)
    assert spec.published_in == ("cifar10-fast" if method == "fgsm-rs" else name if name in PUBLICATIONS else None)
    if spec.published_in:
        measured = {column_key(measurement.name) for measurement in plan.measurements}
        assert PUBLICATIONS[spec.published_in].figures()[method].keys() <= measured


@pytest.mark.parametrize(
    ("method", "epochs", "lr", "drops"),
    [
        ("atas", 30, 0.1, [24, 28]),
        ("fgsm-ckpt", 200, 0.01, [60, 120, 160]),
        ("fgsm-law", 110, 0.1, [99, 104]),
        ("fgsm-pgi", 110, 0.1, [100, 105]),
        ("gat", 100, 0.1, [71, 86]),
        ("mart", 120, 0.01, [74, 89, 99]),
        ("pgd-at", 200, 0.1, [100, 150]),
        ("trades", 76, 0.1, [74]),
        ("trades-awp", 200, 0.1, [99, 149]),
    ],
)
def test_a_step_schedule_drops_exactly_between_two_epochs(method, epochs, lr, drops):
    rates, _ = torchs(partial(MultiStepLR, milestones=drops), epochs, lr)
    assert_close(ours(method)[0], [rate for rate in rates for _ in range(BATCHES)])


@pytest.mark.parametrize(
    ("method", "epochs", "base", "peak"), [("n-fgsm", 30, 0, 0.2), ("sora", 30, 0.01, 0.2), ("free-at", 80, 0, 0.04)]
)
def test_a_cyclic_schedule_is_torchs(method, epochs, base, peak):
    cyclic = partial(CyclicLR, base_lr=base, max_lr=peak, step_size_up=epochs * 4 / 2)
    assert_close(ours(method, batches=4), torchs(cyclic, epochs * 4))


def test_liet_moves_torchs_one_cycle_once_an_epoch():
    rates, momenta = ours("liet", batches=2)
    assert_close((rates[1::2], momenta[1::2]), torchs(partial(OneCycleLR, max_lr=0.1, total_steps=100), 100))


def test_nuat_stops_torchs_cycle_after_80_epochs_and_then_drops_twice():
    cyclic = partial(CyclicLR, base_lr=0, max_lr=0.1, step_size_up=40 * 7, step_size_down=50 * 7)
    rates, momenta = torchs(cyclic, 80 * 7)
    our_rates, our_momenta = ours("nuat", batches=7)
    assert_close(our_rates, rates + [0.02] * 6 * 7 + [0.002] * 5 * 7 + [0.0002] * 9 * 7)
    assert_close(our_momenta[: 86 * 7], momenta + [0.88] * 6 * 7)


@pytest.mark.parametrize(
    ("protocol", "setting", "cause"),
    [
        ("cifar10", "train.schedule=piecewise", "knots that rise from 0 to 1"),
        ("cifar10", "train.knots=0,1", "no effect with train.schedule=step"),
        ("authors-sora", "train.knots=0,0.5,0.9", "knots that rise from 0 to 1"),
        ("authors-sora", "train.knots=0,0.6,0.5,1", "knots that rise from 0 to 1"),
        ("authors-sora", "train.factors=0,1", "a value for each knot"),
        ("authors-sora", "train.factors=0,0.2,0", "1 at the peak"),
        ("authors-sora", "train.factors=1,1,1", "less elsewhere"),
    ],
)
def test_a_bad_piecewise_schedule_is_refused(protocol, setting, cause):
    with pytest.raises(BadInput, match=cause):
        load_protocol(protocol, [setting])


def test_each_row_of_a_shared_recipe_has_its_own_publication(tmp_path):
    mine = write(tmp_path / "mine.toml", 'extends = "authors-pgd-at"')
    plan = make_plan(mine, "pgd-at,pgd-at-awp,pgd-at@steps=7,gat")
    assert [spec.published_in for spec in plan.specs] == ["authors-pgd-at", "authors-pgd-at-awp", None, None]
    assert not make_plan(mine, "pgd-at", assignments=["train.epochs=100"]).specs[0].published_in


def test_only_publications_with_a_row_of_the_grid_are_loaded(monkeypatch):
    loaded = []
    monkeypatch.setattr(rows, "load_protocol", lambda name: loaded.append(name) or load_protocol(name))
    make_plan("digits", "tdat,sora")
    assert loaded == ["authors-tdat"]


def test_only_an_authors_recipe_needs_no_grid(cli):
    status, out, _ = cli("run", "--protocol", "authors-tdat", "--dry-run")
    assert (status, [line.partition(":")[0] for line in out.splitlines()]) == (0, ["tdat seed 0"])
    status, _, err = cli("run", "--protocol", "digits", "--dry-run")
    assert (status, "--grid is required" in err) == (2, True)
    status, _, err = cli("run", "--protocol", "authors-naut", "--dry-run")
    assert (status, "did you mean 'authors-nuat'" in err) == (2, True)
