"""The model's parameters, and which of them the gradient reaches."""

from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import nn

from skipscope._utils._torch import eagerly
from skipscope.diagnosis.collectors.network import Network
from skipscope.diagnosis.collectors.optimization import Optimization
from skipscope.diagnosis.collectors.passes import Objective, Passes
from skipscope.diagnosis.facts import collector
from skipscope.graph import Graph, Value
from skipscope.graph.nodes import ancestors
from skipscope.trials.result import TrialResult
from skipscope.trials.training_setup import TrainingSetup
from skipscope.trials.training_steps import loss_on

_FLAT = {"round", "floor", "ceil", "trunc", "fix", "sign", "sgn", "heaviside", "floor_divide", "floordiv"}
"""Autograd follows these, but their slope is zero."""


@dataclass(frozen=True)
class Parameters:
    names: dict[int, str]
    """By the ids of all that the model has registered."""
    frozen: int
    """How many of them want no gradient."""

    @classmethod
    def of(cls, model: nn.Module) -> "Parameters":
        named = dict(model.named_parameters())
        frozen = sum(not each.requires_grad for each in named.values())
        return cls({id(each): name for name, each in named.items()}, frozen)


@collector
def parameters(setup: TrainingSetup) -> Parameters:
    return Parameters.of(setup.model)


@dataclass(frozen=True)
class GradientPath:
    reached: set[Value]
    """The values at which the gradient arrives, with those at which it stops."""


@collector
def gradient_path(network: Network) -> GradientPath:
    return GradientPath(reached_from(network.graph.objectives))


@dataclass(frozen=True)
class MissingGradients:
    """Weights that the recorded pass gives a gradient, and a plain pass none."""

    weights: list[Value]


@collector
def missing_gradients(
    passes: Passes,
    objective: Objective,
    path: GradientPath,
    known: Parameters,
    optimization: Optimization,
    result: TrialResult,
) -> MissingGradients | None:
    """Only those that the trial has left unchanged are tried."""
    held = (
        each
        for each in weights_among(path.reached)
        if each.parameter and id(each.tensor) in optimization.held
    )
    idle = [each for each in held if known.names.get(id(each.tensor)) not in result.trial.updates]
    if not idle:
        return None
    with passes.preserved(), eagerly():
        loss = loss_on(passes.setup, passes.graph, objective.loss, passes.batch)
        tensors = [each.tensor for each in idle if each.tensor is not None]
        found = (
            torch.autograd.grad(loss, tensors, allow_unused=True)
            if loss.requires_grad
            else [None] * len(idle)
        )
    missing = [value for value, gradient in zip(idle, found, strict=True) if gradient is None]
    return MissingGradients(by_first_use(passes.graph, missing)) if missing else None


def passes_gradient(value: Value) -> bool:
    node = value.node
    return node is None or node.opaque or (value.requires_grad and node.op not in _FLAT)


def reached_from(values: Iterable[Value]) -> set[Value]:
    return ancestors(values, lambda value: not passes_gradient(value))


def weights_among(values: Iterable[Value]) -> list[Value]:
    """Those that were there before the pass, and want a gradient."""
    return [
        value
        for value in values
        if value.node is None and not value.varies and value.tensor is not None and value.tensor.requires_grad
    ]


def by_first_use(graph: Graph, values: Iterable[Value]) -> list[Value]:
    wanted = set(values)
    return list(dict.fromkeys(each for node in graph.recorded for each in node.inputs if each in wanted))


def names_of(weights: Iterable[Value]) -> list[str]:
    return [str(value.parameter) for value in weights]
