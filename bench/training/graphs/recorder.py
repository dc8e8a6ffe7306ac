"""Recording work on a GPU without doing it, so that it can be replayed with one launch."""

import gc
from collections.abc import Callable

import torch

# From this version on, a capture registers the generators that it draws from, and doing it by hand prints a notice.
FIRST_TO_FIND_GENERATORS = "2.14"

Work = Callable[[], None]
# It runs the Python code of its argument once, and returns a function that does the device's part of it.
Recorder = Callable[[Work], Work]


def recorder_for(generator: torch.Generator) -> Recorder | None:
    """Return a recorder for work that draws from `generator`, or None if its device has no graphs."""
    return CudaRecorder(generator) if generator.device.type == "cuda" else None


class CudaRecorder:
    """All its graphs share their memory, so what one has computed must be copied before another is replayed."""

    def __init__(self, generator: torch.Generator) -> None:
        self._generator = generator
        self._stream = torch.cuda.Stream(generator.device)
        self._latest: torch.cuda.CUDAGraph | None = None  # keeps the shared memory alive

    def __call__(self, work: Work) -> Work:
        graph = torch.cuda.CUDAGraph()
        if torch.__version__ < FIRST_TO_FIND_GENERATORS:
            graph.register_generator_state(self._generator)
        torch.cuda.synchronize()
        if self._latest is None:  # the graphs' memory is still to be allocated, and a capture cannot release the cache
            torch.cuda.empty_cache()
        # Not torch.cuda.graph, which empties the allocator's cache each time. Freeing a graph would end the capture.
        gc.disable()
        try:
            with torch.cuda.stream(self._stream):
                graph.capture_begin(pool=self._latest.pool() if self._latest else None)
                try:
                    work()
                finally:
                    graph.capture_end()
        finally:
            gc.enable()
        self._latest = graph
        return graph.replay
