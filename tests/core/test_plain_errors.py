"""Ordinary mishaps are reported in plain words, and ordinary names and models are no mishap."""

import errno
import io
from pathlib import Path

import pytest
import torch
from torch import nn

from bench import api
from bench.core.errors import BadInput, describe_death, error_summary
from bench.core.files import atomic_write
from bench.core.formatting import format_for_set_flag
from bench.core.parsing import read_toml
from bench.launch.prepare import missing_work, prepare
from bench.launch.slurm.profile import load_profile
from bench.models.execution import fold_batch_norm
from bench.planning.checkpoint_list import read_list
from bench.planning.grid import parse_sweeps
from bench.planning.protocol import load_protocol
from tests.support import finished, tiny_plan, write

DEEP = {
    "lists": "seeds = " + "[" * 2000 + "]" * 2000,
    "fewer lists": "seeds = " + "[" * 100 + "]" * 100,
    "inline tables": "a = " + "{a = " * 2000 + "1" + "}" * 2000,
    "dotted keys": "a." * 1100 + "a = 1",
    "sections": "[" + "a." * 1100 + "a]",
}


@pytest.mark.parametrize("kind", DEEP)
def test_deep_toml_is_refused_in_every_kind_of_file(cli, tmp_path, kind):
    file = write(tmp_path / "deep.toml", DEEP[kind])
    for read in (read_toml, load_protocol, load_profile, lambda file: read_list(file, tmp_path)):
        with pytest.raises(BadInput, match="deep, which"):
            read(file)
    status, _, err = cli("paper", file)
    assert (status, "deep, which" in err) == (2, True)


def test_a_key_of_very_many_parts_is_refused():
    with pytest.raises(BadInput, match="parts"):
        load_protocol("digits", ["a." * 2000 + "a=1"])


@pytest.mark.parametrize("attacks", [["atk.py:hit"], ["pgd10", "atk.py:hit"]])
def test_a_comma_in_a_folder_s_name_stays_in_the_path(tmp_path, attacks):
    folder = tmp_path / "Smith, 2027"
    write(folder / "w.pt", "")
    text = f'protocol = "digits"\nset = {{eval.attacks = {attacks}}}\n[[checkpoint]]\nfile = "w.pt"'
    listed = read_list(write(folder / "list.toml", text), tmp_path)
    expected = (*attacks[:-1], f"{folder}/atk.py:hit")
    assert load_protocol("digits", listed.assignments).settings.eval.attacks == expected
    assert parse_sweeps([f"data.name={format_for_set_flag(expected)}"]) == {"data.name": list(expected)}


class SmallDisk(io.BytesIO):
    def write(self, data):
        if self.tell() + len(data) > 2000:
            raise OSError(errno.ENOSPC, "No space left on device")
        return super().write(data)


def test_a_disk_that_fills_under_torch_save_is_called_full(tmp_path):
    with pytest.raises(OSError, match=r"holds .*resume\.pt is full") as caught, atomic_write(tmp_path / "resume.pt"):
        torch.save(torch.zeros(10_000), SmallDisk())
    assert error_summary(caught.value) == str(caught.value)
    assert not list(tmp_path.iterdir())


def test_a_command_calls_an_exhausted_quota_a_full_disk(cli, monkeypatch):
    def main():
        raise OSError(errno.EDQUOT, "Disk quota exceeded")

    monkeypatch.setattr("bench.status.main", main)
    assert cli("status").err.startswith("error: the disk is full (Disk quota exceeded): make room")


def test_only_a_kill_is_blamed_on_memory():
    assert ["memory" in describe_death(status) for status in (-9, -11, 7)] == [True, False, False]
    assert "Segmentation fault" in describe_death(-11)


class AlsoTakesIntervals(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Conv2d(1, 2, 3), nn.BatchNorm2d(2), nn.Flatten())

    def forward(self, x):
        return self.layers(x) if isinstance(x, torch.Tensor) else x.through(3)


def test_a_network_that_cannot_be_folded_prints_no_traceback(capfd):
    model, images = AlsoTakesIntervals().eval(), torch.rand(2, 1, 4, 4)
    assert fold_batch_norm(model, images)(images).equal(model(images))
    assert "Traceback" not in capfd.readouterr().err


def test_deleted_weights_are_refused_before_any_work_and_redo_trains_again(tmp_path):
    settings = "no-at", "train.epochs=1"
    (run,) = finished(tiny_plan(tmp_path, *settings))
    requested = run.requested()
    for file in run.weights_files:
        file.unlink()
    assert prepare(tiny_plan(tmp_path, *settings), redo=False) == []
    more = tiny_plan(tmp_path, *settings, "eval.attacks=cw20")
    for find_work in (missing_work, prepare):
        with pytest.raises(BadInput, match=r"best\.safetensors has been deleted.*--redo"):
            find_work(more, redo=False)
    assert run.requested() == requested
    for find_work in (missing_work, prepare):
        assert find_work(more, redo=True)[0].stages == ["train", "score"]
    assert list(tmp_path.glob("*/superseded/*/train.json"))


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda: api.evaluate(nn.Flatten(), dataset=torch.zeros(2), eps=0.1), "Tensor.*one torch Dataset"),
        (lambda: api.evaluate(nn.Flatten(), dataset="digits", eps=0.1, attacks=[print]), "FILE.py:FUNCTION"),
        (lambda: api.run(["fgsm"], protocol="digits"), "joined by commas"),
        (lambda: api.run("fgsm", protocol={}), "TOML"),
        (lambda: api.run("fgsm", protocol="digits", seeds=3), "list of whole numbers"),
        (lambda: api.run("fgsm", protocol="digits", plugins=[SmallDisk]), r"class SmallDisk.*\.py files"),
        (lambda: api.run("fgsm", protocol="digits", plugins="mine.py"), r"\['mine.py'\]"),
        (lambda: api.run("fgsm", protocol="digits", plugins=Path("mine.py")), "a list of paths"),
        (lambda: api.run("fgsm", protocol="digits", settings={"model.name": nn.Flatten()}), "model.name.*Flatten"),
        (lambda: api.runs("results", ["other"]), "path of a folder"),
        (lambda: api.load_model(nn.Flatten()), "run's folder"),
    ],
)
def test_a_python_object_in_place_of_a_name_is_refused_with_what_is_accepted(call, words):
    with pytest.raises(BadInput, match=words):
        call()
