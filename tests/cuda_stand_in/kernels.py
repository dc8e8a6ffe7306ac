"""Each CUDA kernel of torch runs, with its checks and allocations, and then the CPU's kernel fills in its results."""

import ctypes
import os
import threading
import warnings

import torch

from . import SETTING_PREFIX
from .graphs import Recording, record_draw, run_or_record
from .operators import CPU_VERSIONS, CUDNN, UNTOUCHED, WAITING, allows_tf32, to_tf32
from .views import CPU, empty_like, fill, on_host, tensors_in, unobserved

ROUNDS_TF32 = os.environ[f"{SETTING_PREFIX}ROUND_TF32"] == "1"
SMALLEST_INCREMENT = 4  # of a CUDA generator's offset

runtime = ctypes.PyDLL("libcuda.so.1")
library = torch.library.Library("aten", "IMPL")
thread = threading.local()


class Kernel:
    """Takes the place of an operator's CUDA kernel."""

    def __init__(self, operator, name):
        self.operator = operator
        self.name = name
        self.on_cpu = CPU_VERSIONS.get(name, operator)
        self.on_cuda = torch.library.get_kernel(operator, "CUDA")
        self.takes_tensor = [str(argument.type) == "Tensor" for argument in operator._schema.arguments]

    def __call__(self, keys, *args, **kwargs):
        if getattr(thread, "is_launching", False):  # the CPU's version of the calling kernel covers this one's work
            return self.call_cuda(keys, args, kwargs)
        with unobserved():
            return self.run(keys, args, kwargs)

    def run(self, keys, args, kwargs):
        result = self.launch(keys, args, kwargs)
        compute, outputs = self.computation(args, kwargs), on_host(result)
        run_or_record(lambda: fill(outputs, compute()))
        return result

    def launch(self, keys, args, kwargs):
        """Run torch's CUDA code, and return its results, which have no values yet."""
        _set_launching(True)
        try:
            return self.call_cuda(keys, args, kwargs)
        finally:
            _set_launching(False)

    def call_cuda(self, keys, args, kwargs):
        # The dispatcher has turned each tensor that wrapped a number into a Python number.
        restored = [
            torch.tensor(value, dtype=torch.result_type(tensors_in(args)[0], value), device=CPU)
            if is_tensor and isinstance(value, int | float)
            else value
            for value, is_tensor in zip(args, self.takes_tensor, strict=False)
        ]
        return self.on_cuda.call_boxed(keys, *restored, **kwargs)

    def computation(self, args, kwargs):
        """Return a function that computes the results from whatever is then at the arguments' addresses."""
        args = on_host(args)
        kwargs = {key: on_host(value) for key, value in kwargs.items()}
        if ROUNDS_TF32 and allows_tf32(self.name):
            return lambda: self.on_cpu(*map(to_tf32, args), **kwargs)
        return lambda: self.on_cpu(*args, **kwargs)


class RandomKernel(Kernel):
    """As on a card, its numbers depend only on the seed and the offset of a CUDA generator."""

    def __init__(self, operator, name):
        super().__init__(operator, name)
        self.increments = {}  # by the arguments' shapes. A capture cannot read an offset, so it relies on earlier calls

    def run(self, keys, args, kwargs):
        generator = _generator_among([*args, *kwargs.values()])
        shapes = tuple(tensor.shape for tensor in tensors_in(args))
        can_read_offset = generator.device.type == "cuda" and not Recording.current
        start = generator.get_offset() if can_read_offset else None
        result = self.launch(keys, args, kwargs)
        compute, outputs = self.computation(args, kwargs), on_host(result)

        def draw(offset):
            with torch.random.fork_rng(devices=[]):
                torch.default_generator.manual_seed(hash((generator.initial_seed(), offset)) % 2**32)
                fill(outputs, compute())

        if Recording.current:
            record_draw(draw, generator, self.increments.get(shapes, SMALLEST_INCREMENT))
        else:
            self.increments[shapes] = generator.get_offset() - start
            draw(start)
        return result


class CpuOnlyKernel(Kernel):
    """For an operator whose CUDA code cannot run. It makes the device check and the wait that this code would make."""

    def __call__(self, _keys, *args, **kwargs):
        with unobserved():
            device = self.common_device([*args, *kwargs.values()])
            if self.name in WAITING:
                torch.cuda.current_stream(device).synchronize()
            if "out" in kwargs:
                values = self.operator.overloadpacket(*on_host(args))
                fill(on_host(kwargs["out"].resize_(values.shape)), values)
                return kwargs["out"]
            compute = self.computation(args, kwargs)
            # A capture needs only the shapes, and must not move BatchNorm's statistics.
            values = self.on_cpu(*empty_like(on_host(args), CPU)) if Recording.current else compute()
            result = empty_like(values, device)
            outputs = on_host(result)
            if Recording.current:
                Recording.current.calls.append(lambda: fill(outputs, compute()))
            else:
                fill(outputs, values)
            return result

    def common_device(self, arguments):
        devices = {tensor.device for tensor in tensors_in(arguments)}
        if len(devices) > 1:
            raise RuntimeError(f"Expected all tensors to be on the same device, but {self.name} found {devices}")
        return devices.pop()


def _set_launching(value):
    thread.is_launching = value
    runtime.stand_in_set_launching(value)


def _generator_among(arguments):
    given = [argument for argument in arguments if isinstance(argument, torch.Generator)]
    return given[0] if given else torch.cuda.default_generators[torch.cuda.current_device()]


def _cuda_operators():
    """Yield each operator that computes on a card, and its name without the overload."""
    for full_name in torch._C._dispatch_get_all_op_names():
        namespace, _, rest = full_name.partition("::")
        name, _, overload = rest.partition(".")
        # One kernel of copy_ serves every device.
        has_kernel = rest == "copy_" or torch._C._dispatch_has_kernel_for_dispatch_key(full_name, "CUDA")
        if namespace == "aten" and has_kernel and name not in UNTOUCHED:
            operator = getattr(getattr(torch.ops.aten, name), overload or "default")
            if not operator.is_view:
                yield operator, name


def _kernel_for(operator, name):
    if name in WAITING or name in CUDNN:
        return CpuOnlyKernel(operator, name)
    if torch.Tag.nondeterministic_seeded in operator.tags and "attention" not in name:
        return RandomKernel(operator, name)
    return Kernel(operator, name)


def install():
    kernels = [_kernel_for(operator, name) for operator, name in _cuda_operators()]
    with warnings.catch_warnings(action="ignore"):  # that kernels are overridden
        for kernel in kernels:
            library.impl(kernel.operator, kernel, "CUDA", with_keyset=True, allow_override=True)
    runtime.stand_in_enable()
