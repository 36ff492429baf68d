"""The scale of the loss's gradient at each signal, with no parameter's `.grad` touched."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge, get_gradient_edge
from torch.utils.hooks import RemovableHandle

from skipscope._utils._torch import view_base, without_dispatch_modes
from skipscope.graph import Value
from skipscope.measurement.angles import root_mean_square


class Gradients:
    """Hooks that reduce each gradient to one number as it passes."""

    def __init__(self, retain_graph: bool) -> None:
        self._retain_graph = retain_graph
        self._rms: dict[Value, float] = {}
        self._edges: list[GradientEdge] = []
        self._hooks: list[RemovableHandle] = []

    def watch(self, value: Value, tensor: Tensor) -> None:
        """Ask for the gradient with respect to `tensor` as it is now, whatever is later written over it."""
        if not tensor.requires_grad:
            return
        # A write in place drops a view's own history, and its gradient then arrives only at its base.
        # A view that a module merely passes on is asked first, since its base may have other users.
        base = view_base(tensor)
        has_base = base is not tensor and base.grad_fn is not None and base.dtype == tensor.dtype
        if not has_base or (value.node and value.node.op == "identity"):
            self._hook(tensor, partial(self._read, value))
        if has_base:
            self._hook(base, partial(self._read_from_base, value, _window(base, tensor)))

    def backward(self, output: Tensor, direction: Tensor | None = None) -> None:
        """Run the backward pass as far as the watched signals. It computes no weight's gradient."""
        self._rms.clear()  # the model may have run a backward pass of its own
        if output.requires_grad and self._edges:
            torch.autograd.backward(output, direction, self._retain_graph, inputs=self._edges)

    def rms(self, value: Value) -> float:
        """Zero where no gradient arrived."""
        return self._rms.get(value, 0.0)

    def close(self) -> None:
        for hook in self._hooks:
            hook.remove()
        self._hooks.clear()
        self._edges.clear()

    def _hook(self, tensor: Tensor, hook: Callable[[Tensor | None], None]) -> None:
        self._edges.append(get_gradient_edge(tensor))
        self._hooks.append(tensor.register_hook(hook))

    def _read(self, value: Value, gradient: Tensor | None) -> None:
        if gradient is not None:
            with without_dispatch_modes():
                self._rms[value] = root_mean_square(gradient)

    def _read_from_base(
        self, value: Value, window: Callable[[Tensor], Tensor], gradient: Tensor | None
    ) -> None:
        if gradient is not None and value not in self._rms:
            self._read(value, window(gradient))


def _window(base: Tensor, view: Tensor) -> Callable[[Tensor], Tensor]:
    """A function from the base's gradient to the entries that the view covers. It holds neither tensor."""
    if base.numel() == view.numel():
        return lambda gradient: gradient
    layout = base.shape, base.stride()
    place = view.shape, view.stride(), view.storage_offset() - base.storage_offset()
    return lambda gradient: gradient.new_empty_strided(*layout).copy_(gradient).as_strided(*place)
