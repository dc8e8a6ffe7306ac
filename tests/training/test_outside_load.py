"""Outside load, on a machine whose clocks the test sets."""

from types import SimpleNamespace

import pytest
import torch

from bench.training import outside_load
from bench.training.outside_load import LoadMeter
from tests.support import CPU, CUDA, TINY, finished, tiny_plan


@pytest.fixture
def machine(monkeypatch):
    """Four usable cores, and a fifth that is idle. Each reading of the wall clock moves all clocks on by a second."""
    machine = SimpleNamespace(now=0, own=0.0, idle=0.0, own_rate=0.0, idle_rate=0.0)

    def clock():
        machine.now += 1
        if machine.now % 2 == 0:  # the end of a measurement
            machine.own += machine.own_rate
            machine.idle += machine.idle_rate
        return machine.now

    def cpu_times(percpu):
        return [SimpleNamespace(idle=machine.idle / 4)] * 4 + [SimpleNamespace(idle=machine.now)]

    monkeypatch.delenv(outside_load.IGNORE_VARIABLE)
    monkeypatch.setattr(outside_load, "perf_counter", clock)
    monkeypatch.setattr(outside_load, "process_time", lambda: machine.own)
    monkeypatch.setattr(outside_load, "_allowed_cpus", lambda: {0, 1, 2, 3})
    monkeypatch.setattr(outside_load.psutil, "cpu_times", cpu_times)
    return machine


@pytest.mark.parametrize(
    ("device", "threads", "processes", "own", "idle", "expected"),
    [
        (CPU, 4, 1, 3.95, 0, False),
        (CPU, 4, 1, 1.5, 2.5, False),  # its threads have little to do
        (CPU, 4, 1, 3.5, 0, True),  # one core is shared
        (CPU, 1, 1, 1, 0, False),  # others keep to the other cores
        (CPU, 1, 8, 0.5, 0, False),  # our own workers outnumber the cores
        (CPU, 1, 8, 0.25, 0, True),
        (CUDA, 4, 1, 1, 0, False),
        (CUDA, 4, 1, 0.5, 0, True),
    ],
)
def test_load_is_cpu_time_that_others_took(machine, monkeypatch, device, threads, processes, own, idle, expected):
    monkeypatch.setattr(torch, "get_num_threads", lambda: threads)
    machine.own_rate, machine.idle_rate = own, idle
    meter = LoadMeter(device, processes)
    for _ in range(10):
        with meter.measuring():
            pass
    assert meter.outside_load == expected


@pytest.mark.parametrize("own", [0.3, 1])
def test_a_run_records_it(machine, tmp_path, own):
    machine.own_rate = own
    (part,) = finished(tiny_plan(tmp_path, "no-at", "eval.attacks=none"))[0].training().slices
    assert part.outside_load == ("outside load" in part.conditions) == (own < 1)


def test_fair_times_under_load_are_not_kept(machine, cli, tmp_path, monkeypatch):
    monkeypatch.setattr("bench.tools.speed.benchmark.MIN_TURN_SECONDS", 0)
    status, _, err = cli("speed", "--protocol", "digits", "--set", TINY[1], "--grid", "no-at", "--rounds", 1)
    assert (status, "idle machine" in err) == (2, True)
    assert not list(tmp_path.rglob("timing.json"))
