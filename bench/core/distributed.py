"""The process group that trains one run, through torch.distributed."""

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

# The other ranks wait while rank 0 validates or saves, however long that takes. If a rank dies, they fail at once.
IDLE_TIMEOUT = timedelta(days=7)
# Within an update, a long wait means that the ranks have taken different branches.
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
        """Sum tensors on the device over all ranks, in place."""
        _coalesced(tensors, lambda flat: distributed.all_reduce(flat, group=self._on_device))

    def broadcast(self, tensors: Sequence[Tensor]) -> None:
        """Broadcast tensors on the device from rank 0, in place."""
        _coalesced(tensors, lambda flat: distributed.broadcast(flat, 0, group=self._on_device))

    def any_of(self, flags: Sequence[bool]) -> list[bool]:
        """Return, for each flag, whether any process has it set."""
        counts = torch.tensor(flags, dtype=torch.int32)
        distributed.all_reduce(counts)
        return counts.bool().tolist()

    def barrier(self) -> None:
        self.any_of([True])

    def broadcast_object(self, value: Any = None) -> Any:
        """Broadcast an object from rank 0."""
        objects = [value]
        distributed.broadcast_object_list(objects, 0)
        return objects[0]

    def agrees_on(self, text: str) -> bool:
        """Return whether all processes give the same text."""
        texts = [""] * self.size
        distributed.all_gather_object(texts, text)
        return len(set(texts)) == 1


@contextmanager
def process_group(
    rendezvous: Path, rank: int, size: int, device: torch.device, *, one_machine: bool
) -> Iterator[DistributedContext]:
    """Join the processes that give the same new `rendezvous` file. They use NCCL on GPUs, and Gloo on CPUs.

    An exception leaves the process group open, since the other processes are then not closing theirs.
    """
    if one_machine:  # so that nothing listens on the network
        loopback = next(name for _, name in socket.if_nameindex() if name.startswith("lo"))
        os.environ["GLOO_SOCKET_IFNAME"] = loopback
        os.environ["NCCL_SOCKET_IFNAME"] = loopback
    if device.index is not None:
        torch.cuda.set_device(device)
    store = distributed.FileStore(str(rendezvous), size)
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


def _coalesced(tensors: Sequence[Tensor], collective: Callable[[Tensor], object]) -> None:
    """Run a collective on the tensors in place, outside autograd, with one call for each dtype."""
    for dtype in dict.fromkeys(tensor.dtype for tensor in tensors):
        bucket = [tensor.data for tensor in tensors if tensor.dtype == dtype]
        flat = torch.cat([tensor.reshape(-1) for tensor in bucket])
        collective(flat)
        for tensor, part in zip(bucket, flat.split([tensor.numel() for tensor in bucket]), strict=True):
            tensor.copy_(part.view(tensor.shape))
