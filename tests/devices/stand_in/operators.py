"""Runs each operator with the CPU's kernel, under CUDA's rules."""

import re
from contextlib import contextmanager
from functools import cache, partial

import torch
from torch import Tensor

from tests.devices.stand_in import stream
from tests.devices.stand_in.arguments import leaves, mapped, mapped_arguments
from tests.devices.stand_in.backend import CPU, GENERATOR, drawing_from
from tests.devices.stand_in.memory import CPU_KERNELS, as_cpu_tensor, as_device_tensor, is_on_device

CPU_AUTOCAST = torch._C.DispatchKeySet(torch._C.DispatchKey.AutocastCPU)
INDEXING = {"index", "index_put", "index_put_", "_index_put_impl_"}
WITHOUT_CPU_KERNEL = re.compile(r"copy_|convolution(_backward)?|_foreach_(?!copy)\w+")
NOT_OFFERED = {"is_pinned", "_pin_memory", "_fused_sdp_choice"}

READING = re.compile(
    r"_local_scalar_dense|equal|nonzero|masked_select|_?unique\w*|bincount|_linalg_(eigh|svd)|nms"
)
"""The host needs their result, its size, or a solver's status."""
ASSERTING = re.compile(r"index|gather|scatter|take|put|embedding|nll_loss|binary_cross_entropy|multinomial")
BAD_VALUE = re.compile(
    r"out of (DATA )?bounds|(?<!Dimension )out of range|valid range|idx <|offsets\[|between 0 and 1|probabil"
)
"""The CPU's words for what those operators check inside a CUDA kernel. Shapes are checked on the host."""


@contextmanager
def inside_kernel():
    """Neither the caller's function modes nor the CPU's autocast reach into a kernel."""
    with torch._C.DisableTorchFunction(), torch._C._ExcludeDispatchKeyGuard(CPU_AUTOCAST):
        yield


def require_one_device(name, args, kwargs):
    given = leaves((*args, *kwargs.values()))
    if torch.Generator in map(type, given):
        raise RuntimeError("Expected a 'sim' device type for generator but found 'cpu'")
    operands = leaves((args[0], args[2:])) if name in INDEXING else () if name == "copy_" else given
    if any(isinstance(each, Tensor) and each.ndim and not is_on_device(each) for each in operands):
        raise RuntimeError(f"Expected all tensors to be on the same device, but {name} found sim:0 and cpu")


def is_read(name, args, kwargs):
    if name == "copy_":
        return not is_on_device(args[0])
    if name in INDEXING:
        indices = [each for each in args[1] if each is not None]
        is_fill = name != "index" and len(indices) == 1 and not args[2].ndim  # x[mask] = 0
        return not is_fill and any(is_on_device(each) and each.dtype == torch.bool for each in indices)
    if name == "repeat_interleave":
        return kwargs.get("output_size") is None
    return bool(READING.fullmatch(name))


def is_blocking_upload(name, args):
    if name in INDEXING:
        return any(each is not None and each.ndim and not is_on_device(each) for each in args[1])
    return name == "copy_" and not is_on_device(args[1]) and not any(args[2:])


@cache
def takes_tensors(operator):
    return [isinstance(each.type, torch.TensorType) for each in operator._schema.arguments]


def as_declared(given, is_tensor):
    """A number that PyTorch has wrapped in a tensor reaches Python as a number again."""
    is_wrapped = is_tensor and isinstance(given, int | float)
    return torch.tensor(given, device=CPU) if is_wrapped else given


def run_kernel(name, operator, args, kwargs):
    if name == "histc" and not args[0].is_floating_point():  # only CUDA's kernel takes integers
        return operator(args[0].double(), *args[1:], **kwargs).to(args[0].dtype)
    if torch.Tag.nondeterministic_seeded in operator.tags:
        operator = drawing_from(GENERATOR)(operator)
    try:
        return operator(*args, **kwargs)
    except (IndexError, RuntimeError) as error:
        if ASSERTING.search(name) and BAD_VALUE.search(str(error)):
            stream.fail(f"{name}: {error}")
        raise


def run_again(kernel, results):
    with inside_kernel():
        for old, new in zip(leaves(results), leaves(kernel()), strict=True):
            if isinstance(old, Tensor):
                old.copy_(new)


def run_on_cpu(name, operator, /, *args, **kwargs):
    originals = {}

    def lower(item):
        if not is_on_device(item):
            return CPU if isinstance(item, torch.device) else item
        lowered = as_cpu_tensor(item)
        originals[id(lowered)] = lowered, item
        return lowered

    def lift(item):
        if id(item) in originals:
            return originals[id(item)][1]
        return as_device_tensor(item) if isinstance(item, Tensor) and name != "copy_" else item

    with inside_kernel(), torch.no_grad():
        require_one_device(name, args, kwargs)
        if is_read(name, args, kwargs):
            stream.read(name)
        elif is_blocking_upload(name, args):
            stream.upload()
        stream.launch(name)
        args, kwargs = mapped_arguments(lower, args, kwargs)
        if not torch._C._should_allow_numbers_as_tensors(name):
            args = list(map(as_declared, args, takes_tensors(operator)))
        kernel = partial(run_kernel, name, operator, args, kwargs)
        result = kernel()
        if stream.is_capturing():
            stream.capture(partial(run_again, kernel, result))
        for lowered, original in originals.values():
            if lowered.shape != original.shape:  # the operator has resized it
                as_device_tensor(lowered, original)
        return mapped(lift, result)


def register(library):
    """Offer the operators of the library's namespace on the device."""
    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
    for full_name in torch._C._dispatch_get_all_op_names():
        space, _, rest = full_name.partition("::")
        name, _, overload = rest.partition(".")
        if space != library.ns or name in NOT_OFFERED or has_kernel(full_name, "CompositeImplicitAutograd"):
            continue
        if has_kernel(full_name, "CPU") or WITHOUT_CPU_KERNEL.fullmatch(name):
            operator = getattr(getattr(getattr(torch.ops, space), name), overload or "default")
            if operator.is_view or name == "set_":
                library.impl(operator, partial(operator.redispatch, CPU_KERNELS), "PrivateUse1")
            else:
                library.impl(operator, partial(run_on_cpu, name, operator), "PrivateUse1")
