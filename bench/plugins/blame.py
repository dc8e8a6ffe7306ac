"""Saying where in the user's code an error arose."""

import re
import sysconfig
import traceback
from pathlib import Path

from bench.core.errors import summary
from bench.plugins.sources import LIBRARY_FOLDERS

NOT_THE_USER_S = (Path(__file__).parent.parent, Path(sysconfig.get_path("stdlib")))
DEVICE_ERROR = re.compile(
    r"no NVIDIA driver|compiled with CUDA|No CUDA GPUs|on a CUDA device|invalid device|torch\.cuda\.\w+Tensor"
    r"|driver on your system|(same|expected|for mps) device|CUDA.? backend"
)
DEVICE_FIX = (
    "The code fixes a device, as .cuda() does, but the harness moves the model itself: keep constants in buffers, "
    "make new tensors on the input's device, and give torch.load map_location='cpu'"
)


def located(error: BaseException) -> str:
    """Return the error in one line, with the last line of the user's own code that it came through."""
    own = [frame for frame in traceback.extract_tb(error.__traceback__) if _is_own(Path(frame.filename))]
    if not own:
        return summary(error)
    frame = own[-1]
    return f"{summary(error)}, from `{frame.line}` at line {frame.lineno} of {Path(frame.filename).name}"


def is_about_devices(error: BaseException) -> bool:
    """Return whether the error comes of a device that is missing, or of tensors on two of them."""
    return bool(DEVICE_ERROR.search(summary(error)))


def _is_own(file: Path) -> bool:
    is_library = bool(LIBRARY_FOLDERS & set(file.parts)) or any(map(file.is_relative_to, NOT_THE_USER_S))
    return file.suffix == ".py" and not is_library
