"""Compiling the runtime, and the environment in which Python uses it. Child processes inherit that environment."""

import hashlib
import os
import re
import shutil
import subprocess
from contextlib import suppress
from dataclasses import asdict, dataclass
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory

from . import SETTING_PREFIX

HERE = Path(__file__).parent
BUILDS = HERE.parent.parent / "build" / "cuda-stand-in"
LIBRARY = "libcuda.so.1"  # torch opens the driver by this name
CALLERS = "libc10_cuda.so", "libtorch_cuda.so", "libtorch_python.so"
REPLACED = "cuda", "__cuda", "cublas"
# The real runtime does these without a card.
LEFT_TO_CUDA = "__cudaRegister", "__cudaUnregister", "cudaGetErrorName", "cudaGetErrorString", "cudaRuntimeGetVersion"
# Torch calls the entry points of this group at the end of its own import.
ENTRY_POINTS = """[torch.backends]
stand_in_kernels = cuda_stand_in.kernels:install
stand_in_graphs = cuda_stand_in.graphs:install
stand_in_nccl = cuda_stand_in.nccl:install
"""


@dataclass(frozen=True)
class Machine:
    cards: int = 1
    capability: int = 80
    mib: int = 40960
    round_tf32: bool = False


def environment(machine):
    """Return the environment of this process, changed so that torch finds the `machine`."""
    folder = built()
    settings = {SETTING_PREFIX + name.upper(): str(int(value)) for name, value in asdict(machine).items()}
    return {
        **os.environ,
        **settings,
        "CUDA_VISIBLE_DEVICES": ",".join(map(str, range(machine.cards))),
        "LD_LIBRARY_PATH": _prepended(folder, "LD_LIBRARY_PATH"),
        "LD_PRELOAD": _prepended(LIBRARY, "LD_PRELOAD"),
        "PYTHONPATH": _prepended(folder, "PYTHONPATH"),
        "TORCH_DEVICE_BACKEND_AUTOLOAD": "1",
    }


def _prepended(entry, variable):
    return os.pathsep.join(filter(None, [str(entry), os.environ.get(variable)]))


def built():
    """Return a folder with the runtime and a copy of this package, which is importable without the repository."""
    sources = b"".join(file.read_bytes() for file in sorted(HERE.glob("*.*")))
    folder = BUILDS / f"{version('torch')}-{hashlib.sha256(sources).hexdigest()[:12]}"
    if folder.exists():
        return folder
    BUILDS.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(dir=BUILDS) as scratch:
        draft = Path(scratch, "draft")
        shutil.copytree(HERE, draft / "cuda_stand_in")
        _compile(draft)
        _declare_entry_points(draft)
        with suppress(OSError):  # another process was faster
            draft.rename(folder)
    return folder


def _compile(folder):
    torch = Path(find_spec("torch").origin).parent
    libraries = [torch / "lib" / name for name in CALLERS]
    if not (all(library.exists() for library in libraries) and shutil.which("gcc")):
        raise SystemExit("The CUDA stand-in needs Linux, gcc, and PyPI's build of torch for CUDA 13.")
    # A weak function gives way to one that runtime.c defines.
    stubs = [f"__attribute__((weak)) int {name}(void) {{ return 0; }}\n" for name in _functions_called_by(libraries)]
    (folder / "stubs.c").write_text("".join(stubs))
    # NVIDIA's headers include one that only triton's wheel has.
    headers = [*torch.parent.glob("nvidia/cu1*/include"), torch.parent / "triton/backends/nvidia/include"]
    flags = ["-O1", "-shared", "-fPIC", f"-Wl,-soname,{LIBRARY}", *(f"-I{each}" for each in headers)]
    subprocess.run(["gcc", *flags, HERE / "runtime.c", "stubs.c", "-o", LIBRARY], cwd=folder, check=True)


def _functions_called_by(libraries):
    listing = subprocess.check_output(["nm", "--dynamic", "--undefined-only", *libraries], text=True)
    names = set(re.findall(r" [Uw] (\w+)", listing))
    return sorted(name for name in names if name.startswith(REPLACED) and not name.startswith(LEFT_TO_CUDA))


def _declare_entry_points(folder):
    metadata = folder / "cuda_stand_in-0.dist-info"
    metadata.mkdir()
    (metadata / "METADATA").write_text("Metadata-Version: 2.1\nName: cuda-stand-in\nVersion: 0\n")
    (metadata / "entry_points.txt").write_text(ENTRY_POINTS)
