"""What kind of layer a node is, and where its weights and settings lie among its arguments.

To support a new kind of weight layer in measurement, diagnosis and repair, add it to `WEIGHT_OPS`.
"""

from collections.abc import Callable
from dataclasses import dataclass
from math import prod
from typing import NamedTuple

from skipscope.graph import ops
from skipscope.graph.nodes import Node, Value


@dataclass(frozen=True)
class WeightLayer:
    """A linear map from a signal's channels to new channels."""

    input: Value
    weight: Value
    bias: Value | None = None
    axis: int | None = -1
    """The channel axis of the input and the output, counted from the end. None unless the weight is
    [outputs, inputs, *kernel] or its transpose: such a layer is diagnosed, but not repaired."""
    transposed: bool = False
    groups: int = 1
    strided: bool = False

    @property
    def is_convolution(self) -> bool:
        return self.axis is not None and len(self.weight.shape) > 2

    @property
    def fan_in(self) -> int:
        """How many numbers of the input each output reads."""
        if self.axis is None:
            return self.input.shape[-1]
        return self.input.shape[self.axis] // self.groups * prod(self.weight.shape[2:])


def _linear(node: Node) -> WeightLayer:
    return WeightLayer(node.arg(0, "input"), node.arg(1, "weight"), node.arg(2, "bias"))


def _addmm(node: Node) -> WeightLayer:
    return WeightLayer(node.arg(1, "mat1"), node.arg(2, "mat2"), node.arg(0, "input"), transposed=True)


def _matmul(node: Node) -> WeightLayer | None:
    left, right = node.arg(0, "input"), node.arg(1, "other", node.kwargs.get("mat2"))
    if _is_matrix(right):
        return WeightLayer(left, right, transposed=True)
    if _is_matrix(left) and left.parameters and len(right.shape) > 1:
        return WeightLayer(right, left, axis=-2)
    return _any_layout(node)


def _is_matrix(value: Value) -> bool:
    return not value.varies and len(value.shape) == 2


def _einsum(node: Node) -> WeightLayer | None:
    """Such as "bti,oi->bto": the weight's two indices replace one of the input's, where it stands."""
    layer, equation = _any_layout(node), node.args[0].replace(" ", "")
    operands, arrow, result = equation.partition("->")
    if not arrow:  # the result is then the indices that occur once, in alphabetical order
        once = sorted(each for each in operands if each.isalpha() and operands.count(each) == 1)
        result = ("..." if "..." in operands else "") + "".join(once)
    if layer is None or len(node.inputs) != 2 or len(layer.weight.shape) != 2:
        return layer
    terms = dict(zip(node.inputs, operands.split(","), strict=True))
    input, weight = terms[layer.input], terms[layer.weight]
    for summed, new in (weight, weight[::-1]) if len(weight) == 2 else ():
        before, _, after = input.partition(summed)
        if summed in input and new not in input and result == before + new + after:
            axis = len(before) - len(layer.input.shape) if "." in after else -1 - len(after)
            return WeightLayer(layer.input, layer.weight, axis=axis, transposed=summed == weight[0])
    return layer


def _convolution(node: Node) -> WeightLayer:
    weight, stride = node.arg(1, "weight"), node.arg(3, "stride", 1)
    return WeightLayer(
        node.arg(0, "input"),
        weight,
        node.arg(2, "bias"),
        axis=1 - len(weight.shape),
        transposed="transpose" in node.op,
        groups=node.arg(6, "groups", 1),
        strided=prod([stride] if isinstance(stride, int) else stride) > 1,
    )


def _any_layout(node: Node) -> WeightLayer | None:
    input = next((each for each in node.inputs if each.varies), None)
    weight = next((each for each in node.inputs if each.parameters and len(each.shape) > 1), None)
    return WeightLayer(input, weight, axis=None) if input and weight else None


WEIGHT_OPS: dict[str, Callable[[Node], WeightLayer | None]] = {
    "linear": _linear,
    "addmm": _addmm,
    **dict.fromkeys(["matmul", "mm"], _matmul),
    "einsum": _einsum,
    **{f"conv{kind}{axes}d": _convolution for kind in ("", "_transpose") for axes in (1, 2, 3)},
    **dict.fromkeys(["bilinear", "convolution", "conv_tbc", "linear_cross_entropy"], _any_layout),
}
"""For each operator that can be a weight layer, the function that reads its arguments."""


