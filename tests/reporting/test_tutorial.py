"""The tutorial's commands, on real data, with its protocols shrunk to a few steps."""

import os
import re
import shlex
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

from bench.launch import launcher
from tests.support import ROOT, in_this_process, require, write

SHRUNK = """
extends = "{}"
data.train_size = 64
train = {{ epochs = 2, batch_size = 32 }}
select = {{ size = 8, every = 1 }}
eval.size = 16
"""
SMALLER = {"[0, 1, 2]": "[0, 1]", '"digits"\n': '"digits.toml"\n', "epochs = 30": "epochs = 3"}
FEWER = {"run": ["--no-figures"], "tune": ["--no-figures", "--trials=2", "--images=16"]}


def shrink(folder):
    for file in folder.glob("tuned-*.toml"):
        file.unlink()
    write(folder / "cifar.toml", SHRUNK.format("cifar10-small"))
    write(folder / "digits.toml", SHRUNK.format("digits"))
    text = (folder / "paper.toml").read_text()
    for large, small in SMALLER.items():
        text = text.replace(large, small)
    write(folder / "paper.toml", text.replace('experiment = "digits.toml"', 'experiment = "digits"'))


def test_from_a_plug_in_to_a_pdf_and_a_supplement_that_rebuilds_it(cli, monkeypatch, real_data, tmp_path):
    require(shutil.which("pdflatex"), "pdflatex is not installed")
    monkeypatch.setattr(launcher, "run_locally", in_this_process)
    monkeypatch.setattr("bench.evaluation.attacks.masking.QUERIES", 5)
    monkeypatch.setattr("bench.records.scores.MaskingTest.has_failed", False)
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")
    shutil.copytree(ROOT / "docs" / "examples", "docs/examples")
    shrink(Path("docs/examples/paper"))
    Path("docs/examples/paper/data").symlink_to(real_data)

    def type_in(line):
        command, _, file = line.replace("--protocol digits ", "--protocol digits.toml ").partition(" > ")
        words = shlex.split(command)
        if words[0] == "cd":
            monkeypatch.chdir(words[1])
        elif line == "sh launch.sh":
            for launch in Path("launch.sh").read_text().splitlines():
                type_in(launch)
        elif command.startswith("python -m bench."):
            name = words[2].removeprefix("bench.")
            status, out, err = cli(name, *words[3:], *FEWER.get(name, []))
            if not file and out.startswith("python -m bench.speed"):  # as the page says, on a busy machine
                for timing in out.splitlines():
                    type_in(timing)
                status, out, err = cli(name, *words[3:])
            assert status == (1 if file else 0), f"{line}\n{err}"
            if file:
                write(Path(file), out)
        else:
            done = subprocess.run(words, capture_output=True, stdin=subprocess.DEVNULL, text=True, errors="replace")
            assert done.returncode == 0, f"{line}\n{done.stdout[-1000:]}{done.stderr}"

    page = (ROOT / "docs" / "tutorial.md").read_text("utf-8")
    for line in "".join(re.findall(r"^```sh\n(.*?)^```", page, re.DOTALL | re.MULTILINE)).splitlines():
        type_in(line)

    paper = tmp_path / "my-paper"
    log = (paper / "main.log").read_text("latin-1")
    assert not re.search("Overfull|undefined", log)
    assert (paper / "main.pdf").read_bytes().startswith(b"%PDF")
    built = sorted(file.name for file in (paper / "generated").iterdir() if file.suffix not in (".zip", ".files"))
    assert len(built) == 3 * 4 + 4 * 4 + 3
    assert "2 trials" in (paper / "generated" / "settings.tex").read_text()
    for name in built:
        assert Path("generated", name).read_bytes() == (paper / "generated" / name).read_bytes(), name
    with zipfile.ZipFile(paper / "generated" / "supplement.zip") as archive:
        assert not any(str(tmp_path).encode() in archive.read(name) for name in archive.namelist())
    assert "--sweep threat.eps=0.1,0.2,0.3" in Path("retrain.sh").read_text()
