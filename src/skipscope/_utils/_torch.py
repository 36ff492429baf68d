"""Every use of PyTorch's private interfaces. Each has a test, which shows what a new release breaks."""

import inspect
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache
from types import FunctionType
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch._C import DisableTorchFunction
from torch._C import _DisableTorchDispatch as DisableTorchDispatch
from torch.optim import Optimizer
from torch.overrides import TorchFunctionMode
from torch.utils._device import DeviceContext
from torch.utils._python_dispatch import (
    TorchDispatchMode,
    _get_current_dispatch_mode_stack,
    _pop_mode,
    _push_mode,
)
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only
from torch.utils.checkpoint import CheckpointFunction
from torch.utils.data import DataLoader
from torch.utils.data._utils.fetch import _MapDatasetFetcher
from torch.utils.data.dataloader import _BaseDataLoaderIter as LoaderIterator

from skipscope._utils.global_state import is_isolated

__all__ = [
    "DisableTorchDispatch",
    "DisableTorchFunction",
    "LoaderIterator",
    "tree_leaves",
    "tree_map",
    "tree_map_only",
]

_TAKES_MANY_VERSIONS = torch.__version__ >= "2.7"

_CAPTURE_TESTS = [name for name in vars(Optimizer) if name.endswith("graph_capture_health_check")]

WRAPPED_MODULE_NAMES = ("_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module", "_forward_module")
"""Where `torch.compile`, activation checkpointing, FSDP and Fabric keep the module that they wrap."""

decomposed_attention = FunctionType(
    F.multi_head_attention_forward.__code__,
    {**vars(F), "has_torch_function": lambda _: False},
    argdefs=F.multi_head_attention_forward.__defaults__,
)
"""Multi-head attention that a function mode sees operator by operator, and not as one call."""


class WrapperTensor(Tensor):
    """A tensor with no memory, whose operators go straight to its class's `__torch_dispatch__`."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @classmethod
    def with_geometry(cls, *shape_strides_offset: Any, **dtype_and_device: Any) -> Self:
        return Tensor._make_wrapper_subclass(cls, *shape_strides_offset, **dtype_and_device)


class DispatchMode(TorchDispatchMode):
    """Sees each operator below autograd: in backward passes and TorchScript too."""

    supports_higher_order_operators = True

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # spares the import of the compiler, which takes seconds


class DrawsFrom(DispatchMode):
    """Has random operators draw from this generator, and refuses those that take none."""

    def __init__(self, generator: torch.Generator) -> None:
        super().__init__()
        self.generator = generator

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.Tag.nondeterministic_seeded not in getattr(func, "tags", ()):
            return func(*args, **kwargs)
        given = dict(zip((each.name for each in schema(func).arguments), args, strict=False)) | kwargs
        rates = [each.name for each in schema(func).arguments if each.name in ("dropout", "dropout_p")]
        if rates and not (given.get(rates[0]) and given.get("train", True)):
            return func(*args, **kwargs)  # attention or a recurrence, with its dropout off
        if func in _LIKE:
            drawn = _LIKE[func](args[0].shape, generator=self.generator, device=args[0].device)
            return drawn.to(kwargs.get("dtype") or args[0].dtype)
        return _with_generator(func)(*args, **kwargs | {"generator": self.generator})


class OnlyReads(DispatchMode):
    """Refuses any operator that would write to the memory of these tensors."""

    def __init__(self, tensors: Iterable[Tensor]) -> None:
        super().__init__()
        self.addresses = {each.untyped_storage().data_ptr() for each in tensors}

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        written = written_arguments(func, args, kwargs or {})
        if any(each.untyped_storage().data_ptr() in self.addresses for each in written):
            raise NotImplementedError(f"{func} would write to a weight")
        return func(*args, **kwargs or {})


@cache
def _with_generator(func: Any) -> Any:
    """The overload that takes the same arguments and a generator."""

    def arguments(overload: Any) -> set[tuple[str, str]]:
        return {(each.name, str(each.type)) for each in schema(overload).arguments}

    wanted = arguments(func) | {("generator", "Optional[Generator]")}
    overloads = (getattr(func.overloadpacket, name) for name in func.overloadpacket.overloads())
    if (found := next((each for each in overloads if arguments(each) == wanted), None)) is None:
        raise NotImplementedError(f"{func} draws random numbers, and takes no generator")
    return found


_LIKE: dict[Any, Any] = {
    torch.ops.aten.rand_like.default: torch.rand,
    torch.ops.aten.randn_like.default: torch.randn,
}


@contextmanager
def without_dispatch_modes() -> Iterator[None]:
    """For our own arithmetic, which a mode would only slow down."""
    modes = [_pop_mode() for _ in range(torch._C._len_torch_dispatch_stack())]
    try:
        yield
    finally:
        for mode in reversed(modes):
            _push_mode(mode)


def has_dispatch_mode(kind: type) -> bool:
    return any(isinstance(each, kind) for each in _get_current_dispatch_mode_stack())


def unobserved() -> AbstractContextManager[Any]:
    """For our own work on the user's tensors, which their modes and subclasses must not see."""
    return _without_any_mode() if torch._C._len_torch_dispatch_stack() else DisableTorchFunction()


