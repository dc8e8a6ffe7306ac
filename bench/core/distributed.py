"""The processes that train one run together, through torch.distributed. That of rank 0 is the leader."""

import os
import socket
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, distributed

# The others wait while the leader probes or saves, however long that takes. A death ends their wait at once.
IDLE_TIMEOUT = timedelta(days=7)
# Within an update, it is processes that have taken different branches that wait for each other.
COLLECTIVE_TIMEOUT = timedelta(minutes=30)
# Closing takes a second or two. This leaves time for a requeue after the warning of a time limit.
CLOSE_SECONDS = 10.0


@dataclass(frozen=True)
class DistributedContext:
    """Every process must make the same calls, in the same order."""

    rank: int
    size: int
    _on_device: Any  # the group for the device's tensors. The default one is for the host's

    def all_reduce(self, tensors: Sequence[Tensor]) -> None:
        """Replace each of the device's tensors with its sum over the processes."""
        _as_one(tensors, lambda flat: distributed.all_reduce(flat, group=self._on_device))

    def broadcast(self, tensors: Sequence[Tensor]) -> None:
        """Replace each of the device's tensors with the leader's."""
        _as_one(tensors, lambda flat: distributed.broadcast(flat, 0, group=self._on_device))

    def any_of(self, flags: Sequence[bool]) -> list[bool]:
        """Return, for each flag, whether any process has it set."""
        counts = torch.tensor(flags, dtype=torch.int32)
        distributed.all_reduce(counts)
        return counts.bool().tolist()

    def barrier(self) -> None:
        self.any_of([True])

    def broadcast_object(self, value: Any = None) -> Any:
        """Return the value that the leader gives."""
        box = [value]
        distributed.broadcast_object_list(box, 0)
        return box[0]

    def agrees_on(self, text: str) -> bool:
        """Return whether all processes give the same text."""
        texts = [""] * self.size
        distributed.all_gather_object(texts, text)
        return len(set(texts)) == 1


@contextmanager
def process_group(
    meeting: Path, rank: int, size: int, device: torch.device, *, one_machine: bool
) -> Iterator[DistributedContext]:
    """Yield the team of the processes that name the same new file, `meeting`. They use NCCL on GPUs, or else Gloo.

    An exception leaves the process group open, since the other processes are then not closing theirs.
    """
    if one_machine:  # so that nothing listens on the network
        loopback = next(name for _, name in socket.if_nameindex() if name.startswith("lo"))
        os.environ["GLOO_SOCKET_IFNAME"] = loopback
        os.environ["NCCL_SOCKET_IFNAME"] = loopback
    if device.index is not None:
        torch.cuda.set_device(device)
    store = distributed.FileStore(str(meeting), size)
    distributed.init_process_group("gloo", store=store, rank=rank, world_size=size, timeout=IDLE_TIMEOUT)
    backend = "nccl" if device.type == "cuda" else "gloo"
    yield DistributedContext(rank, size, distributed.new_group(backend=backend, timeout=COLLECTIVE_TIMEOUT))
    close_group()


def close_group() -> None:
    """Destroy the process group, as every rank must at the same time. If that takes too long, it stays open."""
    with_deadline(distributed.destroy_process_group)  # NCCL waits for the other ranks, with no timeout of its own


def with_deadline(closing_step: Callable[[], None]) -> None:
    """Call the function in a thread, and wait at most `CLOSE_SECONDS` for it. An error in it is only logged."""
    thread = threading.Thread(target=closing_step, daemon=True)
    thread.start()
    thread.join(CLOSE_SECONDS)


def has_open_group() -> bool:
    """Return whether this process has a process group.

    One that is left over from a run may block the GPU and Python's own exit, so the process must end by `os._exit`.
    """
    return distributed.is_initialized()


def is_lost_connection(error: BaseException) -> bool:
    """Return whether the error only says that another process is gone. Gloo has no type of exception for that."""
    return isinstance(error, RuntimeError) and "gloo/transport/" in str(error)


def _as_one(tensors: Sequence[Tensor], exchange: Callable[[Tensor], object]) -> None:
    """Change the tensors in place, unseen by autograd, with one exchange for each type of number among them."""
    for dtype in dict.fromkeys(tensor.dtype for tensor in tensors):
        alike = [tensor.data for tensor in tensors if tensor.dtype == dtype]
        flat = torch.cat([tensor.reshape(-1) for tensor in alike])
        exchange(flat)
        for tensor, part in zip(alike, flat.split([tensor.numel() for tensor in alike]), strict=True):
            tensor.copy_(part.view(tensor.shape))
