"""Graphs. A capture does no work, and a replay does it on the addresses that the capture saw."""

import torch

from .views import unobserved

Graph = torch.cuda.CUDAGraph
torch_capture_begin, torch_capture_end, torch_replay = Graph.capture_begin, Graph.capture_end, Graph.replay


class Recording:
    current = None  # of the capture that is under way

    def __init__(self):
        self.calls = []
        self.generators = {}
        self.offsets = {}  # where each generator has got to within a replay


def run_or_record(call):
    if Recording.current:
        Recording.current.calls.append(call)
    else:
        call()


def record_draw(draw, generator, increment):
    """Each replay calls `draw` with the offset that the generator would have had without a graph."""
    recording = Recording.current
    key = generator._cdata  # one generator can have several Python objects
    offsets = recording.offsets

    def call():
        draw(offsets[key])
        offsets[key] += increment

    recording.generators[key] = generator
    recording.calls.append(call)


def capture_begin(graph, *args, **kwargs):
    torch_capture_begin(graph, *args, **kwargs)
    graph.recording = Recording.current = Recording()


def capture_end(graph):
    Recording.current = None
    torch_capture_end(graph)


def replay(graph):
    recording = graph.recording
    for key, generator in recording.generators.items():
        recording.offsets[key] = generator.get_offset()
    torch_replay(graph)
    with unobserved():
        for call in recording.calls:
            call()


def install():
    Graph.capture_begin, Graph.capture_end, Graph.replay = capture_begin, capture_end, replay
