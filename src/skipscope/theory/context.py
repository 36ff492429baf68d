"""What the rules share during one propagation: its limits, and whether it is for gradients or the NTK."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass, field, replace
from math import inf, prod
from numbers import Real
from typing import Any, Literal

import torch
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

from skipscope.errors import InputError
from skipscope.graph import Node
from skipscope.graph.layers import channel_axis, weight_layer
from skipscope.theory.lineage import Lineage
from skipscope.theory.state import GaussianState
from skipscope.theory.tangent import Tangent

MOST_CHANNEL_GROUPS = 3  # after a concatenation; each costs a covariance matrix


@dataclass(eq=False)
class Context:
    """The settings of one run through a graph."""

    inputs: int
    """How many inputs are followed."""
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
    batch_size: int | None = None
    """How many inputs the real batch holds, if that can be more than are followed."""
    chosen: list[int] | None = None
    """Which of them are followed. None means the first ones."""
    quick: bool = False
    """Whether to take smaller samples everywhere, because a measurement will check the result."""

    parameters: WeakTensorKeyDictionary = field(default_factory=WeakTensorKeyDictionary, repr=False)
    """For each tensor that is made from parameters, the set of the graph's values that it is made from."""
    signals: WeakTensorKeyDictionary = field(default_factory=WeakTensorKeyDictionary, repr=False)
    """Its keys are the known tensors that hold a signal, as the inputs do and their positions do not."""
    input_probes: dict[int, list[Tangent]] = field(default_factory=dict, repr=False)
    """By the id of a tensor of known inputs, the probes at which it enters the theory."""
    coarsened: bool = False
    approximated: bool = False
    """Whether the present operation's arithmetic has left out a weak dependence."""
    weights_seen: int = 0
    _sources: dict[Hashable, int] = field(default_factory=dict, repr=False)

    def new_source(self, *names: str) -> Lineage:
        """That of independent Gaussian units. Equal names give the same source again."""
        keys = names or (len(self._sources),)
        return Lineage({(): sum(1 << self._sources.setdefault(key, len(self._sources)) for key in keys)})

    def followed(self, tensor: Tensor) -> Tensor:
        """The followed inputs of a tensor whose first axis runs over the batch, or has size 1."""
        return tensor[: self.inputs] if self.chosen is None or len(tensor) == 1 else tensor[self.chosen]

    @property
    def computes_ntk(self) -> bool:
        return self.tangents in ("standard", "ntk")

    def trains(self, tensor: Tensor) -> bool:
        """Whether the NTK counts the gradient with respect to `tensor`."""
        return self.computes_ntk and tensor in self.parameters

    def derived(self, result: Tensor, *operands: object) -> Tensor:
        """Count what is made from a parameter as that parameter, as the graph does, and so for a signal."""
        if any(isinstance(each, Tensor) and each in self.signals for each in operands):
            self.signals[result] = True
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