def weight_layer(node: Node) -> WeightLayer | None:
    """None for any other operation, such as a product of two signals."""
    layer = WEIGHT_OPS[node.op](node) if node.op in WEIGHT_OPS else None
    if layer and not (isinstance(layer.input, Value) and isinstance(layer.weight, Value)):
        return None  # a library's own type stands for a tensor
    return layer if layer and not layer.weight.varies and len(layer.weight.shape) > 1 else None


def learned_weight(node: Node) -> Value | None:
    """The weight of a weight layer, unless it is a constant such as a fixed filter."""
    layer = weight_layer(node)
    return layer.weight if layer and layer.weight.parameters else None


@dataclass(frozen=True)
class Norm:
    """A normalisation layer."""

    input: Value
    weight: Value | None
    bias: Value | None
    eps: float | None
    """None where PyTorch chooses it by the number type."""
    axis: int
    """The channel axis, counted from the end."""
    running_mean: Value | None = None
    running_var: Value | None = None
    batch_statistics: bool = False
    """It takes its mean and variance from the batch, as BatchNorm does in training mode."""


NORMS = frozenset({"batch_norm", "instance_norm", "layer_norm", "group_norm", "rms_norm"})


def norm(node: Node) -> Norm | None:
    if node.op not in NORMS:
        return None
    arg, input = node.arg, node.arg(0, "input")
    if node.op == "rms_norm":
        return Norm(input, arg(2, "weight"), None, arg(3, "eps"), axis=-1)
    axis = -1 if node.op == "layer_norm" else 1 - len(input.shape)
    if node.op in ("layer_norm", "group_norm"):
        return Norm(input, arg(2, "weight"), arg(3, "bias"), arg(4, "eps", 1e-5), axis)
    return Norm(
        input,
        arg(3, "weight"),
        arg(4, "bias"),
        arg(7, "eps", 1e-5),
        axis,
        running_mean=arg(1, "running_mean"),
        running_var=arg(2, "running_var"),
        batch_statistics=node.op == "batch_norm" and bool(arg(5, "training")),
    )


def uses_batch_statistics(node: Node) -> bool:
    return bool((layer := norm(node)) and layer.batch_statistics)


def channel_axis(node: Node) -> int | None:
    """Where a layer puts the channels of its output, counted from the end. None for other operations."""
    layer = WEIGHT_OPS[node.op](node) if node.op in WEIGHT_OPS else norm(node)
    return layer.axis if layer else -1 if node.op == "embedding" else None


class Dropout(NamedTuple):
    rate: float
    training: bool


DROPOUTS = frozenset({"dropout", "dropout1d", "dropout2d", "dropout3d"})
"""Those that keep a signal's mean, and so can be left out of a function of it."""


def dropout(node: Node) -> Dropout | None:
    """Any kind of dropout, in either mode."""
    if "dropout" not in node.op:
        return None
    return Dropout(node.arg(1, "p", 0.5), node.arg(2, "training", node.kwargs.get("train", True)))


def dropout_rate(node: Node) -> float:
    """The fraction of values that a node drops: 0 unless it is a dropout that is switched on."""
    layer = dropout(node)
    return layer.rate if layer and layer.training else 0.0


class RecurrentCell(NamedTuple):
    input_weight: Value
    hidden_weight: Value
    biases: tuple[Value, ...]


def recurrent_depth(node: Node) -> int:
    """How many recurrent layers are stacked in `node`: 0 for any other operator."""
    return node.args[_position_of_weights(node) + 2] if node.op in ops.RECURRENT else 0


def recurrent_cells(node: Node) -> list[RecurrentCell]:
    """One for each layer and direction. An LSTM's projections are left out."""
    if node.op.removesuffix("_cell") not in ops.RECURRENT:
        return []
    groups = [node.args[2:]]
    if node.op in ops.RECURRENT:
        weights, _, layers, _, _, bidirectional = node.args[_position_of_weights(node) :][:6]
        size = len(weights) // (layers * (1 + bidirectional))
        groups = [weights[start : start + size] for start in range(0, len(weights), size)]
    return [
        RecurrentCell(first, second, tuple(each for each in rest if each and len(each.shape) == 1))
        for first, second, *rest in groups
    ]


def training_flag(node: Node) -> int:
    """The position of the argument that switches on a recurrence's dropout."""
    return _position_of_weights(node) + 4


def _position_of_weights(node: Node) -> int:
    """A packed sequence takes one more argument before the list of weights."""
    return 2 if isinstance(node.args[3], bool) else 3
