"""NCCL needs real cards. Gloo also takes CUDA tensors, so a group that asks for NCCL gets Gloo."""

from torch import distributed

torch_new_group = distributed.new_group


def new_group(*args, backend=None, **kwargs):
    return torch_new_group(*args, backend="gloo" if backend == "nccl" else backend, **kwargs)


def install():
    distributed.new_group = new_group
