"""fatbench: a benchmark of fast adversarial training, with and without the QUB loss."""

import sys
from importlib import import_module
from pathlib import Path

COMMANDS = ("doctor", "run", "tune", "status", "report", "paper", "evaluate", "analyze", "speed")


def main() -> None:
    """The `fatbench` console command."""
    # `python -m` imports from the working directory, and a console script from its own. Users' files rely on the first.
    if not sys.flags.safe_path:
        sys.path[0] = str(Path.cwd())
    del sys.modules["bench"]  # so that `bench` and `methods` come from one place, if that directory is a checkout
    _run("fatbench")


def _run(program: str) -> None:
    from bench.core.cli import exit_with

    exit_with(lambda: _dispatch(program))


def _dispatch(program: str) -> int:
    from bench.core.errors import unknown_name_error

    name, *arguments = sys.argv[1:] or ["--help"]
    if name in ("-h", "--help"):
        print(f"{__doc__}\n")
        for command in COMMANDS:
            print(f"  {program} {command:9} {str(import_module(f'bench.{command}').__doc__).partition('. ')[0]}")
        print("\nEach takes --help, and can also be run as python -m bench.COMMAND.")
        return 0
    if name not in COMMANDS:
        raise unknown_name_error("command", name, COMMANDS)
    sys.argv = [f"{program} {name}", *arguments]
    return import_module(f"bench.{name}").main()


if __name__ == "__main__":
    _run("python -m bench")
