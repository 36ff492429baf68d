"""Compares what the model computes in eval mode with what it computes in training."""

import math
from collections import defaultdict
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from skipscope._utils._torch import tree_map_only
from skipscope.capture import Batch
from skipscope.capture.outputs import tensors_in
from skipscope.diagnosis.collectors.eval_screen import EvalScreen
from skipscope.diagnosis.collectors.network import Network
from skipscope.diagnosis.collectors.passes import Passes
from skipscope.diagnosis.collectors.response import Response
from skipscope.diagnosis.facts import Facts, collector
from skipscope.errors import ModelError
from skipscope.graph import Graph, Node, Value, ops
from skipscope.graph.layers import dropout_rate, learned_weight, norm, uses_batch_statistics
from skipscope.measurement.angles import root_mean_square as rms
from skipscope.results.records import Layer
from skipscope.trials.training_setup import TrainingSetup

DIFFERENT, ABOVE_NOISE = 0.3, 3
"""A difference counts from this fraction of the features' spread, and so many times training's noise."""
_MASKS = {"gt", "ge", "lt", "le", "bernoulli"}
"""The operations that draw the mask of a dropout that is written by hand."""
_AFTER_MASK = ops.MOVES | {"mul", "div", "rsub", "masked_fill", "where"}
_MANY_DRAWS = 1000
"""With so many draws, chance hardly changes a mask's mean."""
_SETTLED = 0.05
"""Running statistics have settled once this fraction of their first values is left."""
_LONG_RUN = 10**6


@dataclass(frozen=True)
class EvalPass:
    graph: Graph
    """Its output keeps its numbers."""


@collector
def eval_pass(passes: Passes) -> EvalPass | None:
    try:
        with passes.probing(eval_mode=True):
            return EvalPass(passes.record([passes.graph.output]))
    except ModelError:
        return None


def runs_in_eval_mode(facts: Facts) -> bool:
    return EvalScreen in facts or EvalPass in facts


@dataclass(frozen=True)
class EvalDropout:
    node: Node
    """The first operation that drops values at random in eval mode."""


@collector
def eval_dropout(setup: TrainingSetup, batch: Batch, facts: Facts) -> EvalDropout | None:
    if not setup.has_eval_mode or EvalScreen in facts:
        return None
    # A model that restores its input, as a masked-token model does, is meant to hide parts of it.
    classifies = batch.labels is not None and batch.labels.numel() == batch.count
    nodes = (each for each in facts[EvalPass].graph.nodes if _drops_at_random(each, on_inputs=classifies))
    return next(map(EvalDropout, nodes), None)


def _drops_at_random(node: Node, *, on_inputs: bool = False) -> bool:
    if node.op == "scaled_dot_product_attention":
        return bool(node.arg(4, "dropout_p", 0.0))
    if node.op in _MASKS:
        source = node.inputs[0].node if node.inputs else None
        drawn = node.op == "bernoulli" or (
            source is not None and source.op in ("rand", "rand_like", "uniform")
        )
        return (
            drawn
            and not node.outputs[0].varies
            and len(node.outputs[0].shape) > 1
            and (on_inputs or _multiplies_features(node))
        )
    return bool(dropout_rate(node))


def _multiplies_features(node: Node) -> bool:
    """False for noise on the inputs, as a denoising model adds."""
    while not node.outputs[0].varies and (users := node.outputs[0].users):
        node = users[0]
    return node.op in ops.ELEMENTWISE and node.outputs[0].weighted


@dataclass(frozen=True)
class DropoutScale:
    """Of a dropout that is written by hand."""

    mask: Node
    result: Value
    factor: float
    """How much it passes on in training, on average, for each unit that it does in eval mode."""


@collector
def dropout_scale(passes: Passes, facts: Facts) -> DropoutScale | None:
    nodes = passes.graph.nodes
    masks = (node for node in nodes if node.op in _MASKS and math.prod(node.outputs[0].shape) >= _MANY_DRAWS)
    mask = next(filter(_drops_at_random, masks), None)
    if mask is None or any(map(uses_batch_statistics, nodes[: nodes.index(mask)])):
        return None
    value = mask.outputs[0]
    while len(value.users) == 1 and value.users[0].op in _AFTER_MASK:
        value = value.users[0].outputs[0]
    in_eval = facts[EvalPass].graph.nodes
    twin = next((node for node in in_eval if value.users and node.key == value.users[0].key), None)
    if twin is None or not learned_weight(twin):
        return None
    trained = passes.numbers([value], passes.batch, eval_mode=False).get(value)
    evaluated = passes.numbers(twin.inputs[:1], passes.batch).get(twin.inputs[0])
    if trained is None or evaluated is None or trained.shape != evaluated.shape:
        return None
    return DropoutScale(
        mask, value, float((trained.float() * evaluated).sum() / evaluated.float().square().sum())
    )


@dataclass(frozen=True)
class ModePath:
    """An operation before the head that runs in one mode only, in a model without running statistics."""

    node: Node
    in_training: bool
    difference: float
    """Of the head's result: between the modes, between the inputs, and between two passes in training."""
    spread: float
    noise: float


