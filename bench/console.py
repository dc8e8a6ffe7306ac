"""What all commands share: results go to stdout, everything else to stderr."""

import argparse
import sys
from collections.abc import Callable
from pathlib import Path
from typing import NoReturn

from bench.errors import BadInput


def say(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


def command_parser(name: str, description: str | None) -> argparse.ArgumentParser:
    return argparse.ArgumentParser(prog=f"python -m bench.{name}", description=description, allow_abbrev=False)


def user_path(text: str) -> Path:
    return Path(text).expanduser()


def positive_int(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number of at least 1")
    return int(text)


def exit_with(main: Callable[[], int]) -> NoReturn:
    try:
        sys.exit(main())
    except (BadInput, OSError) as error:
        say(f"error: {error}")
        sys.exit(2)
    except KeyboardInterrupt:
        say("Interrupted.")
        sys.exit(130)
