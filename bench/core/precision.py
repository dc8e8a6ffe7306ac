"""The precisions that a device supports, and torch's TF32 flags."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Literal

import torch

from bench.core.config import Search

Precision = Literal["fp32", "tf32", "bf16"]

FIRST_WITH_TF32 = (8, 0)


def has_fast_bf16(device: torch.device) -> bool:
    """Return whether the device computes in bf16 itself. Elsewhere torch emulates it, slowly."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    capabilities = torch.cpu.get_capabilities()
    return bool(capabilities.get("avx512_bf16") or capabilities.get("amx_bf16"))


def has_tf32(device: torch.device) -> bool:
    """Return whether allowing TF32 changes anything on the device."""
    return device.type == "cuda" and torch.cuda.get_device_capability(device) >= FIRST_WITH_TF32


def resolve_precision(requested: Precision | Literal["auto"], device: torch.device) -> Precision:
    """Return the precision that `train.precision` means on the device."""
    if requested == "auto":
        return "bf16" if has_fast_bf16(device) else "fp32"
    return "fp32" if requested == "tf32" and not has_tf32(device) else requested


def resolve_search(requested: Search, device: torch.device) -> Search:
    """Return the precision that `eval.search` means on the device."""
    return "fp32" if requested == "tf32" and not has_tf32(device) else requested


def emulation_warning(what: str, device: torch.device) -> str | None:
    """Return a warning if `what`, which runs in bf16, would be emulated on this GPU."""
    if device.type != "cuda" or has_fast_bf16(device):
        return None
    return (
        f"warning: {what} is in bf16, which {torch.cuda.get_device_name(device)} only emulates, without cuDNN. "
        "That is slower than fp32. On a cluster, name cards that have bf16 in the profile's constraint."
    )


@contextmanager
def tf32(allowed: bool, *, cudnn_only: bool = False) -> Iterator[None]:
    """Allow or forbid TF32 on GPUs, and keep fp32 strict on CPUs.

    Torch's own default is `cudnn_only`: convolutions use TF32, and matrix products do not.
    """
    backends: Any = torch.backends
    on_gpu = [backends.cuda.matmul, backends.cudnn.conv, backends.cudnn.rnn]
    on_cpu = [backends.mkldnn.matmul, backends.mkldnn.conv, backends.mkldnn.rnn]
    flags = on_gpu + on_cpu
    before = [flag.fp32_precision for flag in flags]

    def apply(precisions: list[str]) -> None:
        # Torch has older flags too, and raises where they disagree. They go first, since they overwrite the newer.
        backends.cuda.matmul.allow_tf32 = precisions[0] == "tf32"
        backends.cudnn.allow_tf32 = precisions[1] == "tf32"
        for flag, precision in zip(flags, precisions, strict=True):
            flag.fp32_precision = precision

    try:
        cudnn = "tf32" if allowed else "ieee"
        matmul = "ieee" if cudnn_only else cudnn
        apply([matmul, cudnn, cudnn] + ["ieee"] * len(on_cpu))
        yield
    finally:
        apply(before)