@collector
def mode_path(passes: Passes, network: Network, facts: Facts) -> ModePath | None:
    head, has_statistics = (
        network.head,
        any(each.is_floating_point() for each in passes.setup.model.buffers()),
    )
    if head is None or has_statistics or facts.call(_is_within_noise):
        return None
    nodes, in_eval = network.graph.nodes, facts[EvalPass].graph.nodes
    extra = _only_in(nodes, in_eval, head.node)
    if not (found := extra or _only_in(in_eval, nodes, head.node)):
        return None
    value, modes = head.node.outputs[0], ((False, False), (False, True), (True, False))
    runs = [passes.numbers([value], passes.batch, eval_mode=mode, other_noise=other) for mode, other in modes]
    if not all(runs):
        return None
    trained, again, evaluated = (each[value] for each in runs)
    sizes = (rms(trained - each) for each in (evaluated, trained.mean(0), again))
    return ModePath(found[-1], bool(extra), *sizes)


def _only_in(nodes: list[Node], others: list[Node], last: Node) -> list[Node]:
    """The operations on signals, before `last`, that the other pass lacks."""
    keys = {node.key for node in others}
    end = next((index for index, node in enumerate(nodes) if node.key == last.key), 0)
    return [node for node in nodes[:end] if node.key not in keys and node.outputs[0].signal]


def _is_within_noise(screen: EvalScreen, response: Response) -> bool:
    """Whether one example's features in eval mode are clearly as near to training's as dropout explains."""
    noise = math.sqrt(2 * (1 - response.signal_fraction))
    return screen.difference is not None and screen.difference < max(DIFFERENT, ABOVE_NOISE * noise) / 2


class Settled(NamedTuple):
    """A module whose buffers have been left to settle on one batch."""

    row: Layer
    difference: float
    """The largest relative one between its two modes, on that batch."""
    has_moved: bool
    """Whether any of its buffers has."""
    calls: int
    slow_momentum: float | None
    """That of a norm whose statistics would not settle within the run."""


@dataclass(frozen=True)
class RunningStatistics:
    """Of each module that has some, but for the norms whose momentum shows that they are sound."""

    modules: tuple[Settled, ...]


@collector
def running_statistics(passes: Passes, network: Network) -> RunningStatistics | None:
    steps = passes.setup.steps or _LONG_RUN
    momenta = defaultdict(list)
    for node in network.graph.nodes:
        if (momentum := momentum_of(node)) is not None:
            momenta[node.module].append(momentum)
    slow = {path: first for path, (first, *_) in momenta.items() if (1 - first) ** steps >= _SETTLED}
    sound = {path for path, each in momenta.items() if len(each) == 1} - slow.keys()
    if passes.setup.has_unseen_passes:  # those may be the ones to update the statistics
        sound |= {path for path, each in momenta.items() if not any(each)}
    rows = {node.module: row for node, row in network.rows.items()}
    suspects = {
        each.module: each.path
        for each in passes.members
        if each.path in rows and each.path not in sound and each.module.training and _statistics(each.module)
        if not any(list(child.buffers()) for child in each.module.children())  # it holds no norm
    }
    if not suspects:
        return None
    calls: dict[nn.Module, list[Any]] = defaultdict(list)
    with passes.preserved():
        for module in suspects:
            module.register_forward_pre_hook(
                lambda module, *given: calls[module].append(_copied(given)), with_kwargs=True
            )
        passes.run([], passes.batch)
    with passes.preserved(), torch.no_grad():
        found = [
            Settled(
                rows[suspects[module]],
                *_difference_of_modes(module, given, steps),
                len(given),
                slow.get(suspects[module]),
            )
            for module, given in calls.items()
        ]
    return RunningStatistics(tuple(found))


def momentum_of(node: Node) -> float | None:
    """That of a norm which keeps running statistics of the batch."""
    layer = norm(node)
    return node.arg(6, "momentum", 0.1) if layer and layer.running_mean and layer.batch_statistics else None


def _statistics(module: nn.Module) -> list[Tensor]:
    return [each for each in module.buffers(recurse=False) if each.is_floating_point() and each.ndim]


def _copied(arguments: Any) -> Any:
    return tree_map_only(Tensor, lambda tensor: tensor.detach().clone(), arguments)


def _difference_of_modes(module: nn.Module, calls: list[Any], steps: int) -> tuple[float, bool]:
    """The largest relative difference after so many steps, and whether any buffer has moved."""

    def run() -> tuple[list[Tensor], list[Tensor]]:
        results = (module(*args, **kwargs) for args, kwargs in _copied(calls))
        return [
            each for result in results for _, each in tensors_in(result) if each.is_floating_point()
        ], _copied(_statistics(module))

    start = _copied(_statistics(module))
    (first, once), (second, twice) = run(), run()
    if not all(map(torch.equal, first, second)):  # it is random, or its buffers are no mere statistics
        return 0.0, True
    for buffer, zero, one, two in zip(_statistics(module), start, once, twice, strict=False):
        if zero.shape == one.shape == two.shape and (step := rms(one - zero)):
            kept = min(rms(two - one) / step, 1 - 1e-7)  # a moving average is a geometric series
            buffer.copy_(zero + (one - zero) * (1 - kept**steps) / (1 - kept))
    module.eval()
    differences = (
        rms(a - b) / (rms(a) or 1) for a, b in zip(first, run()[0], strict=False) if a.shape == b.shape
    )
    return max(differences, default=0.0), not all(map(torch.equal, start, twice))
