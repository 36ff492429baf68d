"""What a node is by its place in the graph: the classifier head, a gate, or the source of a value."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from math import prod

import torch
from torch import Tensor

from skipscope.graph import ops
from skipscope.graph.layers import learned_weight, weight_layer
from skipscope.graph.nodes import Graph, Node, Value, ancestors

_OUTPUT_ACTIVATIONS = {"softmax", "log_softmax", "sigmoid", "log_sigmoid", "tanh"}
_ALIKE = 0.3
"""A cosine that unrelated batches do not reach, and a batch and its noisy copy do."""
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
        """As in `features[neighbours]`. The caller gives the indices, or there are several for each node."""
        if node.op not in ("getitem", "index_select") or len(node.inputs) != 2:
            return False
        signal, index = node.inputs
        along_first = node.args[1] is index if node.op == "getitem" else node.arg(1, "dim") == 0
        are_edges = index in indices or (index.dtype != torch.bool and prod(index.shape) > count)
        return signal.weighted and signal.shape[:1] == (count,) and along_first and are_edges

    if any(map(picks_examples, graph.nodes)):
        return True
    others = (each for node in graph.nodes for each in node.inputs if each is not graph.sources[0])
    if graph.sources[0].shape.count(count) == 1 and any(_is_adjacency(each, count) for each in others):
        return True

    def passes_messages(node: Node) -> bool:
        if node.op in ("matmul", "mm", "spmm") and len(node.inputs) == 2:
            matrix, features = node.inputs
            return matrix.shape == (count, count) and not matrix.weighted and features.varies
        return node.op in ops.SCATTERS or "sparse" in node.op

    return len(graph.sources[0].shape) < 3 and any(map(passes_messages, graph.nodes))


def _is_adjacency(value: Value, count: int) -> bool:
    """Whether it is a given matrix with a row and a column for each example, and no mere causal mask."""
    matrix = value.tensor
    is_given = not (value.requires_grad or (value.varies and value.node and value.node.op != "unknown"))
    if not is_given or value.shape[-2:] != (count, count) or type(matrix) is not Tensor or matrix.is_meta:
        return False
    if matrix.layout != torch.strided or count < 2:
        return True
    above, below = ((matrix != matrix[..., row, 1 - row, None, None]) for row in (0, 1))
    return bool(above.triu(1).any() or below.tril(-1).any())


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


def restores_input(graph: Graph) -> bool:
    """Whether the output is as large as the input, and any targets are that input, but for some noise."""
    source, size = graph.sources[0], prod(graph.sources[0].shape)
    if prod(graph.output.shape) != size:
        return False
    given = [each.tensor for each in graph.targets if each.tensor is not None and prod(each.shape) == size]
    if not given or source.tensor is None:
        return True
    inputs, *targets = (
        each.detach().cpu().float().reshape(len(each), -1) for each in (source.tensor, *given)
    )
    centred = [(each - each.mean(0)).flatten() for each in (inputs, *targets)]
    return any(torch.cosine_similarity(centred[0], each, 0) > _ALIKE for each in centred[1:])


def reads_inputs(node: Node) -> bool:
    """Whether it is a layer that reads data which no weights have touched, perhaps beside a state."""
    has_data = any(each.varies and not each.weighted for each in node.inputs)
    return has_data and any(each.parameters and len(each.shape) > 1 for each in node.inputs)


def path_lengths(
    graph: Graph, lengths: Mapping[Node, int], choose: Callable[[list[int]], int]
) -> dict[Value, int]:
    """For each signal, the sum of the nodes' `lengths` on the path from the inputs that `choose` picks."""
    found = dict.fromkeys((each for each in graph.sources if each.signal), 0)
    for node in graph.nodes:
        before = choose([found[each] for each in node.inputs if each in found] or [0])
        found |= {each: before + lengths.get(node, 0) for each in node.outputs if each.signal}
    return found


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
