"""Flags, messages and exit statuses that the commands share. Results go to stdout, and everything else to stderr."""

import argparse
import atexit
import gc
import io
import math
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import NoReturn

from bench.core.errors import BadInput, as_disk_full
from bench.core.limits import MAX_WORKERS

MODEL_HELP = "a run's folder, a file of weights, a hub's folder or OWNER/NAME, timm:NAME, or robustbench:NAME"


def print_stderr(message: str) -> None:
    """Print a message for the user on stderr, at once."""
    print(message, file=sys.stderr, flush=True)


def command_parser(name: str, description: str | None) -> argparse.ArgumentParser:
    """Return a command's parser. It accepts no abbreviated flags, and its usage shows the form that was typed."""
    # `bench.__main__` puts "fatbench NAME" there. Under `python -m bench.NAME` it is a file's path.
    prog = sys.argv[0] if sys.argv[0].endswith(f" {name}") else f"python -m bench.{name}"
    return argparse.ArgumentParser(prog=prog, description=description, allow_abbrev=False)


def user_path(text: str | Path) -> Path:
    """Return a path that the user typed, with a leading ~ expanded."""
    return Path(text).expanduser()


def int_up_to(limit: int) -> Callable[[str], int]:
    """Return the type of a flag that takes a whole number from 1 to `limit`."""

    def parse(text: str) -> int:
        if not text.isdecimal() or not 1 <= float(text) <= limit:
            raise argparse.ArgumentTypeError(f"{text[:30]!r} is not a whole number from 1 to {limit:,}")
        return int(text)

    return parse


def seconds(text: str) -> float:
    """Return the value of a flag that takes a finite number of seconds, from 0 up."""
    if not 0 <= float(text) < math.inf:
        raise argparse.ArgumentTypeError(f"{text!r} is not a number of seconds")
    return float(text)


def add_data_flag(parser: argparse._ActionsContainer) -> None:
    parser.add_argument("--data", type=user_path, default="data", metavar="DIR", help="where data is; default: data")


def add_protocol_flags(parser: argparse._ActionsContainer, default: str) -> None:
    """Add `--protocol`, `--set` and `--plugin`. `default` is the help text of `--protocol`."""
    parser.add_argument("--protocol", metavar="NAME|FILE", help=default)
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE", help="change a protocol key")
    parser.add_argument("--plugin", type=user_path, action="append", default=[], metavar="FILE", help="a method's file")


def limit_garbage_collection() -> None:
    """Make full garbage collections rare, and skip those at exit. Young objects are collected as often as before.

    Torch's import makes half a million objects that are never freed. Scanning them would be a third of the start-up.
    """
    gc.set_threshold(*gc.get_threshold()[:2], 100)
    atexit.register(gc.freeze)


def exit_with(main: Callable[[], int]) -> NoReturn:
    """Run a command and exit with its status. Bad input and Ctrl-C give one line in place of a traceback."""
    limit_garbage_collection()
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # the terminal's encoding may lack a character
    try:
        sys.exit(main())
    except BrokenPipeError:  # as in `fatbench status | head`
        os._exit(141)
    except (BadInput, OSError) as error:
        print_stderr(f"error: {as_disk_full(error) or error}")
        sys.exit(2)
    except KeyboardInterrupt:
        print_stderr("Interrupted.")
        sys.exit(130)


def add_launch_flags(how: argparse._ActionsContainer, instead: argparse._ActionsContainer) -> None:
    """Add the launch flags to the group `how`, and `--emit-sbatch` to the group `instead`."""
    how.add_argument("--results", type=user_path, default="results", metavar="DIR", help="default: results")
    how.add_argument("--no-figures", action="store_true", help="write the tables only")
    how.add_argument("--launcher", choices=["auto", "local", "slurm"], default="auto")
    how.add_argument("--cluster", type=user_path, metavar="FILE", help="a SLURM profile")
    how.add_argument("--wait", action="store_true", help="follow SLURM jobs until they end")
    how.add_argument(
        "--workers", type=int_up_to(MAX_WORKERS), metavar="N", help="local processes; default: one a GPU or core"
    )
    how.add_argument("--dry-run", action="store_true", help="list what would be done, and write nothing")
    instead.add_argument("--emit-sbatch", type=user_path, metavar="DIR", help="write DIR/array.sbatch")


def add_model_flags(parser: argparse.ArgumentParser) -> None:
    """Add the flags that say how to load a checkpoint, and on what data to score it."""
    parser.add_argument("--checkpoint", dest="which", choices=["best", "last"], help="of a run; default: best")
    parser.add_argument(
        "--model", metavar="NAME|timm:NAME|FILE.py:FACTORY", help="for a file of weights; default: resnet18"
    )
    parser.add_argument("--weights", metavar="NAME", help="which copy, if the file holds several")
    parser.add_argument("--mean", metavar="R,G,B", help="if the weights were trained on standardised images")
    parser.add_argument("--std", metavar="R,G,B")
    parser.add_argument("--outputs", metavar="3,8", help="the output of each of the data's classes, counted from 0")
    parser.add_argument("--input-size", type=int, metavar="224", help="the side at which the network gets images")
    parser.add_argument("--dataset", metavar="NAME|PATH", help="default: the run's, else cifar10")
    parser.add_argument("--resize", type=int, metavar="224", help="as data.resize, for a folder; default: the run's")
    add_data_flag(parser)
    parser.add_argument("--norm", type=str.lower, choices=["linf", "l2"], help="default: the run's, else linf")
    parser.add_argument("--eps", metavar="8/255", help="default: the run's, else the usual one for the data set")
    parser.add_argument("--model-dir", type=user_path, default="models", metavar="DIR", help="RobustBench's cache")
