"""Records a model that is never called: its methods are, or it is only some tensors.

Its first pass is missed, since only the backward pass shows which tensors are weights. From then on, the
operations on those weights, and on what is made of them, count as one call of the model.
"""

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from skipscope._utils._torch import unobserved
from skipscope.capture.calls import all_keywords
from skipscope.capture.modules import parameters_of
from skipscope.capture.outputs import tensors_in
from skipscope.capture.passive import PassiveRecorder
from skipscope.graph import Value, ops
from skipscope.graph.nodes import LOSS
from skipscope.replay.program import Program, model_call


class DirectUse(TorchFunctionMode):
    """It is active only in passes that are to be recorded, and only until a module is called."""

    def __init__(self, begin_call: Callable[[nn.Module], object], listens: Callable[[], bool]) -> None:
        super().__init__()
        self.models = weakref.WeakKeyDictionary[nn.Module, frozenset[int]]()
        """With the ids of their weights."""
        self.recorder: PassiveRecorder | None = None
        """Whoever is told to begin a call sets it, and clears it at the call's end."""
        self._begin_call, self._listens = begin_call, listens
        self._first_layer: frozenset[str] | None = None

    def follow(self, model: nn.Module) -> None:
        self.models[model] = frozenset(map(id, parameters_of(model)))

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.compiler.is_compiling():
            return func(*args, **kwargs or {})
        kwargs = all_keywords(func, args, kwargs)
        if _computes(func) and self._listens():
            with unobserved():
                given = [each for _, each in tensors_in((args, kwargs))]
                models = [] if self.recorder else self._models_of(given)
            if models:
                self._first_layer = None
                self._begin_call(models[0])
            if (recorder := self.recorder) and recorder.guarded(self._prepare, recorder, given):
                return recorder.__torch_function__(func, types, args, kwargs)
        return func(*args, **kwargs)

    def _models_of(self, given: list[Tensor]) -> list[nn.Module]:
        return [model for model, weights in self.models.items() if not weights.isdisjoint(map(id, given))]

    def _prepare(self, recorder: PassiveRecorder, given: list[Tensor]) -> bool:
        """Whether the operation belongs to the call. Its other operands are data, however they were made."""
        tracker = recorder.tracker
        known = {id(each): recorder.value_of(each) for each in given}
        weights = [each for each in given if self._models_of([each]) or isinstance(each, nn.Parameter)]
        learned = [value for value in known.values() if value and value.is_learned]
        if not (weights or learned):
            return False
        new = [each for each in given if not known[id(each)] and not any(each is one for one in weights)]
        data = [each for each in new if each.grad_fn is None and each.ndim]
        if data and tracker.model and not any(each.varies for each in learned):
            layer = frozenset[str]().union(
                *(each.parameters for each in (*learned, *map(tracker.value, weights)))
            )
            if layer == (self._first_layer or layer):  # an earlier batch may have been another size
                self._first_layer, tracker.count = layer, len(data[0])
                tracker.model.count = tracker.count
        for each in data:
            tracker.data(each)
        return True


def split_off_loss(loss: Value) -> None:
    """The call that has made it ends at its last layers. What follows those is the loss."""
    nodes, call = Program.leading_to([loss]).nodes, model_call(loss.node.call if loss.node else None)
    layers = (each for each in nodes if each.outputs[0].batch and any(one.parameters for one in each.inputs))
    model = set(Program.leading_to(each.outputs[0] for each in layers).nodes)
    if not (call and call.parent and model):
        return
    later = [each for each in nodes if each not in model and each.call is call]
    read = (value for each in later for value in each.inputs if value.node in model and value.weighted)
    call.returned = list(dict.fromkeys(read))[::-1]
    for each in later:
        each.call, each.module = call.parent, LOSS


def _computes(func: Any) -> bool:
    """False for an update, and for reading `data`, `grad` or a shape."""
    is_attribute = getattr(func, "__name__", "") in ("__get__", "__set__")
    op = ops.op_name(func)
    return (
        torch.is_grad_enabled()
        and op not in ops.QUERIES
        and (not is_attribute or op in ops.MOVES - ops.COPIES)
    )