@contextmanager
def _without_any_mode() -> Iterator[None]:
    with DisableTorchFunction(), DisableTorchDispatch():
        yield


@contextmanager
def only_function_modes(*modes: TorchFunctionMode) -> Iterator[None]:
    """Put this thread's function modes aside, and have these see every call."""
    others = _swap_function_modes(list(modes))
    try:
        with torch._C._EnableTorchFunction():
            yield
    finally:
        _swap_function_modes(others)


def _swap_function_modes(modes: list[Any]) -> list[Any]:
    """Both lists run from the bottom of the stack to its top."""
    earlier = [torch._C._pop_torch_function_stack() for _ in range(torch._C._len_torch_function_stack())]
    for each in modes:
        torch._C._push_on_torch_function_stack(each)
    return earlier[::-1]


def _pop_own_mode(mode: TorchFunctionMode) -> None:
    if (top := torch._C._pop_torch_function_stack()) is not mode:
        torch._C._push_on_torch_function_stack(top)


def set_function_mode(mode: TorchFunctionMode, *, active: bool) -> None:
    """Start or end a mode whose life does not nest with the user's, by keeping it under theirs."""
    if torch._C._len_torch_function_stack() == (not active):  # there is no other
        torch._C._push_on_torch_function_stack(mode) if active else _pop_own_mode(mode)
        return
    others = [each for each in _swap_function_modes([]) if each is not mode]
    if active:  # that of `set_default_device`, unlike that of a `with` block, insists on the lowest place
        others.insert(
            sum(isinstance(each, DeviceContext) and hasattr(each, "old_device") for each in others), mode
        )
    _swap_function_modes(others)


def compiler_entry_points() -> tuple[tuple[Any, str], tuple[Any, str]]:
    """The owner and the name of two functions of `torch.compile`.

    A compiled function calls the first as it starts, with a callback, and again as it ends. The second is
    given each captured graph, and returns the function that will run it.
    """
    from torch._dynamo import eval_frame, output_graph

    return (eval_frame, "_maybe_set_eval_frame"), (output_graph.OutputGraph, "call_user_compiler")


def norm_clipping() -> tuple[Any, str]:
    """The owner and the name of the function that `clip_grad_norm_` calls with the weights, the limit and the
    norm. It is looked up at each call, however the script has imported its caller."""
    return nn.utils.clip_grad, "_clip_grads_with_norm_"


def last_rates(scheduler: Any) -> list[float]:
    """Those that it has last set."""
    return list(vars(scheduler).get("_last_lr", ()))


def closed_form_rates(scheduler: Any) -> list[float]:
    """Those that one of PyTorch's own schedulers should have now, if it has a formula for them."""
    is_stock = type(scheduler).__module__ == torch.optim.lr_scheduler.__name__
    return scheduler._get_closed_form_lr() if is_stock and hasattr(scheduler, "_get_closed_form_lr") else []


