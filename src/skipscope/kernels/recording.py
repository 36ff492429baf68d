"""One recorded forward pass, which is reused for every tile of inputs.

The model runs once. For other inputs, only the operations before the first weights are run again.
"""

from collections import Counter
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from skipscope._utils.global_state import fork_rng
from skipscope.capture import Batch, preserved, record
from skipscope.errors import UnsupportedError
from skipscope.graph import Graph, Node, Value, ops
from skipscope.graph.layers import uses_batch_statistics
from skipscope.graph.rerun import rerun
from skipscope.kernels.inputs import float64_device, leaves, select_inputs
from skipscope.theory.context import count_positions
from skipscope.theory.propagate import makes_features, op_in_module

_RANDOM = {"bernoulli", "normal", "uniform", "rand", "randn", "randint", "randperm"}


class Recording:
    """BatchNorm on the inputs themselves takes its statistics from the first `reference` of them."""

    def __init__(self, model: nn.Module, sample: Batch, reference: int = 0):
        with preserved(model):
            self.graph = graph = record(model, sample, varied=False)
        self.reference, self.device = reference, float64_device(sample.tensors[0].device)
        self.order = [[id(leaf) for leaf in leaves(sample)].index(id(each)) for each in sample.tensors]
        self.prefix = _before_weights(graph)
        self.known = {*graph.sources, *(value for node in self.prefix for value in node.outputs)}
        self.nodes = [
            node for node in graph.nodes if node.outputs[0].varies and node.outputs[0] not in self.known
        ]
        self.positions = most_positions(graph)
        self._only_reshapes = all(
            node.op in ops.RESHAPES | ops.COPIES
            and node.outputs[0].signal
            and node.outputs[0].shape[:1] == (graph.inputs,)
            for node in self.prefix
        )
        _require_kernel(graph, self.nodes)
        if not self._only_reshapes and (reference or not has_batch_statistics(graph)):
            self._require_separate(sample)

    @property
    def approximations(self) -> list[str]:
        """The maxima, whose rule stays approximate however wide the layers are."""
        return [op_in_module(node) for node in self.nodes if _takes_maximum(node)]

    def load(self, batch: Batch) -> None:
        """Make the graph hold these inputs, which may be fewer than were recorded."""
        for value, tensor in self._replay(batch).items():
            value.tensor = tensor.cpu()

    def features(self, batch: Batch) -> dict[Value, Tensor]:
        """The tensors that the rest of the graph reads, for any number of inputs."""
        read = {value for node in self.nodes for value in node.inputs if value in self.known}
        if self._only_reshapes:
            held = self._sources(batch)
            for node in self.prefix:
                held[node.outputs[0]] = held[node.inputs[0]].reshape(-1, *node.outputs[0].shape[1:])
            return {value: held[value] for value in read}
        size, parts = self.graph.inputs, []
        for start in range(0, batch.count, size):
            held = self._replay(select_inputs(batch, slice(start, start + size)))
            parts.append({value: held[value] for value in read})
        return {value: torch.cat([part[value] for part in parts])[: batch.count] for value in read}

    def _sources(self, batch: Batch) -> dict[Value, Tensor]:
        tensors = leaves(batch)
        pairs = zip(self.graph.sources, self.order, strict=True)
        return {value: self._precise(tensors[index]) for value, index in pairs}

    def _precise(self, tensor: Tensor) -> Tensor:
        return (
            tensor.detach().to(self.device).to(torch.float64 if tensor.is_floating_point() else tensor.dtype)
        )

    def _replay(self, batch: Batch) -> dict[Value, Tensor]:
        held = self._sources(
            select_inputs(batch, torch.arange(self.graph.inputs, device="cpu") % batch.count)
        )

        def operand(value: Value) -> Tensor | None:
            tensor = held.get(value, value.tensor)
            return None if tensor is None else self._precise(tensor)

        for node in self.prefix:
            by_reference = node.op == "batch_norm" and self.reference
            func = partial(norm_by_reference, self.reference) if by_reference else None
            tensors = rerun(node, operand, func)
            held.update(zip(node.outputs, map(self._precise, tensors), strict=True))
        return held

    def _require_separate(self, sample: Batch) -> None:
        """An input's features must not change with the inputs after it, nor from one pass to the next."""
        kept = self.reference + 1
        with fork_rng():
            first, second = self._replay(sample), self._replay(select_inputs(sample, slice(kept)))
        for node in self.prefix:
            value = node.outputs[0]
            if value.dtype.is_floating_point and value.batch:
                own, again = (value.batch.split(each[value])[:kept] for each in (first, second))
                if not torch.allclose(own, again, rtol=1e-6, atol=1e-9, equal_nan=True):
                    raise UnsupportedError(
                        f"{op_in_module(node)} is random, or mixes the inputs of a batch, so the kernel of "
                        "two inputs would not depend on them alone. Call model.eval(), or apply it first."
                    )


def _takes_maximum(node: Node) -> bool:
    return "max_pool" in node.op or node.op in ("max", "amax")


def most_positions(graph: Graph) -> int:
    layers = filter(makes_features, graph.nodes)
    return max((count_positions(node, graph.inputs) for node in layers), default=1)


def has_batch_statistics(graph: Graph) -> bool:
    return any(map(uses_batch_statistics, graph.nodes))


def norm_by_reference(
    count: int,
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
    *_: Any,
) -> Tensor:
    """BatchNorm that, in training mode, takes its statistics from the first `count` inputs."""
    if not training:
        return nn.functional.batch_norm(input, running_mean, running_var, weight, bias, eps=eps)
    var, mean = torch.var_mean(input[:count], (0, *range(2, input.ndim)), correction=0, keepdim=True)
    result = (input - mean) * (var + eps).rsqrt()
    result = result if weight is None else result * weight.view_as(mean)
    return result if bias is None else result + bias.view_as(mean)


def _before_weights(graph: Graph) -> list[Node]:
    known, nodes = set(graph.sources), []
    for node in graph.nodes:
        read = [value for value in node.inputs if value.varies]
        if read and known.issuperset(read) and not makes_features(node):
            known.update(node.outputs)
            nodes.append(node)
    return nodes


def _require_kernel(graph: Graph, weighted: list[Node]) -> None:
    if not weighted:
        raise UnsupportedError("The model has no layer of weights, so it has no kernel. Add one.")
    if graph.batch_axis:
        raise UnsupportedError("The model reads its input sequence-first. Build it with batch_first=True.")
    for node in graph.nodes:
        if node.op.removesuffix("_like") in _RANDOM:
            raise UnsupportedError(
                f"{op_in_module(node)} draws random numbers, and a kernel would hold only one sample. "
                "Call model.eval() first."
            )
        if node.op == "unknown":
            raise UnsupportedError(
                f"A tensor in {node.module or 'the model'} was made by TorchScript or NumPy, which cannot be "
                "recorded. Write that step with torch operations."
            )
    layers = [node for node in weighted if makes_features(node) and node.op not in ops.MOVES]
    uses = Counter(
        name for node in layers for value in node.inputs if len(value.shape) > 1 if (name := value.parameter)
    )
    if tied := [name for name, count in uses.items() if count > 1]:
        raise UnsupportedError(
            f"{tied[0]} is used by more than one layer, and the theory holds for independent layers. "
            "Give each layer weights of its own, or use skipscope.empirical_ntk."
        )
