"""Builds a model without allocating its large weights."""

from collections.abc import Callable
from itertools import count
from math import sqrt
from typing import Any

import torch
from torch import Tensor, nn

from skipscope._utils._torch import DispatchMode
from skipscope._utils.global_state import fork_rng
from skipscope.capture.lazy_init.contents import LEAST_PATCH, SAMPLE_SIZE, Contents, constant, normal, uniform
from skipscope.capture.lazy_init.dispatch import DeferredCall, Dispatcher, operator, whole
from skipscope.capture.lazy_init.shapes import StridedView, infer
from skipscope.capture.lazy_init.tensor import LazyStorage, LazyTensor
from skipscope.errors import ModelError, SkipscopeError
from skipscope.graph.nodes import substitute

LARGE = 2**16
"""Floating-point matrices with more entries than this are not allocated."""
MOST_REAL_BYTES = 2**31
"""The memory allowed for large tensors that are no independent draws, and so must be real."""

_ZERO_MEAN = 0.01  # in standard deviations. The sample is balanced, so a true zero is far closer
_FACTORIES = {"empty", "empty_strided", "zeros", "ones", "full", "rand", "randn"}


def without_weights(factory: Callable[[], nn.Module]) -> nn.Module:
    """Call `factory`, and return its model with a `LazyTensor` for each large random weight.

    Small parameters and all buffers are real. So are weights with a structure, such as an identity.
    """
    dispatcher = _InitDispatcher()
    try:
        with fork_rng(), torch.inference_mode(False), _LazyInitMode(dispatcher):
            model = factory()
    except SkipscopeError:
        raise
    except Exception as error:
        raise ModelError(
            f"The model's factory failed: {type(error).__name__}: {error}. Check that it runs when called "
            "with no arguments. If it does, pass the built model instead."
        ) from error
    if not isinstance(model, nn.Module):
        raise ModelError(f"The factory returned {type(model).__name__}. It must return a torch.nn.Module.")
    _allocate_the_rest(model, dispatcher)
    return model