def compiles_backward() -> bool:
    from torch._dynamo import compiled_autograd, config

    return bool(compiled_autograd.compiled_autograd_enabled or config.compiled_autograd)


def skip_compiling(function: Callable[..., Any]) -> None:
    """`torch.compile` will not start a graph in this function. It may still trace through it."""
    from torch._dynamo.eval_frame import skip_code

    skip_code(function.__code__)


def run_own_hooks(module: nn.Module, *args: Any) -> Any:
    """Call a module with its own forward hooks, but without those that are registered for all modules."""
    for key, hook in list(module._forward_pre_hooks.items()):
        hook(module, args, {}) if key in module._forward_pre_hooks_with_kwargs else hook(module, args)
    result = module.forward(*args)
    for hook in list(module._forward_hooks.values()):
        hook(module, args, result)
    return result


def step_without_hooks(optimizer: Optimizer, *closure: Callable[[], Any]) -> Any:
    """A step of one of PyTorch's optimisers, which the hooks for all optimisers do not see.

    Its test for a graph's capture is left out, since that may start an accelerator which no one uses.
    """
    vars(optimizer).update(dict.fromkeys(_CAPTURE_TESTS, lambda: None))
    with torch.no_grad():
        return inspect.unwrap(type(optimizer).step)(optimizer, *closure)


def autograd_number() -> int:
    """That which this thread's next operation with a gradient will get."""
    return int(torch.autograd._get_sequence_nr())


def autograd_numbers_behind(tensors: Iterable[Tensor]) -> set[int]:
    """Those of the operations that a backward pass from these tensors reaches."""
    pending = [each.grad_fn for each in tensors]
    seen: set[Any] = set()
    while pending:
        if (step := pending.pop()) is not None and step not in seen:
            seen.add(step)
            pending += [each for each, _ in step.next_functions]
    return {each._sequence_nr() for each in seen if not hasattr(each, "variable")}


def local_part(tensor: Tensor) -> Tensor:
    """This process's shard of a DTensor. Any other tensor is its own."""
    return getattr(tensor, "_local_tensor", tensor)


def new_iterator(loader: DataLoader[Any]) -> LoaderIterator:
    """One with workers of its own, even where the loader keeps a single iterator for all its epochs."""
    return loader._get_iterator()


def batch_fetching() -> tuple[Any, str]:
    """The owner and the name of the function by which a worker makes a batch of a map-style data set."""
    return _MapDatasetFetcher, "fetch"


def default_store() -> Any:
    """The table of keys and values through which the ranks have found each other."""
    return torch.distributed.distributed_c10d._get_default_store()


def collectives_so_far() -> int | None:
    """Of all process groups. None if one of them does not count its own."""
    groups: Iterable[Any] = torch.distributed.distributed_c10d._world.pg_map
    try:
        return sum(each._get_sequence_number_for_group() for each in groups)
    except RuntimeError:
        return None


def has_averaged(wrapper: nn.parallel.DistributedDataParallel) -> bool | None:
    """Whether any pass has been set up for that. None if a hook or the compiler has the task."""
    if wrapper._comm_hooks or getattr(wrapper, "_use_python_reducer", False):
        return None
    return bool(wrapper._get_ddp_logging_data().get("iteration"))


def custom_function_of(tensor: Tensor) -> type | None:
    """The custom autograd function that returned a tensor with a gradient, if one did."""
    return getattr(tensor.grad_fn, "_forward_cls", None)


def creation_number(step: Any = None) -> int:
    """Autograd numbers the steps of a thread's graphs as it makes them. By default, that of the next."""
    number: int = torch._C._autograd._get_sequence_nr() if step is None else step._sequence_nr()
    return number


def schema(func: Any) -> torch.FunctionSchema:
    return func._schema


