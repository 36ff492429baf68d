"""Checks that eval mode computes what training has trained."""

import math
from collections import defaultdict
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn

from skipscope._torch import tree_map_only
from skipscope.capture.outputs import tensors_in
from skipscope.diagnosis.evidence import Evidence
from skipscope.diagnosis.fault import Fault
from skipscope.errors import CannotRunError
from skipscope.graph import Node, ops
from skipscope.graph.layers import dropout_rate, learned_weight, norm, uses_batch_statistics
from skipscope.measurement.angles import root_mean_square as rms
from skipscope.report.format import percent

_MASKS = {"gt", "ge", "lt", "le", "bernoulli"}
"""The operations that draw the mask of a dropout that is written by hand."""
_ABOVE_NOISE = 3
_MANY_DRAWS, _RESCALED = 1000, 0.15
"""With so many draws, chance does not change a mask's mean by this much."""
_SETTLED = 0.05
"""Running statistics have settled once this fraction of their first values is left."""
_DIFFERENT, _DIFFERENT_AND_FIXED = 0.3, 0.05
"""The relative difference between the modes that is a fault; and the same where no statistic ever moves."""
_HIGH_MOMENTUM, _FEW_SAMPLES = 0.8, 32
_LONG_RUN = 10**6


def eval_mismatch(evidence: Evidence) -> Fault | None:
    """Dropout stays on or changes the scale, or running statistics do not follow the batch's."""
    tests = (
        _stays_random,
        _changes_scale,
        _takes_another_path,
        _updates_copies,
        _statistics_differ,
        _forgets_statistics,
    )
    for test in tests:
        with suppress(CannotRunError):
            if fault := test(evidence):
                return fault
    return None


def _stays_random(evidence: Evidence) -> Fault | None:
    graph = None if not evidence.setup.has_eval_mode or evidence.eval_screen else evidence.eval_graph
    batch = evidence.setup.batch
    # A model that restores its input, as a masked-token model does, is meant to hide parts of it.
    classifies = batch.labels is not None and batch.labels.numel() == batch.count
    node = (
        next((each for each in graph.nodes if _drops_at_random(each, on_inputs=classifies)), None)
        if graph
        else None
    )
    if node is None:
        return None
    twin = next((each for each in evidence.graph.nodes if each.key == node.key), None)
    return Fault(
        "at_risk",
        evidence.row_near(twin.outputs[0]) if twin else evidence.last_row,
        f"Dropout stays on in eval mode, in {evidence.operation(twin or node)}, so predictions are random "
        "and worse than they could be.",
        "Use an nn.Dropout that is built in __init__, or apply the dropout only if self.training.",
    )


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


def _changes_scale(evidence: Evidence) -> Fault | None:
    """A dropout that is written by hand passes on, on average, more or less than eval mode does."""
    nodes = evidence.graph.nodes
    masks = (node for node in nodes if node.op in _MASKS and math.prod(node.outputs[0].shape) >= _MANY_DRAWS)
    mask = next(filter(_drops_at_random, masks), None)
    if mask is None or any(map(uses_batch_statistics, nodes[: nodes.index(mask)])):
        return None
    value = mask.outputs[0]
    while len(value.users) == 1 and value.users[0].op in ops.MOVES | {
        "mul",
        "div",
        "rsub",
        "masked_fill",
        "where",
    }:
        value = value.users[0].outputs[0]
    if (in_eval := evidence.eval_graph) is None:
        return None
    twin = next((node for node in in_eval.nodes if value.users and node.key == value.users[0].key), None)
    if twin is None or not learned_weight(twin):
        return None
    passes = evidence.passes
    trained = passes.numbers([value], passes.batch, eval_mode=False).get(value)
    evaluated = passes.numbers(twin.inputs[:1], passes.batch).get(twin.inputs[0])
    if trained is None or evaluated is None or trained.shape != evaluated.shape:
        return None
    factor = float((trained.float() * evaluated).sum() / evaluated.float().square().sum())
    if not abs(factor - 1) > _RESCALED:
        return None
    return Fault(
        "at_risk",
        evidence.row_near(value),
        f"The dropout {evidence.place(mask)} passes on {percent(factor)} as much in training as in eval "
        "mode, so predictions will be off.",
        "In training, divide by the fraction that is kept, or use nn.Dropout.",
    )


def _takes_another_path(evidence: Evidence) -> Fault | None:
    """Without running statistics, the modes should differ by no more than training's own noise."""
    head, nodes = evidence.head, evidence.graph.nodes
    if head is None or _has_running_statistics(evidence) or _is_within_noise(evidence):
        return None
    if (in_eval := evidence.eval_graph) is None:
        return None
    nodes, keys = nodes[: nodes.index(head.node)], {node.key for node in in_eval.nodes}
    extra = [node for node in nodes if node.key not in keys and node.outputs[0].signal]
    trained_keys = {node.key for node in evidence.graph.nodes}
    end = next((index for index, node in enumerate(in_eval.nodes) if node.key == head.node.key), 0)
    in_eval_only = [
        node for node in in_eval.nodes[:end] if node.key not in trained_keys and node.outputs[0].signal
    ]
    if not (extra or in_eval_only):
        return None
    value, passes = head.node.outputs[0], evidence.passes
    modes = (False, False), (False, True), (True, False)
    found = [
        passes.numbers([value], passes.batch, eval_mode=mode, other_noise=other) for mode, other in modes
    ]
    if not all(found):
        return None
    trained, again, evaluated = (each[value] for each in found)
    if not rms(trained - evaluated) > max(
        _DIFFERENT * rms(trained - trained.mean(0)), _ABOVE_NOISE * rms(trained - again)
    ):
        return None
    node, mode = (extra[-1], "training") if extra else (in_eval_only[-1], "eval mode")
    return Fault(
        "at_risk",
        evidence.row_near(node.outputs[0]),
        f"{evidence.operation(node)} runs only in {mode}, so eval mode gives the last layer "
        "other features than it has learned to read.",
        "Apply it in both modes, or in neither.",
    )


