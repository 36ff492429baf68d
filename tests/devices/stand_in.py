"""A stand-in accelerator called "sim", whose memory is the host's. Importing this changes PyTorch for good.

It keeps CUDA's rules. An operator refuses to mix its tensors with the CPU's, `.numpy()` and a CPU generator
are refused, random numbers come from a generator of its own, and a recurrent layer in eval mode has no
backward pass while cuDNN is on. Under `without_float64` it also refuses that type, as Apple's MPS does.
"""

import warnings
from contextlib import contextmanager
from functools import partial

import torch
from torch import Tensor
from torch.utils import backend_registration
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

GENERATOR = torch.Generator().manual_seed(1234)
CPU, CPU_KERNELS = torch.device("cpu"), torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
INDEXING = {"index", "index_put", "index_put_", "_index_put_impl_"}
WITHOUT_CPU_KERNEL = {"copy_", "convolution", "convolution_backward"}
NOT_OFFERED = {"is_pinned", "_pin_memory", "_fused_sdp_choice"}

refused_types = set()
calls = set()
"""The names of the operators that have run on the device."""


class Backend(backend_registration._DummyBackendModule):
    def manual_seed_all(self, seed):
        GENERATOR.manual_seed(seed)

    def get_rng_state(self, device=None):
        return GENERATOR.get_state()

    def set_rng_state(self, state, device=None):
        GENERATOR.set_state(state)

    def get_amp_supported_dtype(self):
        return [torch.float16, torch.bfloat16]


backend_registration._setup_privateuseone_for_python_backend("sim", Backend())
torch.accelerator.device_count = lambda: 1
DEVICE = torch.device("sim", 0)


@contextmanager
def without_float64():
    refused_types.add(torch.float64)
    try:
        yield
    finally:
        refused_types.clear()


def is_on_device(item):
    return isinstance(item, Tensor) and item.device.type == DEVICE.type


def share_memory(tensor, target, device):
    """Make `target`, which is on `device`, a view of the same memory as `tensor`."""
    owner = tensor.untyped_storage()
    storage = torch._C._construct_storage_from_data_pointer(owner.data_ptr(), device, owner.nbytes())
    storage.owner = owner
    place = tensor.storage_offset(), tensor.shape, tensor.stride()
    torch.ops.aten.set_.source_Storage_storage_offset.redispatch(CPU_KERNELS, target, storage, *place)
    return target


def as_device_tensor(tensor, target=None):
    if tensor.dtype in refused_types:
        raise TypeError(f"Cannot convert a tensor to {tensor.dtype}, which the device does not support.")
    if not tensor.untyped_storage().nbytes():
        tensor = torch.empty(1, dtype=tensor.dtype, device=CPU).as_strided(tensor.shape, tensor.stride())
    target = torch._C._acc.create_empty_tensor((0,), tensor.dtype) if target is None else target
    return share_memory(tensor, target, DEVICE)


def as_cpu_tensor(tensor):
    if not tensor.numel():
        return torch.empty(tensor.shape, dtype=tensor.dtype, device=CPU)
    return share_memory(tensor, torch.empty(0, dtype=tensor.dtype, device=CPU), CPU)


def require_one_device(name, args, kwargs):
    leaves = tree_leaves((args, kwargs))
    if any(isinstance(each, torch.Generator) for each in leaves):
        raise RuntimeError("Expected a 'sim' device type for generator but found 'cpu'")
    operands = tree_leaves((args[0], args[2:])) if name in INDEXING else () if name == "copy_" else leaves
    if any(isinstance(each, Tensor) and each.ndim and not is_on_device(each) for each in operands):
        raise RuntimeError(f"Expected all tensors to be on the same device, but {name} found sim:0 and cpu")


@contextmanager
def own_generator():
    saved = torch.get_rng_state()
    torch.set_rng_state(GENERATOR.get_state())
    try:
        yield
    finally:
        GENERATOR.set_state(torch.get_rng_state())
        torch.set_rng_state(saved)


def as_declared(given, argument):
    """A number that PyTorch has wrapped in a tensor reaches Python as a number again."""
    is_wrapped = isinstance(given, int | float) and isinstance(argument.type, torch.TensorType)
    return torch.tensor(given, device=CPU) if is_wrapped else given


def run_on_cpu(name, operator, /, *args, **kwargs):
    originals = {}

    def lower(item):
        if not is_on_device(item):
            return CPU if isinstance(item, torch.device) else item
        lowered = as_cpu_tensor(item)
        originals[id(lowered)] = lowered, item
        return lowered

    def lift(tensor):
        if id(tensor) in originals:
            return originals[id(tensor)][1]
        return tensor if name == "copy_" else as_device_tensor(tensor)

    calls.add(name)
    with torch._C.DisableTorchFunction(), torch.no_grad():
        require_one_device(name, args, kwargs)
        args, kwargs = tree_map(lower, (args, kwargs))
        if not torch._C._should_allow_numbers_as_tensors(name):
            args = list(map(as_declared, args, operator._schema.arguments))
        if torch.Tag.nondeterministic_seeded in operator.tags:
            operator = own_generator()(operator)
        result = operator(*args, **kwargs)
        for lowered, original in originals.values():
            if lowered.shape != original.shape:  # the operator has resized it
                as_device_tensor(lowered, original)
        return tree_map_only(Tensor, lift, result)


def run_recurrence(operator, *args):
    def refuse(gradient):
        raise RuntimeError("cudnn RNN backward can only be called in training mode")

    is_training = args[6]
    with torch._C.DisableTorchFunction():
        with own_generator():
            results = operator(*tree_map_only(Tensor, Tensor.cpu, args))
        for each in results if torch.backends.cudnn.enabled and not is_training else ():
            if each.requires_grad:
                each.register_hook(refuse)
        return tuple(each.to(DEVICE) for each in results)


def register(library):
    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
    for full_name in torch._C._dispatch_get_all_op_names():
        space, _, rest = full_name.partition("::")
        name, _, overload = rest.partition(".")
        if space != "aten" or name in NOT_OFFERED or has_kernel(full_name, "CompositeImplicitAutograd"):
            continue
        if has_kernel(full_name, "CPU") or name in WITHOUT_CPU_KERNEL:
            operator = getattr(getattr(torch.ops.aten, name), overload or "default")
            if operator.is_view or name == "set_":
                library.impl(operator, partial(operator.redispatch, CPU_KERNELS), "PrivateUse1")
            else:
                library.impl(operator, partial(run_on_cpu, name, operator), "PrivateUse1")
    for operator in (torch.ops.aten.lstm.input, torch.ops.aten.gru.input):
        library.impl(operator, partial(run_recurrence, operator), "AutogradPrivateUse1")


LIBRARY = torch.library.Library("aten", "IMPL")
with warnings.catch_warnings(action="ignore"):
    register(LIBRARY)
