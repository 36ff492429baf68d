"""Keeps the few signals of a pass that the checks need, so that the model need not run again for them."""

from collections import deque
from collections.abc import Collection, Hashable, Iterable
from typing import NamedTuple

from torch import Tensor
from torch.autograd.graph import GradientEdge, get_gradient_edge

from skipscope._utils._torch import version, view_base
from skipscope.graph import Value
from skipscope.graph.topology import reads_inputs
from skipscope.trials.loss_graph import is_prediction

_LAST_LAYERS, _BEFORE_EACH = 6, 3
"""So many of the last layers with weights are held, each with so many of the signals before it."""


class _Signal(NamedTuple):
    value: Value
    tensor: Tensor
    version: int
    edge: GradientEdge | None = None


class HeldSignals:
    """An observer. Which signals matter is known only once the pass is over, so it holds the likely ones.

    Those are the ones around the last layers, and those of the nodes whose keys are `wanted`, or else the
    first after weights and those of all layers that read the inputs. A value of any pass that took the same
    path finds its tensor here.
    """

    def __init__(self, wanted: Collection[Hashable] = ()) -> None:
        self._wanted = wanted
        self._copies: dict[Hashable, _Signal] = {}
        self._recent: deque[_Signal] = deque(maxlen=_BEFORE_EACH + 1)
        self._layers: deque[tuple[_Signal, ...]] = deque(maxlen=_LAST_LAYERS)

    def __call__(self, value: Value, tensor: Tensor) -> None:
        assert value.node
        if self._wanted:
            is_wanted = value.node.key in self._wanted
        else:
            is_wanted = bool(value.weighted and value.batch) and (
                not self._copies or reads_inputs(value.node)
            )
        if is_wanted:
            copy = tensor.clone()
            self._copies[_place(value)] = _Signal(value, copy, version(copy), _edge(tensor))
        self._recent.append(_Signal(value, tensor, version(tensor)))
        if is_prediction(value):
            self._layers.append(tuple(self._recent))

    def tensors(self, values: Iterable[Value]) -> dict[Value, Tensor] | None:
        """With their gradients. None if any was let go, or has been overwritten."""
        found = {value: self._find(value) for value in values}
        held = {value: signal.tensor for value, signal in found.items() if signal}
        return held if len(held) == len(found) else None

    def edge(self, value: Value) -> GradientEdge | None:
        """Where the gradient of a wanted signal arrives, even if that was overwritten since."""
        return signal.edge if (signal := self._find(value)) else None

    def _find(self, value: Value) -> _Signal | None:
        if copy := self._copies.get(_place(value)):
            return copy
        signals = (
            *reversed(self._recent),
            *(each for layer in reversed(self._layers) for each in layer),
        )
        intact = (each for each in signals if version(each.tensor) == each.version)
        return next((each for each in intact if _place(each.value) == _place(value)), None)


def _place(value: Value) -> Hashable:
    node = value.node
    return node and (node.key, node.outputs.index(value), value.shape)


def _edge(tensor: Tensor) -> GradientEdge | None:
    """A write in place drops a view's own history, so a view of a whole tensor is watched at its base."""
    base = view_base(tensor)
    if base.numel() == tensor.numel() and tensor.is_contiguous():
        tensor = base
    return get_gradient_edge(tensor) if tensor.requires_grad else None
