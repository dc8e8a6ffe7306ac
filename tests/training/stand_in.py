"""A CUDA graph's behaviour on a CPU: a capture does no work, and a replay repeats operators on the same memory."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only


def tensors_in(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def address(tensor):
    return tensor.untyped_storage().data_ptr()


class Recording(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []
        self.outside = {}  # each storage that was there before, with its bytes as they were
        self.own = {}

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func is torch.ops.aten._local_scalar_dense.default:
            raise RuntimeError("operation not permitted when stream is capturing")
        for tensor in tensors_in((args, kwargs)):
            if address(tensor) not in self.own and address(tensor) not in self.outside:
                self.outside[address(tensor)] = tensor.untyped_storage(), tensor.untyped_storage().clone()
        inputs = tree_map_only(torch.Tensor, torch.Tensor.detach, (args, kwargs or {}))
        result = func(*args, **(kwargs or {}))
        outputs = [tensor.detach() for tensor in tensors_in(result)]
        self.own |= {address(each): each.untyped_storage() for each in outputs if address(each) not in self.outside}
        if (outputs or func._schema.is_mutable) and torch.Tag.inplace_view not in func.tags:
            self.calls.append((func, inputs, outputs))
        return result

    def spoil(self):
        for storage in self.own.values():
            storage.fill_(255)  # NaN in every floating-point type

    @torch.no_grad()
    def replay(self):
        for func, (args, kwargs), outputs in self.calls:
            for fixed, fresh in zip(outputs, tensors_in(func(*args, **kwargs)), strict=True):
                if address(fixed) != address(fresh):
                    fixed.copy_(fresh)


class StandIn:
    """As with graphs that share a pool, replaying one destroys what the others have computed."""

    def __init__(self, generator):
        self.generators = generator, torch.default_generator
        self.recordings = []
        self.replays = 0

    def __call__(self, work):
        states = [generator.get_state() for generator in self.generators]
        with Recording() as recording:
            work()
        for storage, original in recording.outside.values():
            storage.copy_(original)
        for generator, state in zip(self.generators, states, strict=True):
            generator.set_state(state)
        self.recordings = [*self.recordings[-1:], recording]

        def replay():
            self.replays += 1
            for each in self.recordings:
                each.spoil()
            recording.replay()

        return replay


def install(monkeypatch):
    """Returns the list of the recorders that get made."""
    made = []

    def recorder_for(generator):
        made.append(StandIn(generator))
        return made[-1]

    monkeypatch.setattr("bench.training.graphs.recorder.recorder_for", recorder_for)
    return made
