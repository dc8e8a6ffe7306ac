"""A stand-in for a CUDA card: torch's own CUDA code runs, and the CPU supplies the values.

    python -m tests.cuda_stand_in -m bench.run --protocol digits --grid n-fgsm --launcher local

It proves nothing about speed, races, cuDNN, NCCL, Triton or a real card's rounding. docs/development.md has the rest.

    runtime.c     takes the place of the CUDA runtime: device memory is host memory, and a launch does nothing
    build.py      compiles it, and makes the environment in which a command and its children use it
    kernels.py    follows each of torch's CUDA kernels with the CPU's, which fills in the results
    operators.py  lists the operators that need more than that
    views.py      shows device memory to the CPU's kernels
    graphs.py     records that work during a capture, and does it at each replay
    nccl.py       puts Gloo in NCCL's place

Its modules import each other relatively, since a copy of them is imported under another name: see build.py.
"""

import os

NAME = "Stand-in sm_"  # with which runtime.c starts the name of each card
SETTING_PREFIX = "CUDA_STAND_IN_"


def is_active():
    """Return whether this process runs on the stand-in."""
    return f"{SETTING_PREFIX}CARDS" in os.environ