def _has_running_statistics(evidence: Evidence) -> bool:
    return any(each.is_floating_point() for each in evidence.setup.model.buffers())


def _is_within_noise(evidence: Evidence) -> bool:
    """Whether one example's features in eval mode are clearly as near to training's as dropout explains."""
    screen, response = evidence.eval_screen, evidence.response
    if screen is None or screen.difference is None or response is None:
        return False
    noise = math.sqrt(2 * (1 - response.signal_fraction))
    return screen.difference < max(_DIFFERENT, _ABOVE_NOISE * noise) / 2


def _updates_copies(evidence: Evidence) -> Fault | None:
    written = {node.overwrites for node in evidence.graph.recorded}
    for node, row in evidence.rows.items():
        layer = norm(node)
        copying = layer.running_mean.node if layer and layer.batch_statistics and layer.running_mean else None
        if copying and copying.op == "clone" and copying.inputs[0] not in written:
            message = (
                f"The running statistics of {evidence.location(row)} never change, since it updates copies "
                "of them."
            )
            return Fault("at_risk", row, message, "Pass the buffers themselves to batch_norm.")
    return None


def _statistics_differ(evidence: Evidence) -> Fault | None:
    """Let each module's buffers settle on one batch, and compare its two modes on that batch."""
    steps = evidence.setup.steps or _LONG_RUN
    momenta = defaultdict(list)
    for node in evidence.graph.nodes:
        if (layer := norm(node)) and layer.running_mean and layer.batch_statistics:
            momenta[node.module].append(node.arg(6, "momentum", 0.1))
    sound = {path for path, each in momenta.items() if len(each) == 1 and (1 - each[0]) ** steps < _SETTLED}
    rows = {node.module: row for node, row in evidence.rows.items()}
    suspects = {
        each.module: each.path
        for each in evidence.passes.members
        if each.path in rows and each.path not in sound and each.module.training and _statistics(each.module)
        if len(list(each.module.buffers()))
        == len(list(each.module.buffers(recurse=False)))  # it holds no norm
    }
    if not suspects:
        return None
    calls: dict[nn.Module, list[Any]] = defaultdict(list)
    with evidence.passes.preserved():
        for module in suspects:
            module.register_forward_pre_hook(
                lambda module, *given: calls[module].append(_copied(given)), with_kwargs=True
            )
        evidence.passes.run([], evidence.passes.batch)
    with evidence.passes.preserved(), torch.no_grad():
        for module, arguments in calls.items():
            difference, moved = _difference_of_modes(module, arguments, steps)
            if difference > (_DIFFERENT if moved else _DIFFERENT_AND_FIXED):
                row, own = rows[suspects[module]], momenta.get(suspects[module], [])
                cause, remedy = _cause(own, len(arguments), moved, steps)
                message = (
                    f"In eval mode, {evidence.location(row)} will give outputs that are "
                    f"{percent(difference)} off those of training: {cause}."
                )
                return Fault("at_risk", row, message, remedy)
    return None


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


def _cause(momenta: list[float], calls: int, moved: bool, steps: int) -> tuple[str, str]:
    if momenta and (1 - momenta[0]) ** steps >= _SETTLED:
        return (
            f"with a momentum of {momenta[0]:g}, its running statistics do not follow the batch's",
            "Leave momentum at 0.1. In PyTorch it is the weight of the new batch.",
        )
    if moved and calls > 1:
        return (
            f"it is used {calls} times, on signals whose statistics differ",
            "Give each use a norm of its own.",
        )
    if moved:
        return (
            "its running statistics do not settle at those of the batch",
            "Check how they are updated, and how eval mode uses them.",
        )
    return (
        "its buffers are never updated",
        "Update the running statistics in place, or assign the new values to them.",
    )


def _forgets_statistics(evidence: Evidence) -> Fault | None:
    for node, row in evidence.rows.items():
        layer = norm(node)
        if (
            layer
            and layer.batch_statistics
            and layer.running_mean
            and _HIGH_MOMENTUM < (momentum := node.arg(6, "momentum", 0.1)) < 1
        ):
            samples = node.outputs[0].shape[0]
            return Fault(
                "at_risk" if samples < _FEW_SAMPLES else "note",
                row,
                f"The momentum of {evidence.location(row)} is {momentum:g}, so eval mode uses little more "
                f"than the statistics of the last batch of {samples}.",
                f"In PyTorch, momentum is the weight of the new batch. For Keras's {momentum:g}, pass "
                f"{1 - momentum:.3g}.",
            )
    return None
