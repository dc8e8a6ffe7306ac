"""Run a Python command on the CUDA stand-in."""

import argparse
import os
import sys

from .build import Machine, environment


def main():
    usage = "python -m tests.cuda_stand_in [OPTIONS] PYTHON_ARGUMENTS..."
    parser = argparse.ArgumentParser(usage=usage, description=__doc__, allow_abbrev=False)
    parser.add_argument("--cards", type=int, default=Machine.cards, help="how many cards there are")
    parser.add_argument("--capability", type=int, default=Machine.capability, help="80 has bf16 and TF32, 75 neither")
    parser.add_argument("--mib", type=int, default=Machine.mib, help="the device memory that a process may take")
    parser.add_argument("--round-tf32", action="store_true", help="round to TF32 wherever torch's flags allow it")
    for start in ("-m", "-c"):
        parser.add_argument(start, nargs=argparse.REMAINDER, help="as for Python")
    parser.add_argument("script", nargs=argparse.REMAINDER, help="a file and its arguments")
    given = parser.parse_args()
    command = ["-m", *given.m] if given.m else ["-c", *given.c] if given.c else []
    machine = Machine(given.cards, given.capability, given.mib, given.round_tf32)
    print("This runs on the CUDA stand-in, which is no GPU. Its times mean nothing.", file=sys.stderr, flush=True)
    os.execve(sys.executable, [sys.executable, *command, *given.script], environment(machine))


if __name__ == "__main__":
    main()
