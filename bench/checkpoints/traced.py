"""A model as a traced program, which needs none of the code or the files that it was built from."""

import io
import warnings

import torch
from torch import Tensor, nn

from bench.models.execution import frozen_copy, pair_of

PROGRAM_FILE = "network.pt2"
SOURCE = f'''"""The network was traced in eval mode by torch {torch.__version__}, and is in {PROGRAM_FILE}."""

from pathlib import Path

import torch


class Traced(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.network = torch.export.load(Path(__file__).with_name("{PROGRAM_FILE}")).module()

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
        program = torch.export.export(model, (pair_of(images),), dynamic_shapes=any_batch)
        for node in program.graph.nodes:
            node.meta.pop("stack_trace", None)  # its paths would name the author
        torch.export.save(program, content)
        loaded = torch.export.load(io.BytesIO(content.getvalue())).module()
    torch.testing.assert_close(loaded(images.clone()), model(images.clone()), rtol=1e-4, atol=1e-4)
    return content.getvalue()
