"""What a node is by its place in the graph: the classifier head, a gate, or the source of a value."""

from dataclasses import dataclass
from math import prod

import torch
from torch import Tensor

from skipscope.graph import ops
from skipscope.graph.layers import learned_weight, weight_layer
from skipscope.graph.nodes import Graph, Node, Value, ancestors

_OUTPUT_ACTIVATIONS = {"softmax", "log_softmax", "sigmoid", "log_sigmoid", "tanh"}
_SCALE_FREE = {"normalize", "cosine_similarity", "cosine_embedding_loss"}


@dataclass(frozen=True)
class Head:
    """The last weight layer, unless a skip connection goes around it."""

    node: Node
    weight: Tensor
    fan_in: int
    features: Value
    """Its input."""
    logits: Node
    """The last row before any softmax or other output activation."""

    @classmethod
    def of(cls, graph: Graph) -> "Head | None":
        rows = graph.rows
        node = next(filter(learned_weight, reversed(rows)), None)
        layer = weight_layer(node) if node else None
        if node is None or layer is None or layer.weight.tensor is None or not layer.input.signal:
            return None
        if not node.trunk:
            is_head = graph.output.batch and _is_one_of_several_heads(graph, node, layer.input)
            return cls(node, layer.weight.tensor, layer.fan_in, layer.input, node) if is_head else None
        logits = node
        for later in graph.nodes[graph.nodes.index(node) + 1 :]:
            if later.op in _OUTPUT_ACTIVATIONS and (later.name or later.trunk):
                break
            logits = later if later.name else logits
        return cls(node, layer.weight.tensor, layer.fan_in, layer.input, logits)


def _is_one_of_several_heads(graph: Graph, node: Node, features: Value) -> bool:
    """Whether all that joins its result later is other heads, or statistics of the inputs."""
    later = graph.nodes[graph.nodes.index(node) + 1 :]
    read = {value for each in later for value in each.inputs}
    learns = any(value.parameters for value in read)
    return not learns and not any(value.weighted and value in read for value in ancestors([features]))


def codebook_input(graph: Graph) -> Value | None:
    """The last signal on the trunk before a table is looked up at entries that the signal itself chose."""
    trunk = None
    for node in graph.nodes:
        chosen = any(each.weighted and not each.dtype.is_floating_point for each in node.inputs)
        if node.op == "embedding" and chosen and node.outputs[0].weighted:
            return trunk
        if node.name and node.trunk and node.outputs[0].weighted and node.outputs[0].batch:
            trunk = node.outputs[0]
    return None


def examples_are_nodes(graph: Graph) -> bool:
    """Whether the batch is one graph, whose edges are given by indices or by an adjacency matrix."""
    count = graph.inputs
    indices = [
        each for each in graph.sources[1:] if not each.dtype.is_floating_point and each.dtype != torch.bool
    ]
    if any(each.batch is None or each.shape == (2, count) for each in indices):
        return True

    def picks_examples(node: Node) -> bool:
        """As in `features[neighbours]`, where the caller has given the indices."""
        if node.op not in ("getitem", "index_select") or len(node.inputs) != 2:
            return False
        signal, index = node.inputs
        along_first = node.args[1] is index if node.op == "getitem" else node.arg(1, "dim") == 0
        return signal.weighted and signal.shape[0] == count and along_first and index in indices

    if any(map(picks_examples, graph.nodes)):
        return True

    def passes_messages(node: Node) -> bool:
        if node.op in ("matmul", "mm", "spmm") and len(node.inputs) == 2:
            matrix, features = node.inputs
            return matrix.shape == (count, count) and not matrix.weighted and features.varies
        return node.op in ops.SCATTERS or "sparse" in node.op

    return len(graph.sources[0].shape) < 3 and any(map(passes_messages, graph.nodes))


def may_index_examples(node: Node) -> bool:
    """Whether it takes an index that may point outside a smaller batch. A constant table keeps its size."""
    has_integers = any(
        not (each.dtype.is_floating_point or each.dtype == torch.bool) for each in node.inputs[1:]
    )
    if node.op == "embedding":
        return any(each.varies for each in node.inputs[1:])
    if node.op in ops.LOOKUPS:
        return has_integers and node.inputs[0].varies
    return has_integers and (node.op in ops.TAKE_POSITIONS or "sparse" in node.op)


def is_normalised_in_loss(graph: Graph) -> bool:
    """Whether the loss reads only the output's direction, as a cosine or an angular margin does."""
    behind = ancestors(graph.loss_values, lambda value: bool(value.node and value.node.op in _SCALE_FREE))
    return graph.output not in behind and graph.output in ancestors(graph.loss_values)


def is_gate(node: Node) -> bool:
    """Whether a sigmoid multiplies a signal other than its own argument, as it would in a SiLU."""
    argument = node.inputs[0]
    while argument.node and argument.node.op in ("mul", "div") and len(argument.node.inputs) == 1:
        argument = argument.node.inputs[0]
    pending = [node.outputs[0]]
    while pending:
        gate = pending.pop()
        for user in gate.users:
            others = [value for value in user.inputs if value.signal and value is not gate]
            if not others and (user.op in ops.MOVES or user.op in ("rsub", "sub", "mul")):
                pending.append(user.outputs[0])
            elif user.op in ("mul", "lerp", "addcmul") and any(value is not argument for value in others):
                return True
    return False


def indexing_before(value: Value) -> Node | None:
    """The operation that picks a value's numbers out of those of a row, if one does."""
    return next((each.node for each in source_row(value)[1] if each.node and each.node.op == "getitem"), None)


def source_row(value: Value) -> tuple[Node | None, list[Value]]:
    """The row whose numbers `value` holds, and the reshapes and slices that lead from it to `value`."""
    moves: list[Value] = []
    while value.node and value.node.name is None and value.node.op in ops.MOVES:
        moves.insert(0, value)
        value = value.node.inputs[0]
    node = value.node
    return (node if node and node.name and node.outputs[0] is value else None), moves


def numbers_per_input(value: Value) -> int | None:
    """None where no axis runs over the inputs."""
    return prod(value.shape) // value.batch.count if value.batch else None
