"""What all commands share: results go to stdout, everything else to stderr."""

import argparse
import io
import math
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import NoReturn

from bench.core.errors import BadInput


def say(message: str) -> None:
    """Print a message for the user on stderr, at once."""
    print(message, file=sys.stderr, flush=True)


def command_parser(name: str, description: str | None) -> argparse.ArgumentParser:
    """Return the parser of `python -m bench.NAME`. It accepts no abbreviated flags."""
    return argparse.ArgumentParser(prog=f"python -m bench.{name}", description=description, allow_abbrev=False)


def user_path(text: str | Path) -> Path:
    """Return a path that the user typed, with a leading ~ expanded."""
    return Path(text).expanduser()


def up_to(limit: int) -> Callable[[str], int]:
    """Return the type of a flag that takes a whole number from 1 to `limit`."""

    def count(text: str) -> int:
        if not text.isdecimal() or not 1 <= float(text) <= limit:
            raise argparse.ArgumentTypeError(f"{text[:30]!r} is not a whole number from 1 to {limit:,}")
        return int(text)

    return count


def seconds(text: str) -> float:
    """Return the value of a flag that takes a finite number of seconds, from 0 up."""
    if not 0 <= float(text) < math.inf:
        raise argparse.ArgumentTypeError(f"{text!r} is not a number of seconds")
    return float(text)


def add_data(parser: argparse._ActionsContainer) -> None:
    """Add the `--data` flag."""
    parser.add_argument("--data", type=user_path, default="data", metavar="DIR", help="where data is; default: data")


def add_protocol(parser: argparse._ActionsContainer, default: str) -> None:
    """Add `--protocol`, `--set` and `--plugin`. `default` is the help text of `--protocol`."""
    parser.add_argument("--protocol", metavar="NAME|FILE", help=default)
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE", help="change a protocol key")
    parser.add_argument("--plugin", type=user_path, action="append", default=[], metavar="FILE", help="a method's file")


def exit_with(main: Callable[[], int]) -> NoReturn:
    """Run a command and exit with its status. Bad input and Ctrl-C give one line in place of a traceback."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # a terminal may lack a letter of someone's title
    try:
        sys.exit(main())
    except BrokenPipeError:  # the reader, `head` for instance, has seen enough
        os._exit(141)
    except (BadInput, OSError) as error:
        say(f"error: {error}")
        sys.exit(2)
    except KeyboardInterrupt:
        say("Interrupted.")
        sys.exit(130)