class _InitDispatcher(Dispatcher):
    """Operators as they run while a model is built."""

    def __init__(self) -> None:
        self.draws = count()
        self.real_bytes = 0

    def create(self, name: str, geometry: StridedView, args: tuple[Any, ...]) -> LazyTensor:
        if name == "randn":
            sample = normal(next(self.draws))
        elif name == "normal":
            sample = args[0] + args[1] * normal(next(self.draws))
        elif name == "rand":
            sample = uniform(next(self.draws))
        else:
            sample = constant(float(args[-1] if name == "full" else name == "ones"))
        return LazyTensor(geometry, LazyStorage(Contents(geometry.end, sample, seed=next(self.draws))))

    def apply(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if operator(func).name == "linalg_qr" and _is_random(args[0]):
            return self._orthogonal(*infer(func, args, kwargs))
        return super().apply(func, args, kwargs)

    def computable(self, call: DeferredCall) -> bool:
        return call.known

    def write(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        target = kwargs["out"] if "out" in kwargs else args[0]
        if not isinstance(target, LazyTensor):
            return super().write(func, args, kwargs)
        shared, geometry = target.shared, target.geometry
        before = shared.contents
        entire = geometry.entries == before.size
        if entire or (geometry.dense and before.sample is not None and _worth_patching(func, args, target)):
            sample = self._written(func, args, kwargs)
            if sample is not None:
                sample = sample if entire else _patched(before, geometry, sample)
                shared.contents = Contents(before.size, sample, not entire, next(self.draws))
                shared.real = None
                return target
        self._write_materialised(func, args, kwargs, target)
        return target

    def _written(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor | None:
        """A sample of what an operator writes, if it writes independent entries."""
        op = operator(func)
        if op.name == "normal_":
            mean, std = args[1:] + (0.0, 1.0)[len(args) - 1 :]
            return normal(next(self.draws)).mul(std).add_(mean)
        if op.name == "uniform_":
            low, high = args[1:] + (0.0, 1.0)[len(args) - 1 :]
            return uniform(next(self.draws)).mul(high - low).add_(low)
        return DeferredCall(func, args, kwargs).on_samples() if op.entrywise else None

    def _write_materialised(self, func: Any, args: Any, kwargs: Any, target: LazyTensor) -> None:
        shared = target.shared
        storage = shared.real
        if storage is None:
            self.count_allocation(shared.contents.size * target.element_size())
            storage = whole(target.value())

        def numbers(tensor: LazyTensor) -> Tensor:
            return tensor.geometry.view(storage) if tensor.shared is shared else tensor.value().materialise()

        func(*substitute(args, LazyTensor, numbers), **substitute(kwargs, LazyTensor, numbers))
        shared.contents, shared.real = Contents(len(storage), thunk=lambda: storage), storage

    def _orthogonal(self, q: StridedView, r: StridedView) -> tuple[LazyTensor, LazyTensor]:
        """The entries of a large random orthogonal matrix are normal. Only R's diagonal is ever read."""
        length = sqrt(q.shape[-2])
        return self.create("normal", q, (0.0, 1 / length)), self.create("full", r, (length,))

    def count_allocation(self, size: int) -> None:
        self.real_bytes += size
        if self.real_bytes > MOST_REAL_BYTES:
            raise ModelError(
                f"The factory makes over {MOST_REAL_BYTES >> 30} GiB of buffers, or of weights that are "
                "loaded or structured rather than drawn independently, and those have to be allocated. "
                "Build the model with random weights, or pass the built model instead of its factory."
            )


class _LazyInitMode(DispatchMode):
    def __init__(self, dispatcher: _InitDispatcher) -> None:
        super().__init__()
        self.dispatcher = dispatcher

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = operator(func).name.removeprefix("new_").removesuffix("_like")
        creates = name in _FACTORIES or func is torch.ops.aten.normal.float_float
        vector = creates and isinstance(args[0], list) and len(args[0]) < 2
        if creates and not vector and "out" not in kwargs:
            geometry = infer(func, args, kwargs)
            if geometry.entries > LARGE and len(geometry.shape) > 1 and geometry.dtype.is_floating_point:
                return self.dispatcher.create(name, geometry, args)
        if LazyTensor in types:
            return self.dispatcher.apply(func, args, kwargs)
        return func(*args, **kwargs)


def _is_random(tensor: LazyTensor) -> bool:
    sample = tensor.shared.contents.sample
    return sample is not None and bool(sample.mean().abs() < _ZERO_MEAN * sample.std())


def _worth_patching(func: Any, args: tuple[Any, ...], target: LazyTensor) -> bool:
    """A sample can follow a write to a large part, and do without a row of zeros for padding."""
    name = operator(func).name
    zeroes = name == "zero_" or (
        name in ("fill_", "copy_")
        and not isinstance(args[1], LazyTensor)
        and not torch.as_tensor(args[1]).any()
    )
    return zeroes or target.geometry.entries >= LEAST_PATCH * target.shared.contents.size


def _patched(contents: Contents, geometry: StridedView, written: Tensor) -> Tensor:
    assert contents.sample is not None
    sample, part = contents.sample.clone(), contents.part(geometry)
    size = part.stop - part.start
    sample[part] = written.sort().values[(2 * torch.arange(size) + 1) * SAMPLE_SIZE // (2 * size or 1)]
    return sample


def _allocate_the_rest(model: nn.Module, dispatcher: _InitDispatcher) -> None:
    """Make real whatever is not a large weight of independent draws. Tied tensors stay tied."""
    made: dict[int, tuple[Tensor, Tensor]] = {}

    def real(tensor: LazyTensor) -> Tensor:
        if id(tensor) not in made:
            dispatcher.count_allocation(0 if tensor.shared.real is not None else tensor.nbytes)
            numbers = tensor.value().materialise() if tensor.shared.real is not None else tensor.materialise()
            weight = isinstance(tensor, nn.Parameter)
            made[id(tensor)] = tensor, nn.Parameter(numbers, tensor.requires_grad) if weight else numbers
        return made[id(tensor)][1]

    for module in model.modules():
        for name, weight in list(module.named_parameters(recurse=False, remove_duplicate=False)):
            if isinstance(weight, LazyTensor) and (
                weight.shared.contents.sample is None or weight.numel() <= LARGE
            ):
                setattr(module, name, real(weight))
        for name, buffer in list(module.named_buffers(recurse=False, remove_duplicate=False)):
            if isinstance(buffer, LazyTensor):
                setattr(module, name, real(buffer))
