"""Every file of a run, emptied or cut short: it is named and made again, and `status` agrees with `run`."""

import errno
import shutil
from contextlib import suppress

import pytest
import torch

from bench.core.worker_context import Stopped
from bench.launch.prepare import missing_work, prepare
from bench.launch.status import overview
from bench.records.run_folder import find_runs
from tests.support import ROOT, fingerprint, finished, tiny_plan, work_here, write

MODEL = """from torch import nn
from width import WIDTH

def make():
    return nn.Sequential(nn.Flatten(), nn.Linear(WIDTH, 10))
"""
# No launch depends on what these hold.
BOOKKEEPING = ("claims", "log.txt")
MOMENTS = {
    "training": lambda run: run.resume_file.exists(),
    "scoring": lambda run: any(run.path.glob("shards/pgd*/0.json")),
    "done": lambda run: False,
}


def plan_in(results):
    model = write(results.parent / "code" / "net.py", MODEL)
    write(model.with_name("width.py"), "WIDTH = 64")
    return tiny_plan(results, "n-fgsm", f"model.name={model}:make", "eval.shard=20", "eval.search=fast")


@pytest.mark.parametrize(
    "kept", [pytest.param(0, marks=pytest.mark.slow), 0.5, pytest.param(0.9, marks=pytest.mark.slow)]
)
@pytest.mark.parametrize("moment", MOMENTS)
def test_any_file_may_be_cut_short(tmp_path, capsys, moment, kept):
    (calm,) = finished(plan_in(tmp_path / "calm"))
    plan = plan_in(tmp_path / "original")
    original = plan.folder(plan.specs[0])
    with suppress(Stopped):
        work_here(plan, stop=lambda: MOMENTS[moment](original), save_every=0)
    original.fail("train", "an earlier failure")
    original.submitted().write(original.submitted_file)
    names = [file.relative_to(original.path) for file in original.path.rglob("*") if file.is_file()]
    names = [name for name in names if name.parts[0] != "tensorboard"]  # nothing reads them back
    assert len(names) >= 9

    for number, name in enumerate(names):
        results = shutil.copytree(tmp_path / "original", tmp_path / str(number))
        (run,) = find_runs(results)
        content = (run.path / name).read_bytes()
        (run.path / name).write_bytes(content[: int(kept * len(content))])
        plan = plan_in(results)
        ((_, state),) = overview(find_runs(results))[run.experiment_dir]
        foreseen = [task.stages for task in missing_work(plan, redo=False)]
        capsys.readouterr()

        assert [task.stages for task in prepare(plan, redo=False)] == foreseen, name
        if name.parts[0] not in BOOKKEEPING:
            assert (state.name, str(name) in state.detail) == ("damaged", True), name
            assert str(run.path / name) in capsys.readouterr().err
            assert list(results.rglob(f"{name.name}.damaged")) or (run.experiment_dir / "superseded").exists()
        else:
            shutil.rmtree(run.locks)  # a half-written lock is waited out for some seconds
        assert fingerprint(finished(plan)[0]) == fingerprint(calm), name
        assert overview(find_runs(results))[run.experiment_dir][0][1].name == "done"


def interrupted(results, grid="n-fgsm", **options):
    plan = tiny_plan(results, grid, **options)
    run = plan.folder(plan.specs[0])
    with pytest.raises(Stopped):
        work_here(plan, stop=run.resume_file.exists, save_every=0)
    return plan, run


def test_a_resume_file_from_another_program_counts_as_damaged(tmp_path, capsys):
    plan, run = interrupted(tmp_path)
    torch.save({"someone": "else's"}, run.resume_file)
    finished(plan)
    assert f"{run.resume_file} is damaged" in capsys.readouterr().err


def test_an_edited_method_is_noticed_without_progress_json(tmp_path):
    source = (ROOT / "docs" / "examples" / "zerograd.py").read_text()
    _, run = interrupted(tmp_path, "zerograd", plugins=[write(tmp_path / "zerograd.py", source)])
    run.progress_file.write_text("")
    finished(tiny_plan(tmp_path, "zerograd", plugins=[write(tmp_path / "zerograd.py", source + "EDITED = 1\n")]))
    assert list(run.experiment_dir.glob("superseded/*/resume.pt"))


def test_scores_do_not_outlive_the_training_that_they_belong_to(tmp_path):
    plan = tiny_plan(tmp_path, "no-at", "eval.search=fast")
    (run,) = finished(plan)
    run.training_file.unlink()
    prepare(plan, redo=False)
    assert not list(run.path.glob("s*/*.json"))
    assert list(run.experiment_dir.glob("superseded/*/stages/*.json"))


def test_a_file_that_cannot_be_opened_for_now_is_not_damaged(tmp_path, monkeypatch):
    def failing(*_):
        raise OSError(errno.EIO, "Input/output error")

    plan = tiny_plan(tmp_path, "no-at")
    (run,) = finished(plan)
    monkeypatch.setattr("safetensors.safe_open", failing)
    with pytest.raises(OSError, match="Input/output"):
        prepare(plan, redo=False)
    assert run.is_trained()
