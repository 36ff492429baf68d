"""Eval mode does not compute what training has trained, or the model is in the wrong mode.

- Dropout stays on in eval mode, or changes the signal's scale.
- An operation runs in one mode only.
- A norm's running statistics are never updated, or do not settle at those of the batches.
- A norm's momentum is far too low, or is given as in Keras.
- One norm is used on several signals whose statistics differ.
- The model is trained in eval mode, or validated in train mode. Only `watch` sees this.
"""

from skipscope.diagnosis.check import Built, Check, Fault, Harm, Message, Part, Stage
from skipscope.diagnosis.collectors.eval_mode import (
    ABOVE_NOISE,
    DIFFERENT,
    DropoutScale,
    EvalDropout,
    ModePath,
    RunningStatistics,
    momentum_of,
)
from skipscope.diagnosis.collectors.loop import WrongMode
from skipscope.diagnosis.collectors.network import Network
from skipscope.graph.layers import norm

CHECK = Check(__name__, Stage.MISTAKE, after="exploding_gradients", stops_learning=False)
STAYS_RANDOM = Message(
    Harm.MILD,
    "Dropout stays on in eval mode, in the {{ node|operation }}, so predictions are random and worse than "
    "they could be.",
    "Use an nn.Dropout that is built in __init__, or apply the dropout only if self.training.",
)
RESCALED = Message(
    Harm.MILD,
    "The dropout {{ mask|place }} passes on {{ factor|percent }} as much in training as in eval mode, so "
    "predictions will be off.",
    "In training, divide by the fraction that is kept, or use nn.Dropout.",
)
ONE_MODE_ONLY = Message(
    Harm.MILD,
    "The {{ node|operation }} runs only in {{ 'training' if in_training else 'eval mode' }}, so eval mode "
    "gives the last layer other features than it has learned to read.",
    "Apply it in both modes, or in neither.",
)
COPIES = Message(
    Harm.MILD,
    "The running statistics of {{ row|layer }} never change, since it updates copies of them.",
    "Pass the buffers themselves to batch_norm.",
)
_OFF = (
    "In eval mode, {{ row|layer }} will give outputs that are {{ difference|percent }} off those of "
    "training: "
)
LOW_MOMENTUM = Message(
    Harm.MILD,
    _OFF
    + "with a momentum of {{ slow_momentum|spec('g') }}, its running statistics do not follow the batch's.",
    "Leave momentum at 0.1. In PyTorch it is the weight of the new batch.",
)
SHARED_NORM = Message(
    Harm.MILD,
    _OFF + "it is used {{ calls }} times, on signals whose statistics differ.",
    "Give each use a norm of its own.",
)
UNSETTLED = Message(
    Harm.MILD,
    _OFF + "its running statistics do not settle at those of the batch.",
    "Check how they are updated, and how eval mode uses them.",
)
NEVER_UPDATED = Message(
    Harm.MILD,
    _OFF + "its buffers are never updated.",
    "Update the running statistics in place, or assign the new values to them.",
)
HIGH_MOMENTUM = Message(
    Harm.MILD,
    "The momentum of {{ row|layer }} is {{ momentum|spec('g') }}, so eval mode uses little more than the "
    "statistics of the last batch of {{ samples }}.",
    "In PyTorch, momentum is the weight of the new batch. For Keras's {{ momentum|spec('g') }}, pass "
    "{{ (1 - momentum)|spec('.3g') }}.",
)
TRAINS_IN_EVAL_MODE = Message(
    Harm.MILD,
    "The training of {{ model }} runs in eval mode, where dropout is off and norms do not follow the batch: "
    "{{ layers|few }}.",
    "Call model.train() before training, and again after each validation.",
)
EVALUATES_IN_TRAIN_MODE = Message(
    Harm.MILD,
    "The evaluation of {{ model }} runs in train mode, where dropout is on and norms learn from the batch: "
    "{{ layers|few }}.",
    "Call model.eval() before validation, and model.train() after it. torch.no_grad() does not switch modes.",
)

_RESCALED = 0.15
_DIFFERENT_AND_FIXED = 0.05
"""The relative difference between the modes that is a fault where no statistic ever moves."""
_HIGH_MOMENTUM, _FEW_SAMPLES = 0.8, 32


@CHECK.rule
def stays_random(found: EvalDropout, network: Network) -> Fault:
    twin = next((each for each in network.graph.nodes if each.key == found.node.key), None)
    row, node = network.row_near(twin.outputs[0]) if twin else network.last_row, twin or found.node
    return STAYS_RANDOM.at(row, node, node=node)


@CHECK.rule
def changes_scale(found: DropoutScale, network: Network) -> Fault | None:
    if not abs(found.factor - 1) > _RESCALED:
        return None
    return RESCALED.at(network.row_near(found.result), found.mask, mask=found.mask, factor=found.factor)


@CHECK.rule
def takes_another_path(found: ModePath, network: Network) -> Fault | None:
    if not found.difference > max(DIFFERENT * found.spread, ABOVE_NOISE * found.noise):
        return None
    node = found.node
    return ONE_MODE_ONLY.at(network.row_near(node.outputs[0]), node, node=node, in_training=found.in_training)


@CHECK.rule
def updates_copies(network: Network) -> Fault | None:
    written = {node.overwrites for node in network.graph.recorded}
    for node, row in network.rows.items():
        layer = norm(node)
        copying = layer.running_mean.node if layer and layer.batch_statistics and layer.running_mean else None
        if copying and copying.op == "clone" and copying.inputs[0] not in written:
            return COPIES.at(row, copying)
    return None


@CHECK.rule
def statistics_differ(statistics: RunningStatistics, network: Network) -> Fault | None:
    for row, difference, has_moved, calls, slow_momentum in statistics.modules:
        if difference <= (DIFFERENT if has_moved else _DIFFERENT_AND_FIXED):
            continue
        if slow_momentum is not None:
            return LOW_MOMENTUM.at(
                row, network.built(row), difference=difference, slow_momentum=slow_momentum
            )
        message = NEVER_UPDATED if not has_moved else SHARED_NORM if calls > 1 else UNSETTLED
        return message.at(row, difference=difference, calls=calls)
    return None


@CHECK.rule
def forgets_statistics(network: Network) -> Fault | None:
    for node, row in network.rows.items():
        if _HIGH_MOMENTUM < (momentum := momentum_of(node) or 0.0) < 1:
            samples = node.outputs[0].shape[0]
            fault = HIGH_MOMENTUM.at(row, Built.of(node), momentum=momentum, samples=samples)
            return fault.with_harm(Harm.SLIGHT, samples >= _FEW_SAMPLES)
    return None


@CHECK.rule
def wrong_mode(found: WrongMode) -> Fault:
    message = TRAINS_IN_EVAL_MODE if found.is_training else EVALUATES_IN_TRAIN_MODE
    return message.at(found.layers[0], found.line, Part.STEP, model=found.model, layers=found.layers)
