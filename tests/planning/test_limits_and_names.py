"""Counts have limits, and every name that is printed is accepted back."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from bench.core.config import Protocol
from bench.core.errors import BadInput
from bench.core.parsing import dotted_keys
from bench.planning.grid import RowRequest, choose_rows, registered_rows
from bench.planning.protocol import load_protocol
from bench.planning.rows import resolve_row
from bench.plugins.registry import load_methods
from methods import Method
from methods.core.method import setting_types
from methods.core.registry import Entry
from tests.support import TINY_FLAGS, finished, tiny_plan, write

ABSURD = ["1000000000000", "9" * 401, "9" * 5000]
COUNTS = [
    key for key in dotted_keys(Protocol) if key.endswith(("size", "epochs", "every", "shard", "threads", "padding"))
]


@pytest.mark.parametrize("number", ABSURD, ids=len)
def test_every_count_of_a_protocol_has_a_limit(tmp_path, number):
    for key in (*COUNTS, "seeds"):
        with pytest.raises(BadInput, match=key) as refusal:
            load_protocol("digits", [f"{key}={number}"])
        assert len(str(refusal.value)) < 200
        with pytest.raises(BadInput):
            load_protocol(write(tmp_path / "mine.toml", f"{key} = {number}"))


@pytest.mark.parametrize("number", ABSURD, ids=len)
def test_every_count_of_a_method_has_a_limit(tmp_path, number):
    methods = {name: entry.method for name, entry in load_methods().items()}
    counts = [
        (name, key) for name, cls in methods.items() for key in setting_types(cls) if type(getattr(cls, key)) is int
    ]
    assert len(counts) >= 6
    for name, key in counts:
        with pytest.raises(BadInput, match=key):
            tiny_plan(tmp_path, f"{name}@{key}={number}")


@pytest.mark.parametrize(
    "words",
    [
        "run --grid no-at --workers", "speed --rounds", "speed --images", "evaluate x --size", "evaluate x --shard",
        "analyze transfer x --steps", "analyze sparsity x --size", "analyze tightness --epochs",
    ],
)  # fmt: skip
def test_every_count_of_a_flag_has_a_limit(cli, words):
    for number in ABSURD:
        status, _, err = cli(*words.split(), number)
        assert (status, "is not a whole number from 1 to" in err) == (2, True)


@pytest.mark.parametrize("row", ["pgd-at@steps", "free-at@replays", "fgsm-ckpt@checkpoints"])
def test_a_dry_run_does_not_take_every_step(cli, row):
    assert cli("run", "--grid", f"{row}=1000000", *TINY_FLAGS, "--dry-run").status == 0


@pytest.mark.parametrize("seeds", ["0-2", "0-1000000", "0..2", "1,3-5"])
def test_a_range_of_seeds_is_told_how_to_write_it(cli, seeds):
    assert "as in 0,1,2" in cli("run", "--grid", "no-at", "--protocol", "digits", "--seeds", seeds).err


def test_a_key_in_the_wrong_section_is_led_to_its_own():
    with pytest.raises(BadInput, match=r"did you mean 'execution\.graphs'"):
        load_protocol("digits", ["train.graphs=true"])


class Anything(Method):
    size: float = 1.0
    count: int = 1
    flag: bool = False
    mode: str = "plain"
    limit: int | None = 3
    sizes: tuple[float, ...] = (1.0,)


NUMBERS = st.floats(allow_nan=False, allow_infinity=False)
SETTINGS = {
    "size": NUMBERS,
    "count": st.integers(-(2**62), 2**62),
    "flag": st.booleans(),
    "mode": st.text(st.sampled_from('ab ,@="+*\\é')),
    "limit": st.none() | st.integers(0, 9),
    "sizes": st.lists(NUMBERS, max_size=3),
    "train.milestones": st.lists(st.floats(0, 0.99), max_size=3),
    "train.threads": st.none() | st.integers(1, 9),
}


@given(st.fixed_dictionaries({}, optional=SETTINGS), st.sampled_from(["plain", "qub-static"]))
def test_a_printed_name_gives_the_same_row(settings, objective):
    entry = Entry(**vars(load_methods()["n-fgsm"]) | {"name": "any", "method": Anything})
    protocol = load_protocol("cifar10")
    row = resolve_row(RowRequest(entry, objective, settings), protocol)
    again = choose_rows(f"{row.name},{row.name}", [], registered_rows({"any": entry}), 1)
    assert [resolve_row(choice, protocol) for choice in again] == [row, row]


def test_protocols_in_other_scripts_get_folders_of_their_own_and_keep_a_released_one(tmp_path):
    def table(name):
        return tiny_plan("results", "no-at", protocol=write(tmp_path / f"{name}.toml", 'extends = "digits"'))

    plans = [table(name) for name in ("実験", "опыт два")]
    assert [plan.experiment_dir.name.rpartition("-")[0] for plan in plans] == ["実験", "опыт_два"]
    finished(plans[0])
    released = plans[0].experiment_dir.rename(
        plans[0].experiment_dir.with_name(plans[0].experiment_dir.name.replace("実験", "_"))
    )
    assert (table("実験").experiment_dir, table("опыт два").experiment_dir) == (released, plans[1].experiment_dir)
