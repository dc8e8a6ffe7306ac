"""Every trace from the papers' authors' code, through the real loop (see tests/golden/README.md)."""

from functools import partial

import numpy as np
import pytest

from bench.plugins.registry import load_methods
from bench.records.published import table1
from tests.methods.scenario import FILES, entry_of, traced_trainer, trained

TRACES = [(file, row) for file, content in FILES.items() for row in content["rows"]]
# What methods log, by its name in a trace's `debug`.
LOGGED = {"L0": "start_loss", "js": "divergence", "v": "linearity", "step": "step_size"}
LOGGED |= {name: name for name in ("averaged", "gamma", "gap", "pertalign")}
assert_close = partial(np.testing.assert_allclose, rtol=1e-6, atol=1e-8)


def test_the_traces_cover_table_1_and_every_method_and_variant_in_each_of_its_norms():
    assert set(FILES["traces"]["rows"]) == set(table1())
    assert len(table1()) == 31
    assert len(TRACES) == 60
    traced = {(entry_of(file, row).key, "l2" if row.endswith("-l2") else "linf") for file, row in TRACES}
    defined = {(key, norm) for key, entry in load_methods().items() for norm in entry.norms}
    assert traced == defined - {("no-at", "l2")}  # without an attack, the norm changes nothing


@pytest.mark.parametrize(("file", "row"), TRACES)
def test_row_reproduces_its_trace(file, row):
    trace, trainer = FILES[file]["rows"][row], trained(traced_trainer(file, row))
    losses, logged = trainer.drain()
    final, debug = trainer.learner.model.state_dict(), trace.get("debug", {})

    assert_close(losses, trace["losses"])
    assert final.keys() == trace["final"].keys()
    for name, tensor in final.items():
        assert_close(tensor.flatten(), trace["final"][name], err_msg=name)
    assert trainer.noise.requests == trace["noise_requests"]
    for name, values in debug.get("average", {}).items():
        assert_close(trainer.result.state_dict()[name].flatten(), values, err_msg=name)
    for theirs in debug.keys() & LOGGED.keys():
        found = [value for name, value in logged if name == LOGGED[theirs]]
        for ours, expected in zip(found, debug[theirs], strict=True):
            if expected is not None:
                assert_close(ours, np.mean(expected), err_msg=theirs)
