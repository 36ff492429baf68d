"""Runs operators on lazy tensors.

An operator that treats entries alike runs on their samples. Any other is noted as a thunk, which runs
on drawn numbers only if those are asked for. A signal that has passed a large weight has neither.
"""

from collections.abc import Callable
from functools import cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from skipscope._utils import _torch
from skipscope.capture.lazy_init.contents import Contents
from skipscope.capture.lazy_init.shapes import StridedView, infer
from skipscope.capture.lazy_init.tensor import LazyStorage, LazyTensor, LazyValue
from skipscope.graph.nodes import substitute

_MOST_STEPS = 64  # a longer thunk is dropped, lest it keep a deep model's whole pass alive
_PRODUCTS = {"mm", "addmm", "bmm", "baddbmm", "convolution", "mkldnn_rnn_layer"}
_ENTRYWISE = {"clone", "_to_copy", "copy_", "fill_", "zero_"}
_SUMMARIES = {"any", "all", "mean", "std", "var"}
_READS_SHAPE = ("new_", "zeros_like", "ones_like", "full_like", "rand_like", "randn_like")


class Operator(NamedTuple):
    """What the dispatcher needs to know of one of PyTorch's operators."""

    name: str
    view: bool
    reshapes_in_place: bool
    writes: bool
    entrywise: bool
    reads_numbers: bool
    """The result is a Python number, or has a shape that depends on the numbers."""


@cache
def operator(func: Any) -> Operator:
    name, tags = func.overloadpacket.__name__, func.tags
    return Operator(
        name,
        view=func.is_view or name == "_unsafe_view",
        reshapes_in_place=torch.Tag.inplace_view in tags,
        writes=_torch.schema(func).is_mutable and "batch_norm" not in name,
        entrywise=name in _ENTRYWISE or torch.Tag.pointwise in tags,
        reads_numbers=torch.Tag.data_dependent_output in tags
        or (torch.Tag.dynamic_output_shape in tags and name != "index"),
    )


