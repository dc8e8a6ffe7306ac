from queue import SimpleQueue

from bench.core import progress
from bench.evaluation.external import scores
from bench.records.progress import Progress


def test_each_lasting_step_is_printed_once(monkeypatch):
    lines = SimpleQueue()
    monkeypatch.setattr(progress, "INTERVAL_SECONDS", 0.001)
    monkeypatch.setattr(progress, "print_stderr", lines.put)
    with progress.show_progress("first") as set_step:
        assert lines.get(timeout=240) == "first"
        set_step("second")
        assert lines.get(timeout=240) == "second"
    assert lines.empty()


def test_work_that_ends_before_the_interval_prints_nothing(capsys):
    with progress.show_progress("first") as set_step:
        set_step("second")
    assert capsys.readouterr().err == ""


def test_a_step_of_scoring_is_named_with_or_without_an_estimate():
    step = Progress(stage="score", detail="AA shard 1/2", fraction=0)
    assert scores._describe(step) == "AA shard 1/2"
    assert scores._describe(step.model_copy(update={"seconds_left": 7})).startswith("AA shard 1/2, about 7")
