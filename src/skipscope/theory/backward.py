"""The predicted size of the gradient at every operation."""

from math import inf, log, prod

import numpy as np
import torch
from torch import Tensor

from skipscope.capture.outputs import output_activation
from skipscope.graph import Graph, Node
from skipscope.graph.nodes import LOSS, ancestors
from skipscope.graph.ops import MOVES
from skipscope.theory.context import Context
from skipscope.theory.propagate import AbstractValue, NodeResult, lacks_gradient, stops_gradient
from skipscope.theory.signal import Signal
from skipscope.theory.tangent import Tangent, gradients

_IGNORE_INDEX = -100  # PyTorch's default label for entries that a loss leaves out
_CROSS_ENTROPIES = ("cross_entropy", "nll_loss", "binary_cross_entropy", "binary_cross_entropy_with_logits")
_BEFORE_CROSS_ENTROPY = MOVES | {"log_softmax", "log", "sigmoid"}


class Backward:
    def __init__(self, graph: Graph, context: Context):
        self.graph, self.context = graph, context
        self._probes: dict[Node, list[Tangent]] = {}
        self._bypasses: dict[Node, float] = {}
        self.estimated: set[Node] = set()
        """After `log_rms`: the operations whose gradient is estimated from those of the next ones."""

    def watch(self, result: NodeResult) -> None:
        if (gain := result.call.bypass_gain) is not None and not result.unsupported:
            self._bypasses[result.node] = log(gain) if gain else -inf
        if result.probe:
            self._probes[result.node] = [result.probe]
        elif isinstance(result.output, Tensor) and result.node.outputs[0].signal:
            self._probes[result.node] = self.context.input_probes[id(result.output)] = []

    def log_rms(self, output: AbstractValue, labels: Tensor | None) -> dict[Node, float]:
        """The logarithm of the gradient's root mean square at each node."""
        found: dict[Tangent, float] = {}
        if isinstance(output, Signal) and output.state.tangent:
            labels = own_labels(self.graph) if self.graph.loss_values else labels
            found = gradients(
                output.state.tangent, _seed(output, labels, output_activation(self.graph.output))
            )
        squares = {self.graph.nodes[-1]: self._log_count(self.graph.nodes[-1])}
        for node in reversed(self.graph.nodes):
            if lacks_gradient(node, self.graph):
                squares[node] = -inf
                continue
            reached = [found[probe] for probe in self._probes.get(node, []) if probe in found]
            users = {user: None for value in node.outputs for user in value.users if user in squares}
            if users and (not reached or not self._bypasses.keys().isdisjoint(users)):
                self.estimated.add(node)
            if not reached:  # a step with no probe of its own takes the next operations' gradients
                passing = (user for user in users if not stops_gradient(user, self.graph))
                reached = [squares[user] for user in passing if user not in self._bypasses]
            reached += [squares[user] + self._bypasses[user] for user in users if user in self._bypasses]
            squares[node] = float(np.logaddexp.reduce(reached)) if reached else squares.get(node, -inf)
        return {node: (square - self._log_count(node)) / 2 for node, square in squares.items()}

    def _log_count(self, node: Node) -> float:
        """The logarithm of the number of output elements that belong to the inputs in use."""
        return log(prod(node.outputs[0].shape) * self.context.inputs / self.graph.inputs or 1)


def own_labels(graph: Graph) -> Tensor | None:
    """The labels of the graph's loss, if that is one plain mean cross-entropy of the output."""
    nodes = [value.node for value in graph.loss_values]
    if len(nodes) != 1 or (node := nodes[0]) is None or node.op not in _CROSS_ENTROPIES:
        return None
    before = ancestors(node.inputs[:1], lambda value: not value.node or value.node.module != LOSS)
    steps = {value.node.op for value in before if value.node and value.node.module == LOSS}
    is_weighted = node.arg(2, "weight") is not None or node.kwargs.get("pos_weight") is not None
    if is_weighted or steps - _BEFORE_CROSS_ENTROPY or node.kwargs.get("reduction", "mean") != "mean":
        return None
    return node.arg(1, "target").tensor


def _seed(output: Signal, labels: Tensor | None, activation: str | None) -> Tensor:
    """The gradient's covariance at the output, summed over units, for the losses that `measure` uses.

    Cross-entropy is taken at a uniform prediction p, where its gradient is (p − target) / (number of labels).
    """
    layout, inputs = output.layout, output.context.inputs
    fractions, count, size = layout.group_fractions[:, None, None], layout.batch.count, prod(layout.shape)
    independent = fractions * torch.diag(layout.position_fractions.repeat(inputs))
    classes = layout.unit.numel()
    targets = torch.empty(0) if labels is None else labels.cpu().double()
    kept = targets[targets != _IGNORE_INDEX]
    if not len(kept) or kept.min() < 0:
        return independent * size / count
    if targets.numel() == size and kept.max() <= 1:
        rows = targets.reshape(layout.shape).sum(-1)
        exclusive = rows.ndim > 0 and torch.allclose(rows.float(), torch.ones(()))
        errors = (1 / classes - targets) * classes / size if exclusive else (0.5 - targets) / size
        first = output.context.followed(errors.reshape(count, -1))
        between, total = first @ first.T, errors.square().sum().item()
    elif targets.numel() * classes == size and kept.max() < classes and kept.equal(kept.round()):
        first = output.context.followed(targets.flatten())
        between, total = ((first[:, None] == first).double() - 1 / classes) / count**2, 1 / len(kept)
    else:
        return independent * size / count
    slope = {None: 1, "softmax": 1 / classes, "sigmoid": 1 / 4}[activation]  # the loss cancels this factor
    return (independent * total / count if layout.positions > 1 else fractions * between) / slope**2