def written_arguments(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Iterator[Tensor]:
    """The tensors that a dispatched operator may write to."""
    for position, name in _written_positions(func):
        given = args[position] if position < len(args) else kwargs.get(name)
        yield from (each for each in tree_leaves(given) if isinstance(each, Tensor))


@cache
def _written_positions(func: Any) -> list[tuple[int, str]]:
    """A norm's schema does not declare its running statistics. A higher-order operator has no schema."""
    return [
        (position, each.name)
        for position, each in enumerate(schema(func).arguments if hasattr(func, "_schema") else ())
        if (each.alias_info and each.alias_info.is_write) or each.name.startswith("running_")
    ]


def version(tensor: Tensor) -> int:
    """Autograd's count of the writes to a tensor."""
    return 0 if tensor.is_inference() else tensor._version


def set_version(tensor: Tensor, count: int) -> None:
    arguments: Any = ((tensor,), (count,)) if _TAKES_MANY_VERSIONS else (tensor, count)
    torch._C._autograd._unsafe_set_version_counter(*arguments)


def view_base(tensor: Tensor) -> Tensor:
    """The tensor of which this one is a view, or else itself."""
    return tensor if tensor._base is None else tensor._base


def tensor_hooks(tensor: Tensor) -> list[dict[int, Any] | None]:
    """The tables of a tensor's gradient hooks. Each is None until its first hook is registered."""
    return [tensor._backward_hooks, tensor._post_accumulate_grad_hooks]


def tensor_tables(module: nn.Module) -> tuple[dict[str, Any], dict[str, Any]]:
    """A module's own parameters and buffers, in tables that take any tensor."""
    return module._parameters, module._buffers


def forward_hooks(module: nn.Module) -> tuple[dict[int, Any], dict[int, Any]]:
    """The tables of the hooks that run before and after a module's forward."""
    return module._forward_pre_hooks, module._forward_hooks


def in_custom_function() -> bool:
    """Autograd switches off forward-mode gradients inside a custom Function's forward, and nowhere else."""
    return not torch._C._is_fwd_grad_enabled() and not torch.is_inference_mode_enabled()


def is_transformed() -> bool:
    """Whether tensors now stand for others, as under `torch.jit.trace`, `vmap` or `torch.func.grad`."""
    return torch._C._is_tracing() or torch._C._are_functorch_transforms_active()


def outside_transforms() -> AbstractContextManager[Any]:
    """For work on plain tensors, from inside a function of `torch.func`."""
    return torch._C._DisableFuncTorch()


def untransformed(tensor: Tensor) -> Tensor:
    """The plain tensor inside the wrappers of `torch.func`. Under `vmap`, it has more axes."""
    while torch._C._functorch.is_functorch_wrapped_tensor(tensor):
        tensor = torch._C._functorch.get_unwrapped(tensor)
    return tensor


def is_compiled(module: nn.Module) -> bool:
    return hasattr(module, "_torchdynamo_orig_callable")


def cpu_has_bfloat16() -> bool:
    return torch.cpu._is_avx512_bf16_supported()


def custom_op_name(operator: torch.library.CustomOpDef) -> str:
    return operator._name


def dispatched_operators() -> set[str]:
    """The names of all operators that are registered, those of extensions included."""
    return {name.partition("::")[2].partition(".")[0] for name in torch._C._dispatch_get_all_op_names()}


@contextmanager
def eagerly() -> Iterator[None]:
    """Run compiled code, and the code under a re-entrant checkpoint, as plain Python with plain autograd.

    This patches the whole process, so only one thread at a time may use it.
    """
    if is_isolated():  # such work runs neither
        yield
        return
    thread, checkpointed = threading.get_ident(), CheckpointFunction.apply

    def direct(function: Callable[..., Any], keep_random_state: bool, *args: Any) -> Any:
        if threading.get_ident() != thread:
            return checkpointed(function, keep_random_state, *args)
        has_gradient = any(isinstance(each, Tensor) and each.requires_grad for each in args)
        with torch.set_grad_enabled(has_gradient and torch.is_grad_enabled()):  # as the checkpoint would
            return function(*args)

    CheckpointFunction.apply = direct
    try:
        with torch.compiler.set_stance("force_eager") if "torch._dynamo" in sys.modules else nullcontext():
            yield
    finally:
        CheckpointFunction.apply = checkpointed
