"""What the rules share during one propagation: its limits, and whether it is for gradients or the NTK."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from math import inf, isqrt, prod
from numbers import Real
from typing import Any, Literal

import torch
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

from skipscope.errors import InputError
from skipscope.graph import Graph, Node, ops
from skipscope.graph.layers import channel_axis, weight_layer
from skipscope.theory.state import GaussianState
from skipscope.theory.tangent import Tangent

MOST_CHANNEL_GROUPS = 3  # after a concatenation; each costs a covariance matrix
_WORKING_MATRICES = 64  # the budget for the rules' temporary matrices, beside those kept for gradients
_FEWEST_POSITIONS = 25  # rather than use a grid coarser than 5 × 5, use fewer inputs


@dataclass(eq=False)
class Context:
    """The settings of one run through a graph."""

    inputs: int
    """How many inputs are used, from the start of the batch."""
    positions: int
    """The most positions for each input. A tensor with more is represented on a coarser grid."""
    tangents: Literal["none", "backward", "standard", "ntk"] = "backward"
    """Whether to prepare for gradients, or to carry the NTK in one of its two parameterizations."""
    reference: int | None = None
    """BatchNorm takes its statistics from this many first inputs. None means all."""
    marginals: bool = False
    """Whether to track distributions that are not Gaussian. All points share one, so the result for a pair
    then depends a little on the other inputs."""
    tolerance: float = 1e-6
    effort: float = 4e6
    """With `tolerance`, how far to take the series of an activation that has no closed form."""

    parameters: WeakTensorKeyDictionary = field(default_factory=WeakTensorKeyDictionary, repr=False)
    """For each tensor that is made from parameters, the set of the graph's values that it is made from."""
    input_probes: dict[int, list[Tangent]] = field(default_factory=dict, repr=False)
    """By the id of a tensor of known inputs, the probes at which it enters the theory."""
    coarsened: bool = False

    @classmethod
    def within(cls, graph: Graph, memory: int) -> Context:
        """The largest limits that keep a prediction of `graph` within `memory` bytes."""
        require_budget(memory)
        weighted = [node for node in graph.nodes if node.outputs[0].weighted]
        joins = any(node.op in ("cat", "pad") and _feeds_layer(node) for node in weighted)
        groups = MOST_CHANNEL_GROUPS if joins else 1
        kept = sum(node.op not in ops.MOVES for node in weighted) // 2
        points = max(8, isqrt(int(memory) // (8 * (_WORKING_MATRICES + kept) * (groups + 1) // 2)))
        real_positions = max((count_positions(node, graph.inputs) for node in weighted), default=1)
        inputs = min(graph.inputs, max(min(4, points // 4), points // min(real_positions, _FEWEST_POSITIONS)))
        return cls(inputs, max(1, points // inputs), marginals=any(map(_stays_non_gaussian, weighted)))

    @property
    def computes_ntk(self) -> bool:
        return self.tangents in ("standard", "ntk")

    def trains(self, tensor: Tensor) -> bool:
        """Whether the NTK counts the gradient with respect to `tensor`."""
        return self.computes_ntk and tensor in self.parameters

    def derived(self, result: Tensor, *operands: object) -> Tensor:
        """Count what is made from a parameter as that parameter, as the graph does."""
        sources = (self.parameters.get(each, ()) for each in operands if isinstance(each, Tensor))
        if (found := set().union(*sources)) and result.is_floating_point():
            self.parameters[result] = found
        return result

    def learned(self, moments: Tensor, log_gain: float, variance: float) -> Tangent:
        """What parameters of this variance add to the NTK, if what they multiply has these moments."""
        return Tangent(moments.shape, (moments * (variance if self.tangents == "ntk" else 1), log_gain))

    def probe_input(self, tensor: Tensor, state: GaussianState) -> GaussianState:
        """`state` stands for `tensor`. If that holds known inputs, read the gradient there."""
        if id(tensor) not in self.input_probes:
            return state
        probe = Tangent(state.shape, probe=True)
        self.input_probes[id(tensor)].append(probe)
        return replace(state, tangent=probe, fixed=False)

    def constant(self, mean: float, var: float | None, positions: int) -> GaussianState:
        """A state that is the same at every point."""
        ones = torch.ones(1, self.inputs * positions, dtype=torch.float64)
        return GaussianState.uniform(ones * mean, None if var is None else ones * var)


def require_budget(memory: Any) -> None:
    if not isinstance(memory, Real) or not 1 << 20 <= float(memory) < inf:
        raise InputError(f"The memory budget is in bytes, from 1 MiB up, and not {memory!r}. Try 2 * 2**30.")


def count_positions(node: Node, inputs: int) -> int:
    """How many positions each input has after a layer of weights."""
    shape = node.outputs[0].shape
    axis = channel_axis(node) if weight_layer(node) or node.op == "embedding" else None
    return 1 if axis is None else max(1, prod(shape) // (inputs * shape[axis]))


def _stays_non_gaussian(node: Node) -> bool:
    """Whether an activation's result goes on without meeting weights, which make it Gaussian again."""
    linear = node.op in ("add", "sub", "rsub", "mul", "div", "neg")
    skips_weights = any(user.op in ("add", "sub") or "norm" in user.op for user in node.outputs[0].users)
    return node.op in ops.ELEMENTWISE and not linear and skips_weights


def _feeds_layer(node: Node) -> bool:
    """Whether a concatenation reaches later layers, and is not just a step inside attention."""
    return not all(
        user.op in ops.MOVES | ops.PRODUCTS | {"mul"} or "attention" in user.op
        for user in node.outputs[0].users
    )
