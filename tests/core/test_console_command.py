"""`fatbench NAME` is `python -m bench.NAME`."""

import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

from bench.__main__ import COMMANDS
from tests.support import ROOT, TINY_FLAGS, environment, write

PLUGIN = """
from methods import Method, register
from my_constants import NAME

@register(NAME)
class Mine(Method):
    def perturb(self, step):
        return step.images
"""


def outcome(*words):
    done = subprocess.run(words, env=environment(), capture_output=True, text=True)
    return done.returncode, done.stdout, done.stderr


def fatbench(*arguments):
    return outcome(shutil.which("fatbench", path=sysconfig.get_path("scripts")), *arguments)


def python_m(*arguments):
    return outcome(sys.executable, "-m", *arguments)


def test_alone_it_lists_every_command():
    commands = {file.stem for file in ROOT.glob("bench/[!_]*.py")} - {"api"}
    for program, (status, out, _) in {"fatbench": fatbench(), "python -m bench": python_m("bench")}.items():
        assert (status, [name for name in commands if f"  {program} {name} " not in out]) == (0, [])


def test_an_unknown_command_gets_a_suggestion():
    assert fatbench("evalute") == (2, "", "error: unknown command 'evalute': did you mean 'evaluate'?\n")


@pytest.mark.parametrize("name", COMMANDS)
def test_usage_shows_the_form_that_was_typed(cli, name):
    status, out, _ = fatbench(name, "--help")
    assert (status, out.startswith(f"usage: fatbench {name} ")) == (0, True)
    assert cli(name, "--help").out.startswith(f"usage: python -m bench.{name} ")


def test_bad_input_gives_the_same_message_and_status():
    typed = fatbench("status", "--results", "nowhere")
    assert (typed[0], typed) == (2, python_m("bench.status", "--results", "nowhere"))


@pytest.mark.slow
def test_a_plugin_elsewhere_imports_from_the_working_directory(tmp_path, tmp_path_factory):
    write(tmp_path / "my_constants.py", "NAME = 'mine'")
    plugin = write(tmp_path_factory.mktemp("elsewhere") / "mine.py", PLUGIN)
    arguments = ("--grid", "mine", "--plugin", plugin, *TINY_FLAGS, "--dry-run")
    status, out, err = fatbench("run", *arguments)
    assert status == 0, err
    assert (status, out) == python_m("bench.run", *arguments)[:2]


def test_a_checkout_in_the_working_directory_is_the_one_that_runs():
    shutil.copytree(ROOT / "bench", "bench", ignore=shutil.ignore_patterns("__pycache__"))
    write(Path("bench/status.py"), "def main():\n    return 7\n")
    assert fatbench("status")[0] == 7
