"""How much of a batch the theory follows, and to what end."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from math import isqrt, prod
from typing import Literal

import torch
from torch import Tensor

from skipscope.errors import InputError
from skipscope.graph import Graph, Node, ops
from skipscope.graph.layers import channel_axis, weight_layer
from skipscope.theory.field import Field
from skipscope.theory.tangent import Tangent

_WORKING_MATRICES = 64
_FEWEST_PLACES = 25


@dataclass(eq=False)
class Plan:
    """The settings of one run through a graph."""

    inputs: int
    """The first so many inputs are followed."""
    places: int
    """The most places that an input has. A tensor with more positions is followed on a coarser grid."""
    tangents: Literal["none", "backward", "standard", "ntk"] = "backward"
    """Whether to prepare for gradients, or to carry the NTK in one of its two parameterizations."""
    reference: int | None = None
    """BatchNorm takes its statistics from the first so many inputs. None means all."""
    shapes: bool = False
    """Whether to follow the shapes of distributions that are not Gaussian. A shape is shared by all sites,
    so with it a pair's result depends a little on the other inputs."""
    tolerance: float = 1e-6
    effort: float = 4e6
    """With `tolerance`, how far to take the series of an activation that has no closed form."""

    parameters: dict[int, Tensor] = field(default_factory=dict, repr=False)
    """By their ids, the tensors that derive from parameters."""
    entries: dict[int, list[Tangent]] = field(default_factory=dict, repr=False)
    """By the id of a tensor of known inputs, the probes at which it enters the theory."""
    coarsened: bool = False

    @classmethod
    def within(cls, graph: Graph, memory: int) -> Plan:
        """The fullest plan that keeps a prediction of `graph` within `memory` bytes."""
        if memory < 1 << 20:
            raise InputError(
                f"The memory budget is in bytes, and {memory} is under 1 MiB. Pass a larger one."
            )
        weighted = [node for node in graph.nodes if node.outputs[0].weighted]
        kinds = 3 if any(node.op in ("cat", "pad") and _feeds_layer(node) for node in weighted) else 1
        kept = sum(node.op not in ops.MOVES for node in weighted) // 2
        sites = max(8, isqrt(memory // (8 * (_WORKING_MATRICES + kept) * (kinds + 1) // 2)))
        positions = max((count_positions(node, graph.inputs) for node in weighted), default=1)
        inputs = min(graph.inputs, max(min(4, sites // 4), sites // min(positions, _FEWEST_PLACES)))
        return cls(inputs, max(1, sites // inputs), shapes=any(map(_passes_on_shape, weighted)))

    @property
    def forward(self) -> bool:
        return self.tangents in ("standard", "ntk")

    def trains(self, tensor: Tensor) -> bool:
        """Whether the NTK counts the gradient with respect to `tensor`."""
        return self.forward and id(tensor) in self.parameters

    def view_of(self, tensor: Tensor, view: Tensor) -> Tensor:
        """Count `view` as a parameter if `tensor` is one."""
        if self.trains(tensor):
            self.parameters[id(view)] = view
        return view

    def learned(self, moments: Tensor, log_gain: float, variance: float) -> Tangent:
        """What parameters of this variance add to the NTK, if what they multiply has these moments."""
        return Tangent(
            tuple(moments.shape), (moments * (variance if self.tangents == "ntk" else 1), log_gain)
        )

    def entering(self, tensor: Tensor, field: Field) -> Field:
        """`field` stands for `tensor`. If that holds known inputs, read the gradient there."""
        if id(tensor) not in self.entries:
            return field
        probe = Tangent(field.shape, probe=True)
        self.entries[id(tensor)].append(probe)
        return replace(field, tangent=probe, fixed=False)

    def constant(self, mean: float, var: float | None, places: int) -> Field:
        """A field that is the same at every site."""
        ones = torch.ones(1, self.inputs * places, dtype=torch.float64)
        return Field.uniform(ones * mean, None if var is None else ones * var)


def count_positions(node: Node, inputs: int) -> int:
    """How many positions each input has after a layer of weights."""
    shape = node.outputs[0].shape
    axis = channel_axis(node) if weight_layer(node) or node.op == "embedding" else None
    return 1 if axis is None else max(1, prod(shape) // (inputs * shape[axis]))


def _passes_on_shape(node: Node) -> bool:
    """Whether an activation's result goes on without meeting weights, which make it Gaussian again."""
    bends = node.op in ops.ELEMENTWISE and node.op not in ("add", "sub", "rsub", "mul", "div", "neg")
    return bends and any(user.op in ("add", "sub") or "norm" in user.op for user in node.outputs[0].users)


def _feeds_layer(node: Node) -> bool:
    """Whether a concatenation is carried on, and is not just a step inside attention."""
    return not all(
        user.op in ops.MOVES | ops.PRODUCTS | {"mul"} or "attention" in user.op
        for user in node.outputs[0].users
    )
