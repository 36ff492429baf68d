"""Notes each operation of a pass, and the module that ran it.

`own_pass` records a pass that skipscope runs, and `passive` one that the user's code runs.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from skipscope._utils import _torch
from skipscope.capture.calls import all_keywords, overloaded, written
from skipscope.capture.modules import CONTAINERS, Member
from skipscope.capture.outputs import tensors_in
from skipscope.capture.tracker import Tracker
from skipscope.graph import ModuleCall, Node, Value, ops
from skipscope.graph.nodes import LOSS, substitute
from skipscope.graph.rerun import outputs_of


class Recorder(TorchFunctionMode):
    """While it is the active function mode, it adds each operation to its tracker."""

    def __init__(self, tracker: Tracker) -> None:
        super().__init__()
        self.tracker = tracker
        self.members: dict[int, Member] = {}
        """The modules of the model that is running, by their ids."""
        self.read_as_numbers: list[Value] = []
        self._numbers: dict[int, tuple[float, Value]] = {}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {} if torch.compiler.is_compiling() else all_keywords(func, args, kwargs)
        if (node := self._begin(func, args, kwargs)) is None:
            return func(*args, **kwargs)
        if node.op == "multi_head_attention_forward":
            node.inputs[0].is_query = True
            with self:
                return _torch.decomposed_attention(*args, **kwargs)
        result = self._compute(node, args, kwargs)
        self._end(node, args, result)
        return result

    def _begin(self, func: Any, args: Any, kwargs: Any) -> Node | None:
        """None for a call that is not recorded."""
        op, tracker = ops.op_name(func), self.tracker
        if op in ops.QUERIES:
            return None
        inputs: list[Value] = []

        def note(tensor: Tensor) -> Value:
            inputs.append(tracker.value(tensor))
            return inputs[-1]

        op = overloaded(op, args, kwargs)
        node = Node(op, func, substitute(args, Tensor, note), substitute(kwargs, Tensor, note), inputs)
        if self._numbers:
            self.read_as_numbers += [self._numbers[id(each)][1] for each in args if id(each) in self._numbers]
        if op in ops.TO_PYTHON:
            tracker.escaped += [value for value in inputs if value.signal and value.shape]
        elif (target := written(func, args, kwargs)) is not None:
            node.overwrites = tracker.value(target)
            tracker.before_write(target, accumulates=op in ops.SUMS | ops.SCATTERS)
        return node

    def _compute(self, node: Node, args: Any, kwargs: Any) -> Any:
        return node.func(*args, **kwargs)

    def _end(self, node: Node, args: Any, result: Any) -> None:
        op, tracker, outputs = node.op, self.tracker, outputs_of(node.op, args, result)
        if reads_number(node):
            self._note_number(result, node.inputs[0])
        elif op in ops.FROM_PYTHON and tracker.escaped and not node.inputs and _is_array(result):
            tracker.add_unknown(tracker.escaped, result)
        elif outputs and not self._returns_operand(op, args, result):
            is_written = node.overwrites is not None and tracker.holds(outputs[0], node.overwrites)
            has_weights = any(value.parameter for value in node.inputs)
            if op in ops.READS_NOTHING or op in ops.READS_FIRST:
                node.inputs = node.inputs[:1] if op in ops.READS_FIRST else []
            tracker.add(node, outputs)
            first = node.outputs[0]
            if has_weights and first.signal and first.shape[:1] > (1,):
                self._note_layer(node.module, outputs[0])
            if is_written:
                tracker.after_write(outputs[0], first)

    def _returns_operand(self, op: str, args: Any, result: Any) -> bool:
        """As it was, which `detach_` does not."""
        is_same = op in ops.COPIES and bool(args) and result is args[0]
        return is_same and not (op == "detach" and self.tracker.value(result).requires_grad)

    def _note_number(self, number: Any, value: Value) -> None:
        """A model may only log the number, so there it counts once an operator is given it."""
        if self.tracker.call.path == LOSS:
            self.read_as_numbers.append(value)
        elif value.weighted and isinstance(number, float):
            self._numbers[id(number)] = number, value

    def _note_layer(self, module: str, result: Tensor) -> None:
        """A layer with weights has run."""

    def enter(self, module: nn.Module, args: Any = ()) -> None:
        if member := self.members.get(id(module)):  # a copy of a module has its hooks too
            parent = self.tracker.call
            starts_block = member.repeated and not (parent.block and isinstance(module, CONTAINERS))
            self.tracker.call = ModuleCall(member.path, member.path if starts_block else parent.block, parent)

    def leave(self, module: nn.Module, args: Any, result: Any) -> None:
        if (member := self.members.get(id(module))) is None:
            return
        call = self.tracker.call
        while call.path != member.path and call.parent:  # a module raised, and the model caught its error
            call = call.parent
        with _torch.DisableTorchFunction():
            if isinstance(module, torch.jit.ScriptModule):
                self._note_hidden_work(args, result)
            self.end_call(call, result)

    def end_call(self, call: ModuleCall, result: Any) -> None:
        assert call.parent
        tensors = [tensor for _, tensor in tensors_in(result)]
        tensor = next((each for each in tensors if self.tracker.value(each).signal), None)
        if tensor is not None:
            call.parent.leaf = False
            if call.leaf:
                self._as_row(tensor, call.path).ends_leaf = True
        call.returned = [self.tracker.value(each) for each in tensors]
        self.tracker.call = call.parent

    def _note_hidden_work(self, args: Any, result: Any) -> None:
        """What a module returned comes from its arguments, by operations that were not seen."""
        given = [self.tracker.value(each) for _, each in tensors_in(args) if self.tracker.knows(each)]
        for _, tensor in tensors_in(result):
            if given and not self.tracker.knows(tensor):
                self.tracker.add_unknown(given, tensor, weighted=True)

    def _as_row(self, tensor: Tensor, module: str | None = None) -> Node:
        """The node that made `tensor`, or a placeholder where that one cannot carry the row."""
        value = self.tracker.value(tensor)
        node = value.node
        unfit = node is None or node.outputs[0] is not value or ops.only_moves(node.op)
        if node is None or unfit or (module is not None and (node.ends_leaf or node.module != module)):
            node = self.tracker.add_placeholder("identity", [value], tensor).node
        assert node
        return node


def reads_number(node: Node) -> bool:
    return node.op == "item" or node.func is Tensor.__float__


def _is_array(tensor: Tensor) -> bool:
    return tensor.is_floating_point() and tensor.ndim > 0
