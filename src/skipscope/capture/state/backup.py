"""Saves the state of tensors and puts it back, without a second copy of a large model's weights."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor, UntypedStorage, nn

from skipscope._utils import _torch

COPIED_AT_ONCE = 2**25
"""The bytes of the smallest tensors that are copied at the start. It costs less than watching for writes."""

_active: ContextVar[tuple["_CopyBeforeWrite", ...]] = ContextVar("backups", default=())


class Backup:
    """Undoes whatever happens to some tensors, except to the numbers of those that are `changing`."""

    def __init__(
        self, tensors: list[Tensor], changing: Iterable[Tensor] = (), updated: Iterable[Tensor] = ()
    ) -> None:
        tensors = [tensor for tensor in tensors if not nn.parameter.is_lazy(tensor)]
        storages = {_storage(tensor) for tensor in tensors} - {_storage(tensor) for tensor in changing}
        self._states = list(map(_TensorState, tensors))
        self._guard = guard = _CopyBeforeWrite(
            {each for each in storages if each is not None and each.nbytes()}
        )
        self.changed: set[int] = set()
        """The ids of the tensors that the last block gave other numbers, or froze or unfroze."""
        room = COPIED_AT_ONCE
        for tensor in updated:
            guard.copy(_storage(tensor))
        for storage in sorted(guard.watched, key=UntypedStorage.nbytes):
            room -= storage.nbytes()
            # Other processes may be training the weights in shared memory, and must not be undone.
            if room >= 0 and not (storage.device.type == "cpu" and storage.is_shared()):
                guard.copy(storage)

    @contextmanager
    def guarding(self) -> Iterator[None]:
        with ExitStack() as stack:
            stack.callback(self._restore_states)
            for state in self._states:
                state.set_gradient_aside()
            stack.callback(self._restore_numbers)
            stack.callback(_active.reset, _active.set((*_active.get(), self._guard)))
            if self._guard.watched:
                stack.enter_context(self._guard)
            yield

    def _restore_numbers(self) -> None:
        storages = set(self._guard.restore())
        self.changed = {
            id(each.tensor) for each in self._states if storages and _storage(each.tensor) in storages
        }

    def _restore_states(self) -> None:
        """An error in one does not keep the others from being restored."""
        with ExitStack() as stack:
            for state in self._states:
                if state.has_changed():
                    if state.has_moved() or state.tensor.requires_grad != state.requires_grad:
                        self.changed.add(id(state.tensor))
                    stack.callback(state.restore)


def back_up_now(tensor: Tensor) -> None:
    """Announce a write that PyTorch will not see, such as one through NumPy."""
    for guard in _active.get():
        guard.copy(_storage(tensor))


def saved_copy(tensor: Tensor) -> Tensor | None:
    """The numbers that the innermost backup will put back, if it has copied them. Do not write to them."""
    saved = _active.get()[-1].copies.get(_storage(tensor))  # type: ignore[arg-type]
    if saved is None or tensor.layout != torch.strided:
        return None
    return tensor.new_empty(0).set_(
        saved.untyped_storage(), tensor.storage_offset(), tensor.shape, tensor.stride()
    )


class _CopyBeforeWrite(_torch.DispatchMode):
    """Copies a watched storage just before the first operator that writes to it."""

    def __init__(self, watched: set[UntypedStorage]) -> None:
        super().__init__()
        self.watched = watched
        self.copies: dict[UntypedStorage, Tensor] = {}

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        for tensor in _torch.written_arguments(func, args, kwargs):
            self.copy(_storage(tensor))
        return func(*args, **kwargs)

    def copy(self, storage: UntypedStorage | None) -> None:
        if storage in self.watched:
            self.watched.remove(storage)
            self.copies[storage] = _bits(storage).clone()

    def restore(self) -> list[UntypedStorage]:
        """Returns those that had changed."""
        changed = []
        for storage, saved in self.copies.items():
            if storage.nbytes() != saved.nbytes:
                storage.resize_(saved.nbytes)
            if not torch.equal(bits := _bits(storage), saved):  # the memory may be mapped read-only
                bits.copy_(saved)
                changed.append(storage)
        return changed


class _TensorState:
    """All that a tensor has apart from its numbers."""

    def __init__(self, tensor: Tensor) -> None:
        # A view's history is its base's, and autograd refuses to read it once the base has been updated.
        self.leaf = _torch.view_base(tensor) is tensor and tensor.is_leaf
        self.tensor, self.requires_grad = tensor, tensor.requires_grad
        self.version = _torch.version(tensor)
        self.data = tensor.data if tensor.layout == torch.strided and _storage(tensor) is not None else None
        if tensor.layout == torch.sparse_coo:
            self.data = tensor.detach().clone()
        self.hooks = [dict(table or {}) for table in _torch.tensor_hooks(tensor)]
        self.grad = tensor.grad if self.leaf else None

    def set_gradient_aside(self) -> None:
        """A pass may add to it."""
        if self.grad is not None:
            self.tensor.grad = None

    def has_changed(self) -> bool:
        tensor = self.tensor
        return (
            _torch.version(tensor) != self.version
            or any(self.hooks)
            or any(_torch.tensor_hooks(tensor))
            or (self.leaf and (not tensor.is_leaf or tensor.grad is not self.grad))
            or tensor.requires_grad != self.requires_grad
            or self.has_moved()
        )

    def has_moved(self) -> bool:
        return self.data is not None and not self.tensor.is_sparse and _moved(self.tensor, self.data)

    def restore(self) -> None:
        tensor, written = self.tensor, _torch.version(self.tensor) != self.version
        if self.leaf and not tensor.is_leaf:
            tensor.detach_()  # a signal was added to it in place
        with torch.inference_mode(tensor.is_inference()):
            if self.data is not None and (written if tensor.is_sparse else self.has_moved()):
                tensor.data = self.data.clone() if tensor.is_sparse else self.data
            if self.leaf:
                tensor.requires_grad, tensor.grad = self.requires_grad, self.grad
        if written:  # or a backward pass that the user has yet to run would refuse the tensor
            _torch.set_version(tensor, self.version)
        for table, saved in zip(_torch.tensor_hooks(tensor), self.hooks, strict=True):
            if table is not None and table != saved:
                table.clear()
                table.update(saved)


def _storage(tensor: Tensor) -> UntypedStorage | None:
    """None for a tensor with no memory of its own. A subclass that wraps others has them as attributes."""
    wrapper = type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__
    if tensor.layout in (torch.sparse_csr, torch.sparse_csc, torch.sparse_bsr, torch.sparse_bsc):
        tensor = tensor.detach().values()
    if wrapper or tensor.layout != torch.strided or tensor.is_meta or tensor.is_nested:
        return None
    return tensor.untyped_storage()


def _bits(storage: UntypedStorage) -> Tensor:
    """As integers, under which NaN equals itself. Wide ones are compared faster."""
    dtype = torch.uint8 if storage.nbytes() % 8 or storage.data_ptr() % 8 else torch.int64
    return torch.empty(0, dtype=dtype, device=storage.device).set_(storage)


def _moved(tensor: Tensor, data: Tensor) -> bool:
    return (tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype) != (
        data.data_ptr(),
        data.shape,
        data.stride(),
        data.dtype,
    )