class DeferredCall:
    """An operator and its arguments as they are now."""

    def __init__(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.func = func
        self.operands: list[LazyValue] = []
        self.args, self.kwargs = substitute((args, kwargs), LazyTensor, self._note)
        self.steps = 1 + sum(operand.contents.steps for operand in self.operands)

    def _note(self, tensor: LazyTensor) -> LazyValue:
        self.operands.append(tensor.value())
        return self.operands[-1]

    @property
    def known(self) -> bool:
        return all(operand.contents.known for operand in self.operands)

    def run(self, numbers: Callable[[LazyValue], Tensor] = LazyValue.materialise) -> Any:
        args, kwargs = substitute((self.args, self.kwargs), LazyValue, numbers)
        return self.func(*args, **kwargs)

    def contents(
        self, size: int, thunk: Callable[[], Tensor], sample: Tensor | None = None, patched: bool = False
    ) -> Contents:
        """Of the result. `thunk` computes it by running this call."""
        if self.steps > _MOST_STEPS:
            return Contents(size, sample, patched)
        return Contents(size, sample, patched, thunk=thunk, steps=self.steps)

    def on_samples(self) -> Tensor | None:
        """The result for samples of the operands, or None where entries are not alike and independent."""
        geometries: dict[Contents, StridedView] = {}
        for each in (*self.args, *self.kwargs.values()):
            if isinstance(each, LazyValue):
                if each.contents.sample is None and not (each.geometry.shape == () and each.contents.known):
                    return None
                if geometries.setdefault(each.contents, each.geometry) != each.geometry:  # such as W + Wᵀ
                    return None
            elif isinstance(each, Tensor) and each.ndim:
                return None
        sample = self.run(_sample_of)
        return sample.float() if sample.dtype in (torch.float16, torch.bfloat16) else sample


def _sample_of(operand: LazyValue) -> Tensor:
    sample = operand.contents.sample_at(operand.geometry)
    return operand.materialise() if sample is None else sample.clone()


class Dispatcher:
    """Operators as they run in a forward pass."""

    def apply(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        op = operator(func)
        if op.name == "detach":
            return LazyTensor(args[0].geometry, args[0].shared)
        if op.view:
            return substitute(
                infer(func, args, kwargs), StridedView, partial(LazyTensor, shared=args[0].shared)
            )
        if op.reshapes_in_place:
            with _torch.DisableTorchDispatch():
                args[0].geometry = StridedView.of(func(*args, **kwargs))
            return args[0]
        if op.writes:
            return self.write(func, args, kwargs)
        if op.name.startswith(_READS_SHAPE):
            return func(torch.empty((), dtype=args[0].dtype).expand(args[0].shape), *args[1:], **kwargs)
        if op.reads_numbers or (op.name == "index" and _has_mask(args[1])):
            return DeferredCall(func, args, kwargs).run()
        geometries = infer(func, args, kwargs)
        if any(isinstance(each, LazyTensor) and not each.shared.contents.known for each in args):
            return substitute(geometries, StridedView, _shape_only)
        call = DeferredCall(func, args, kwargs)
        if isinstance(geometries, StridedView):
            return self.result(call, op, geometries)
        return type(geometries)(
            self._one_of(call, geometry, index) for index, geometry in enumerate(geometries)
        )

    def result(self, call: DeferredCall, op: Operator, geometry: StridedView) -> Tensor:
        """The result of an operator that has only one."""
        if not self.computable(call):
            return _shape_only(geometry)
        if op.name in _SUMMARIES and geometry.shape == () and (summary := call.on_samples()) is not None:
            return summary.to(geometry.dtype)
        sample = call.on_samples() if op.entrywise else None
        compute: Callable[[], Tensor] = call.run
        if op.name == "embedding" and isinstance(table := call.args[0], LazyValue):
            sample, compute = table.contents.sample, partial(_rows, table, call.args[1])
        if op.name == "diagonal_copy":
            sample = call.operands[0].contents.sample
        patched = op.entrywise and any(operand.contents.patched for operand in call.operands)
        contents = call.contents(geometry.end, lambda: geometry.stored(compute()), sample, patched)
        return LazyTensor(geometry, LazyStorage(contents))

    def computable(self, call: DeferredCall) -> bool:
        return call.known and operator(call.func).name not in _PRODUCTS

    def write(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        target = kwargs["out"] if "out" in kwargs else args[0]
        call = DeferredCall(func, args, kwargs)
        if not isinstance(target, LazyTensor):
            if self.computable(call):
                call.run()
            return target
        before = target.value()
        size = before.contents.size
        if not self.computable(call) or call.steps > _MOST_STEPS:
            target.shared.contents = Contents(size)
            return target

        def thunk() -> Tensor:
            storage = whole(before)
            call.run(lambda each: each.geometry.view(storage) if each == before else each.materialise())
            return storage

        sample = call.on_samples() if operator(func).entrywise and before.geometry.entries == size else None
        target.shared.contents = call.contents(size, thunk, sample)
        return target

    def _one_of(self, call: DeferredCall, geometry: StridedView | None, index: int) -> Tensor | None:
        if geometry is None:
            return None
        if not self.computable(call):
            return _shape_only(geometry)
        contents = call.contents(geometry.end, lambda: geometry.stored(call.run()[index]))
        return LazyTensor(geometry, LazyStorage(contents))


LazyTensor.dispatch = Dispatcher().apply


def whole(tensor: LazyValue) -> Tensor:
    """A real copy of the whole storage under a tensor."""
    everything = StridedView((tensor.contents.size,), (1,), 0, tensor.geometry.dtype)
    return tensor.contents.materialise(everything).clone()


def _shape_only(geometry: StridedView) -> LazyTensor:
    return LazyTensor(geometry, LazyStorage(Contents(geometry.end)))


def _has_mask(indices: list[Tensor | None]) -> bool:
    return any(index is not None and index.dtype == torch.bool for index in indices)


def _rows(table: LazyValue, indices: Tensor | LazyValue) -> Tensor:
    """A lookup that draws only the rows it needs."""
    indices = indices.materialise() if isinstance(indices, LazyValue) else indices
    if table.contents.thunk is not None:
        return table.materialise()[indices]
    shape, strides, offset, dtype = table.geometry
    rows, positions = indices.unique(return_inverse=True)
    views = [StridedView(shape[1:], strides[1:], offset + row * strides[0], dtype) for row in rows.tolist()]
    return torch.stack([table.contents.materialise(view).clone() for view in views])[positions]
