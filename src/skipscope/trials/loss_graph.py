"""The operations from a model's last weights to its loss, which can be run again on other numbers."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from functools import cached_property
from itertools import zip_longest

import torch
from torch import Tensor

from skipscope._utils._torch import step_without_hooks
from skipscope._utils.global_state import fork_rng
from skipscope.capture import Batch
from skipscope.graph import Graph, Node, Value, ops
from skipscope.graph.layers import channel_axis
from skipscope.graph.nodes import ancestors
from skipscope.graph.rerun import rerun
from skipscope.measurement.loss import total_of

Numbers = Mapping[Value, Tensor]

REPLAY_ERRORS = RuntimeError, ValueError, IndexError, TypeError
"""What an operator raises for numbers or shapes that it cannot take."""
SAMPLERS = "multinomial", "bernoulli", "normal"
_MOST_OPTIMISED = 2**22
"""Predictions with more entries are too slow to run through the loss dozens of times."""
_FLOOR_STEPS = 20
_BROADCASTING = ops.ELEMENTWISE | {
    "broadcast_tensors",
    "xlogy",
    "kl_div",
    "cosine_similarity",
    "pairwise_distance",
    "eq",
}
_LINEAR = {"add", "sub", "rsub", "neg", "mean", "sum", "stack", *ops.RESHAPES, *ops.COPIES} - {
    "detach",
    "data",
}


def is_prediction(value: Value) -> bool:
    """Whether a layer with weights made a value. A learned temperature, or a penalty, is no such layer."""
    node = value.node
    if node is None or not value.weighted:
        return False
    return node.op in ("unknown", "grad") or any(
        each.parameters and math.prod(each.shape) > 1 for each in node.inputs
    )


def predictions_behind(values: Iterable[Value]) -> set[Value]:
    return set(filter(is_prediction, ancestors(values, is_prediction)))


def rolled(predictions: Numbers) -> dict[Value, Tensor]:
    """Each example gets the predictions of its neighbour in the batch."""
    return {
        value: each.roll(value.batch.step, value.batch.axis) if value.batch else each
        for value, each in predictions.items()
    }


def crossed_operands(node: Node, count: int) -> list[Value]:
    """Two operands that broadcast so that each example of one meets every example of the other."""
    operands = [value for value in node.inputs if value.varies and value.shape][:2]
    if len(operands) < 2 or not (node.op in _BROADCASTING or node.op.endswith("_loss")):
        return []
    sizes = list(zip_longest(*(value.shape[::-1] for value in operands), fillvalue=1))
    first_grows = any(own == 1 < other and other % count == 0 for own, other in sizes)
    second_grows = any(own == 1 < other and other % count == 0 for other, own in sizes)
    return operands if first_grows and second_grows else []


def compares_examples(node: Node, count: int) -> bool:
    """Whether predictions meet each other, as in a contrastive or a ranking loss."""
    predictions = sum(value.weighted and value.requires_grad for value in node.inputs)
    in_pairs = node.op in ops.PRODUCTS or node.op == "cdist" or bool(crossed_operands(node, count))
    return node.op == "pdist" or (predictions > 1 and in_pairs)


class LossGraph:
    """Needs the numbers of the predictions behind the graph's loss."""

    def __init__(self, graph: Graph, numbers: Numbers) -> None:
        self.graph = graph
        self.values = ancestors(graph.loss_values, is_prediction)
        made = [value for node in graph.recorded for value in node.outputs if value in self.values]
        self.predictions = {value: numbers[value].detach() for value in made if value in numbers}
        """The outputs of the last layers with weights, such as logits, in execution order."""
        self.nodes = list(
            dict.fromkeys(value.node for value in made if value.node and not is_prediction(value))
        )
        self._random: dict[Value, Tensor] = {}

    def run(self, given: Numbers | None = None) -> dict[Value, Tensor]:
        """All that follows from the predictions and the present weights, with some values replaced."""
        weights = {
            value: value.tensor for value in self.values if value.parameter and value.tensor is not None
        }
        known = {**weights, **self.predictions, **(given or {})}
        wants_grad = torch.is_grad_enabled()
        with fork_rng(0):
            for node in self.nodes:
                if node.outputs[0] not in known and any(value in known for value in node.inputs):
                    with torch.set_grad_enabled(wants_grad and (node.grad_enabled or node.opaque)):
                        known.update(zip(node.outputs, rerun(node, known.get), strict=False))
        return known

    def __call__(self, given: Numbers | None = None) -> Tensor:
        """The loss."""
        return self.total(self.run(given))

    def total(self, known: Numbers) -> Tensor:
        return total_of(known[value] for value in self.graph.loss_values if value in known)

    @cached_property
    def real_gradients(self) -> dict[Value, Tensor]:
        """Those for the model's own predictions."""
        return self.gradients({})

    @torch.enable_grad()
    def gradients(self, given: Numbers) -> dict[Value, Tensor]:
        """The loss's gradient at each value that has one."""
        start = {**self.predictions, **given}
        known = self.run(
            {value: _trainable(tensor) if value.requires_grad else tensor for value, tensor in start.items()}
        )
        wanted = [value for value, tensor in known.items() if tensor.requires_grad]
        total = self.total(known)
        if not total.requires_grad:
            return {}
        found = torch.autograd.grad(total, [known[value] for value in wanted], allow_unused=True)
        return {value: each for value, each in zip(wanted, found, strict=True) if each is not None}

    def reproduces(self, loss: float) -> bool:
        """False for a loss that takes gradients itself, say, or that PyTorch does not compute."""
        if not self.predictions or not any(value.weighted for value in self.graph.loss_values):
            return False
        try:
            _, again = self.real_gradients, float(self().detach())
        except REPLAY_ERRORS:
            return False
        return (
            self.is_random or not math.isfinite(loss) or math.isclose(again, loss, rel_tol=0.02, abs_tol=1e-6)
        )

    @cached_property
    def main(self) -> Value:
        """The prediction from which the model's output is made."""
        behind = predictions_behind([self.graph.output])
        return next(
            (value for value in reversed(self.predictions) if value in behind), next(iter(self.predictions))
        )

    @property
    def class_axis(self) -> int:
        """The channel axis of the main prediction, counted from the end."""
        return (channel_axis(self.main.node) if self.main.node else None) or -1

    @property
    def classes(self) -> int:
        return self.main.shape[self.class_axis] if len(self.main.shape) > 1 else 1

    @property
    def is_small(self) -> bool:
        return max(math.prod(value.shape) for value in self.values) <= _MOST_OPTIMISED

    @cached_property
    def is_random(self) -> bool:
        """Whether the loss samples, as a policy gradient does. Its value then measures nothing."""
        return any(node.op in SAMPLERS and node.outputs[0].weighted for node in self.nodes)

    def data_behind(self, values: Iterable[Value]) -> list[Value]:
        """The targets and inputs that these values read, other than through the network."""
        behind = ancestors(values, is_prediction)
        return [value for value in (*self.graph.targets, *self.graph.sources) if value in behind]

    @cached_property
    def data(self) -> list[Value]:
        return self.data_behind(self.graph.loss_values)

    def data_of(self, batch: Batch) -> dict[Value, Tensor] | None:
        """Another batch's tensors for `data`. None if they have other shapes than those recorded."""
        given = dict(zip(self.graph.sources, batch.tensors, strict=False))
        given |= dict(zip(self.graph.targets, batch.target_tensors, strict=False))
        if any(node.op == "unknown" for node in self.nodes) or any(
            value not in given or given[value].shape != value.shape for value in self.data
        ):
            return None
        return {value: given[value].detach().to(value.tensor) for value in self.data}

    @cached_property
    def terms(self) -> list[Value]:
        """What is added up to make the loss, each without its constant factor."""
        terms, pending = [], list(self.graph.loss_values)
        while pending:
            value = pending.pop(0)
            operands = [each for each in value.node.inputs if each.requires_grad] if value.node else []
            small = all(
                math.prod(each.shape) <= self.graph.inputs and not is_prediction(each) for each in operands
            )
            if value.node and operands and small and _is_linear(value.node):
                pending += operands
            elif value.requires_grad:
                terms.append(value)
        return list(dict.fromkeys(terms))

    @cached_property
    def factors(self) -> dict[Value, Tensor]:
        """The weight of each term's entries in the loss. One term may also go into another."""
        known = self.run()
        found = self.gradients({term: known[term] for term in self.terms if term in known})
        return {term: found[term] for term in self.terms if term in found}

    @torch.enable_grad()
    def floor(self, start: Numbers | None = None) -> float:
        """How low the loss goes when each prediction is free to take any value. NaN if it refuses some.

        Rprop follows only the gradient's sign, so that a saturated sigmoid does not hold it up.
        """
        start = {**self.predictions, **(start or {})}
        free = {value: _trainable(start[value].float()) for value in self.predictions if value.requires_grad}
        if not free:
            return float(self(start).detach())
        optimizer, lowest = torch.optim.Rprop(list(free.values()), lr=0.5), math.inf
        for _ in range(_FLOOR_STEPS):
            try:
                loss = self({**start, **{value: tensor.to(value.dtype) for value, tensor in free.items()}})
            except REPLAY_ERRORS:  # such as a selection by the predictions, whose size was recorded
                return math.nan
            lowest = min(lowest, float(loss.detach()))
            if not loss.requires_grad:
                break
            found = torch.autograd.grad(loss, list(free.values()), materialize_grads=True)
            for tensor, gradient in zip(free.values(), found, strict=True):
                tensor.grad = gradient.nan_to_num()
            step_without_hooks(optimizer)
        return lowest

    def random_predictions(self, std: float = 1.0) -> dict[Value, Tensor]:
        if not self._random:
            generator = torch.Generator().manual_seed(0)
            for value in self.predictions:
                self._random[value] = torch.randn(value.shape, generator=generator, device="cpu")
        return {value: (std * self._random[value]).to(tensor) for value, tensor in self.predictions.items()}


def _is_linear(node: Node) -> bool:
    return node.op in _LINEAR or (
        node.op in ("mul", "div") and sum(each.varies or each.requires_grad for each in node.inputs) == 1
    )


def _trainable(tensor: Tensor) -> Tensor:
    return tensor.detach().clone().requires_grad_()
