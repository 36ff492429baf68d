"""Operators that only move numbers. They are run on the layout's maps, in place of the tensor."""

from functools import partial
from typing import Any

import torch.nn.functional as F

from skipscope.errors import UnsupportedError
from skipscope.graph import ops
from skipscope.theory.registry import RuleCall, batch_of, builtin
from skipscope.theory.signal import Signal

DETACHES = frozenset({"detach", "data"})


@builtin(*ops.COPIES, exact=True)
def copy(input: Signal, *_: Any, call: RuleCall, **__: Any) -> Signal:
    if not call.node.outputs[0].dtype.is_floating_point:
        raise UnsupportedError("it rounds the signal to whole numbers")
    return input


@builtin(*ops.RESHAPES, exact=True)
def reshape(input: Signal, *_: Any, call: RuleCall, **__: Any) -> Signal:
    return input.reshaped(call.shape, call.batch)


@builtin(*ops.MOVES - ops.COPIES - ops.RESHAPES - {"pad"}, exact=True)
def rearrange(input: Signal, *_: Any, call: RuleCall, **__: Any) -> list[Signal]:
    if any(isinstance(held, Signal) and held is not input for held in call.operands.values()):
        raise UnsupportedError("the signal chooses which of its elements to keep")
    if call.node.func is F.unfold:
        raise UnsupportedError("it puts positions among the channels")
    call.exact = not any(value.varies for value in call.node.inputs[1:])
    outputs = enumerate(call.node.outputs)
    return [input.moved(partial(call.rerun, output=i), each.shape, batch_of(each)) for i, each in outputs]
