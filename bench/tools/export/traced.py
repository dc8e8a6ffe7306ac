"""A model as a traced program, which needs none of the code or the files that it was built from."""

import io
import warnings

import torch
from torch import Tensor, nn

from bench.models.execution import frozen_copy, trial_batch

PROGRAM_FILE = "network.pt2"
SOURCE = f'''"""The network was traced in eval mode by torch {torch.__version__}, and is in {PROGRAM_FILE}."""

import io
from pathlib import Path

import torch
from torch.export.passes import move_to_device_pass


class Traced(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.program = Path(__file__).with_name("{PROGRAM_FILE}").read_bytes()
        self.register_buffer("device_marker", torch.empty(0), persistent=False)
        self.network = self.load_network()

    def load_network(self):
        program = torch.export.load(io.BytesIO(self.program))
        return move_to_device_pass(program, self.device_marker.device).module()

    def _apply(self, *args, **kwargs):
        """Behind .to() and .cuda(). They move only tensors, and a trace also names its device in its operations."""
        device = self.device_marker.device
        super()._apply(*args, **kwargs)
        if self.device_marker.device != device:
            weights = self.network.state_dict(keep_vars=True)
            self.network = self.load_network()
            self.network.load_state_dict(weights, assign=True)
        return self

    def forward(self, images):
        return self.network(images)

    def train(self, mode=True):
        """A trace has only the mode that it was made in."""
        self.training = False
        return self


def load_model():
    """In eval mode. It takes images in [0, 1]."""
    return Traced().eval()
'''


def traced_program(model: nn.Module, images: Tensor) -> bytes:
    """Return the content of PROGRAM_FILE, once it is seen to give the model's logits on `images`."""
    model = frozen_copy(model)
    any_batch = ({0: torch.export.Dim.AUTO},)
    content = io.BytesIO()
    with warnings.catch_warnings(action="ignore"):
        program = torch.export.export(model, (trial_batch(images),), dynamic_shapes=any_batch)
        for node in program.graph.nodes:
            node.meta.pop("stack_trace", None)  # its paths would name the author
        torch.export.save(program, content)
        loaded = torch.export.load(io.BytesIO(content.getvalue())).module()
    torch.testing.assert_close(loaded(images.clone()), model(images.clone()), rtol=1e-4, atol=1e-4)
    return content.getvalue()
