"""Checks for faults that build up over depth. The risk score says if there is one, and these say which."""

import math
from collections.abc import Callable

import torch

from skipscope.diagnosis.evidence import Evidence
from skipscope.diagnosis.fault import REPAIR, Fault
from skipscope.diagnosis.probe import LEARNING_RATE
from skipscope.diagnosis.profiled_graph import sensitivity, std_between_inputs
from skipscope.diagnosis.risk import HIGH_DISPERSION, MILD_DROPOUT
from skipscope.graph import ops
from skipscope.graph.layers import dropout_rate, norm
from skipscope.graph.topology import source_row
from skipscope.measurement import mean_angle
from skipscope.records import Layer
from skipscope.report.format import degrees, in_sentence, number, percent, plural

_WEAK_SIGNAL = ("steps_to_fit", "low_snr", "low_output_std", "tiny_update")
_SKIPS = f"{REPAIR}, or add skip connections, x+f(x)."

# The risk score has already decided that a network is in trouble. These limits only choose the explanation.
_FEWEST_GATES, _LEAST_CARRIED = 3, 0.01
"""A stack of gates is open if less than this fraction of its input is carried through all of them."""
_LARGE_RMS, _SMALL_RMS = 3, 0.01
"""Standardised inputs have a scale of 1. Features outside this range are too large or too small."""
_SOME_GROWTH, _CLEAR_GROWTH, _STRONG_GROWTH = 2, 4, 10
"""The factors at which a signal's growth is mentioned, is a cause, and marks the layer at fault."""
_UNDERFLOW = 1e-30
"""Near the end of float32's range, a scale says nothing of the rate at which it fell."""
_MOSTLY_SATURATED = 0.5
_DEEP_POST_NORM = 16
"""Post-norm transformers of 12 blocks are routine. From about this many on, they need special care."""
_FIRST_ROWS = 4
"""Tokens are furthest apart within this many rows, once their positions have been added."""
_TOKEN_FALL, _INPUT_FALL, _STEEP_FALL = 5, 3, 10
"""The factors by which the angles between tokens and between inputs must fall, and that of a steep fall."""
_NARROW_ANGLE, _COLLAPSED_ANGLE, _IDENTICAL_ANGLE = math.radians(15), math.radians(1), 0.02
"""Where a fall counts, where it is complete, and where inputs are called indistinguishable."""
_ERASED_ANGLE = math.radians(0.05)
"""Adam may yet part inputs that are this close, but SGD does not. It counts whatever the risk score says."""
_NEAR_THE_END = 1.5
"""A collapse is placed no later than where the angle is within this factor of its last value."""
_LOSSY_LAYER = 0.8
"""If each layer keeps less of the variance, that explains a collapse better than the activations do."""
_DROWNED, _ALL_NOISE = 0.25, 0.03
"""The fractions of the variance that is signal, below which dropout is the cause, and always a fault."""
_NONLINEAR, _CHAOTIC = 2, 20
"""Nonlinearity coefficients. A linear network has 1, and networks that generalise well have up to about 3."""
_VANISHED = 1e-3
"""The fraction of the last layer's effect on the loss, below which an earlier layer hardly learns."""
_SHALLOW, _SHALLOW_MARGIN = 5, 3
"""A shallower network with no other fault only needs more steps, so its score may be this much higher."""
_QUOTED_STEPS = 10, 1e9
"""Outside this range, a number of steps tells the reader nothing."""


def open_gates(evidence: Evidence) -> Fault | None:
    """Highway layers carry so little of their input that the stack acts as a plain one."""
    if evidence.risk.verdict == "healthy":
        return None
    carried = _carried_fractions(evidence)
    if len(carried) < _FEWEST_GATES or (through := math.prod(carried.values())) > _LEAST_CARRIED:
        return None
    row, mean = next(iter(carried)), sum(carried.values()) / len(carried)
    return Fault(
        evidence.severity,
        row,
        f"The gates are open from {evidence.location(row)} on. Each of {len(carried)} layers carries only "
        f"{percent(mean)} of its input, so {number(through)} of it gets through them all.",
        f"{REPAIR}, or start each transform gate's bias at {-math.log(len(carried)) - 1:.0f} "
        "(a carry gate's at the opposite).",
    )


def _carried_fractions(evidence: Evidence) -> dict[Layer, float]:
    """For each gate that mixes the trunk with something new, the fraction of the trunk that it keeps."""
    fractions = {}
    for merge in evidence.merges:
        nodes = merge.chain.nodes
        rows = {value: evidence.before(value) for node in nodes for value in node.inputs}
        gates = {value: row for value, row in rows.items() if row and row.gate is not None}
        total = next((node.outputs[0] for node in nodes if node.trunk and node.op in ops.SUMS), None)
        if total and len(own := set(gates.values())) == 1:
            gate = own.pop()
            # The slope from the skip to the sum, with the gate at 0, at 1 and at its mean.
            settings = dict.fromkeys(gates, torch.tensor([[0], [1], [gate.gate]], dtype=torch.float64))
            slopes = merge(torch.tensor([0, 1], dtype=torch.float64), settings, total).diff()
            if slopes[0] != slopes[1]:  # unlike a gated residual block, which only adds to the trunk
                fractions[gate] = slopes[2].item()
    return fractions


def exploding_activations(evidence: Evidence) -> Fault | None:
    """The signal reaches the head far too large."""
    first, last = evidence.body[0], evidence.body[-1]
    if evidence.risk.verdict == "healthy" or evidence.trained or last.rms < _LARGE_RMS:
        return None
    if not evidence.risk.dominated_by("logit_scale") and last.rms < _CLEAR_GROWTH * first.rms:
        return None
    limit = min(_STRONG_GROWTH * (evidence.input_std or 1), last.rms / 2)
    row = _first(evidence, lambda row: row.rms > limit)
    growth = _factor_per_layer(evidence, first, last, last.rms / (first.rms or 1))
    cause = f"Each layer multiplies it by {number(growth)}." if last.rms > _SOME_GROWTH * first.rms else ""
    return Fault(
        evidence.severity,
        row,
        f"The signal is too large from {evidence.location(row)} on, and reaches a scale of "
        f"{number(last.rms)} at {in_sentence(last.name)}. "
        + (cause or "The first weights are too large for these inputs."),
        f"{REPAIR}, or "
        + ("scale each branch down by the depth." if evidence.has_skips else "use smaller weights."),
    )


def saturated_units(evidence: Evidence) -> Fault | None:
    """Most values of a bounded activation lie where it is flat."""
    row = next((row for row in evidence.body if (row.saturated or 0) > _MOSTLY_SATURATED), None)
    if row is None or evidence.risk.verdict == "healthy":
        return None
    return Fault(
        evidence.severity,
        row,
        f"{percent(row.saturated)} of the values of {evidence.location(row)} lie on the flat ends of its "
        f"{row.op}, because the weights before it are too large.",
        f"{REPAIR}, or use smaller weights.",
    )


def vanishing_activations(evidence: Evidence) -> Fault | None:
    """The signal reaches the head far too small."""
    first, last = evidence.body[0], evidence.body[-1]
    if not evidence.risk.dominated_by(*_WEAK_SIGNAL) or last.rms > _SMALL_RMS:
        return None
    row = _first(evidence, lambda row: row.rms <= _SMALL_RMS)
    end = next((each for each in reversed(evidence.body) if each.rms > _UNDERFLOW), first)
    kept = _factor_per_layer(evidence, first, end, end.rms / (first.rms or 1))
    return Fault(
        evidence.severity,
        row,
        f"The signal fades away at {evidence.location(row)}: its scale falls from {number(first.rms)} to "
        f"{number(last.rms)} at {in_sentence(last.name)}. "
        + (f"Each layer keeps {percent(kept)} of it." if kept < 1 else "The first weights are too small."),
        f"{REPAIR}, or use larger weights.",
    )


def token_collapse(evidence: Evidence) -> Fault | None:
    """The tokens of one sequence become alike."""
    angles, attentions = _token_angles(evidence), evidence.attentions
    if len(angles) < 2 or not attentions or evidence.risk.overruled is False:
        return None
    start, end = max(list(angles.values())[:_FIRST_ROWS]), list(angles.values())[-1]
    complete = end < (_ERASED_ANGLE if evidence.trained else _COLLAPSED_ANGLE)
    unopposed = attentions > 1 and not (evidence.has_skips or evidence.trained)
    if end >= start / _TOKEN_FALL or (evidence.risk.verdict == "healthy" and not (complete or unopposed)):
        return _deep_post_norm(evidence, attentions)
    row = next(
        row for row, angle in angles.items() if angle <= start / _TOKEN_FALL and row is not evidence.body[0]
    )
    return Fault(
        "failing" if complete and evidence.risk.verdict != "healthy" else evidence.severity,
        row,
        f"The tokens of a sequence become alike at {evidence.location(row)}: the angle between them falls "
        f"from {degrees(start)} to {degrees(end)}. Attention averages them faster than the trunk "
        "keeps them apart.",
        f"{REPAIR}, or put each norm inside its branch, and start the branches small."
        if evidence.has_skips
        else f"{REPAIR}, or put a skip connection around each layer, with the norm inside the branch.",
    )


def _token_angles(evidence: Evidence) -> dict[Layer, float]:
    """Along the trunk, until the model picks out some tokens, such as learned queries that start alike."""
    angles: dict[Layer, float] = {}
    body = set(evidence.body)
    for node, row in evidence.rows.items():
        moves = source_row(node.inputs[0])[1] if node.inputs else []
        picks = any(move.node and move.node.op == "getitem" for move in moves)
        if row.token_angle is None or row not in body:
            continue
        if angles and picks and math.prod(row.shape[:-1]) != math.prod(list(angles)[-1].shape[:-1]):
            break
        angles[row] = row.token_angle
    return angles


def _deep_post_norm(evidence: Evidence, attentions: int) -> Fault | None:
    """Its tokens start apart, but the first steps add the same vector to all of them in every block."""
    norms = [
        row
        for node, row in evidence.rows.items()
        if node.trunk and norm(node) and row.token_angle is not None
    ]
    for_each_token = evidence.head is not None and len(evidence.head.features.shape) > 2
    if min(attentions, len(norms) // 2) < _DEEP_POST_NORM or not for_each_token or evidence.trained:
        return None
    return Fault(
        evidence.severity,
        norms[0],
        f"From {evidence.location(norms[0])} on, {len(norms)} norms lie on the trunk, after the skip "
        "connections. At the usual learning rates, the tokens of so deep a post-norm transformer become "
        "alike within the first steps.",
        "Put each norm inside its branch, as norm_first=True does, or use a low rate with a long warm-up.",
    )


def collapse(evidence: Evidence) -> Fault | None:
    """Different inputs come to look the same."""
    return _picked_features_alike(evidence) or _angle_falls(evidence)


def _picked_features_alike(evidence: Evidence) -> Fault | None:
    """The head reads a part of a sound signal, and that part is the same for all inputs."""
    value, row = evidence.features, evidence.body[-1]
    picks = any(move.node and move.node.op == "getitem" for move in source_row(value)[1])
    if not (picks and value.batch and value in evidence.numbers) or evidence.risk.overruled is False:
        return None
    angle = mean_angle(value.batch.split(evidence.numbers[value]))
    if not angle < _ERASED_ANGLE < _COLLAPSED_ANGLE < row.angle:
        return None
    return Fault(
        evidence.severity,
        row,
        f"The part of {evidence.location(row)} that the head reads is the same for all inputs: their mean "
        f"angle is {degrees(angle)} there, and {degrees(row.angle)} over the whole signal.",
        "Read a position that has seen the input: a recurrent state at the last real token, and not after "
        "the padding. Or pool over the positions.",
    )


def _angle_falls(evidence: Evidence) -> Fault | None:
    first, last = evidence.body[0], evidence.body[-1]
    # A stack of recurrent layers is one row, so by the first row the angle may already have fallen.
    start = (evidence.profile.input_angle if first.op in ops.RECURRENT else None) or first.angle
    complete = (
        last.angle < min(_ERASED_ANGLE, start / _STEEP_FALL)
        and last.rms > 0
        and evidence.risk.overruled is not False
    )
    if not complete and (
        evidence.risk.verdict == "healthy" or last.angle > min(_NARROW_ANGLE, start / _INPUT_FALL)
    ):
        return None
    limit = max(min(_COLLAPSED_ANGLE, start / _STEEP_FALL), _NEAR_THE_END * last.angle)
    row = _first(evidence, lambda row: row.angle <= limit)
    chaotic = evidence.response is not None and (evidence.response.nlc or 0) > _CHAOTIC
    if not (complete or evidence.risk.dominated_by(*_WEAK_SIGNAL)) and (
        chaotic or "pool" in row.op or row.op == "mean"
    ):
        return None
    ratio = (std_between_inputs(row) / (std_between_inputs(first) or 1)) ** 2
    kept = _factor_per_layer(evidence, first, row, ratio)
    if row.op in ops.RECURRENT:
        cause = "Each recurrent layer passes on only a part of its input, and adds the same biases to all."
    elif kept < _LOSSY_LAYER:
        cause = (
            f"Each layer keeps {percent(kept)} of the variance between inputs, but adds the "
            "same offset to all."
        )
    else:
        cause = "Each activation turns them a little further towards one common direction."
    return Fault(
        evidence.severity,
        row,
        f"Inputs become {'indistinguishable' if row.angle < _IDENTICAL_ANGLE else 'hard to tell apart'} at "
        f"{evidence.location(row)}: the mean angle falls from {degrees(start)} to "
        f"{degrees(row.angle)}. {cause}",
        f"{REPAIR}, or shrink the branches." if evidence.has_skips else _SKIPS,
    )


def dropout_noise(evidence: Evidence) -> Fault | None:
    """The features depend more on the dropout masks than on the inputs."""
    response = evidence.response
    if response is None or response.signal_fraction > _DROWNED:
        return None
    complete = max(response.signal_fraction, evidence.kept_by_dropout) < _ALL_NOISE and not evidence.trained
    if evidence.risk.verdict == "healthy" and not (complete and evidence.risk.overruled is None):
        return None
    if evidence.kept_by_dropout > MILD_DROPOUT and not evidence.fails and evidence.has_skips:
        return None
    rows = [row for node, row in evidence.rows.items() if dropout_rate(node)] or evidence.body
    return Fault(
        evidence.severity,
        rows[0],
        f"Dropout drowns the signal. After {plural(len(rows), 'such layer')}, from "
        f"{evidence.location(rows[0])} on, less than {percent(response.signal_fraction + 0.01)} of the "
        "features' variance is due to the inputs.",
        f"Use dropout in fewer layers or at a lower rate, or try {REPAIR}.",
    )


def chaos(evidence: Evidence) -> Fault | None:
    """Inputs that are nearly equal end up unrelated."""
    nlc = evidence.response.nlc if evidence.response else None
    if nlc is None or not nlc > _NONLINEAR or not evidence.risk.dominated_by("nlc_clipped", "log_nlc"):
        return None
    first, last = evidence.body[0], evidence.body[-1]
    limit = sensitivity(first) / min(_STEEP_FALL, math.sqrt(nlc))
    row = _first(evidence, lambda row: sensitivity(row) <= limit)
    outlook = "what it learns of one input says little about the next"
    if evidence.severity == "note":
        outlook = (
            "it will start slowly. Normalised convolutional networks like it do train, given enough steps"
        )
    return Fault(
        evidence.severity,
        row,
        f"The network is chaotic from {evidence.location(row)} on. It magnifies small differences "
        "between inputs "
        f"{number(nlc)} times more than large ones, by "
        f"{number(_factor_per_layer(evidence, first, last, nlc))} "
        f"a layer, so {outlook}.",
        f"{REPAIR}, or start each branch near zero." if evidence.has_skips else _SKIPS,
    )


def rank_collapse(evidence: Evidence) -> Fault | None:
    """A long product of random matrices squeezes all inputs into a few directions, and some far more."""
    response = evidence.response
    if (
        response is None
        or not evidence.risk.dominated_by("grad_norm_dispersion", "low_width")
        or response.log_grad_norm_std < HIGH_DISPERSION
    ):
        return None
    first, last = evidence.body[0], evidence.body[-1]
    start, end = first.effective_rank or 1, last.effective_rank or 1
    row = _first(evidence, lambda row: (row.effective_rank or 1) <= max(end, math.sqrt(start * end)))
    deep = evidence.depth >= _SHALLOW
    ranks = f" (effective rank {number(start)} to {number(end)})" if last.effective_rank else ""
    return Fault(
        evidence.severity,
        row,
        f"The network is too {'deep for its width' if deep else 'narrow'}. "
        f"From {evidence.location(row)} on, inputs crowd into few "
        f"directions{ranks}, and their gradients differ "
        f"{number(math.exp(2 * response.log_grad_norm_std))}-fold in size, so that a few steer each step.",
        f"{REPAIR}, or use wider{' or fewer' if deep else ''} layers.",
    )


def vanishing_gradients(evidence: Evidence) -> Fault | None:
    """The gradient dies on its way back, although the signal arrives."""
    first, last = evidence.body[0], evidence.body[-1]
    if evidence.risk.verdict == "healthy" or not 0 < sensitivity(first) < _VANISHED * sensitivity(last):
        return None
    row = next(row for row in reversed(evidence.body) if sensitivity(row) < _VANISHED * sensitivity(last))
    return Fault(
        evidence.severity,
        row,
        f"The gradient fades on its way back, from {number(last.grad_rms)} at {in_sentence(last.name)} to "
        f"{number(row.grad_rms)} at {evidence.location(row)}. The layers up to there will hardly learn.",
        f"{REPAIR}, or keep norms and activations off the trunk." if evidence.has_skips else _SKIPS,
    )


def slow_learning(evidence: Evidence) -> Fault | None:
    """No single layer is at fault, but several small risks add up."""
    response, risk = evidence.response, evidence.risk
    if response is None or risk.score <= (_SHALLOW_MARGIN if evidence.distinct_layers < _SHALLOW else 0):
        return None
    if evidence.distinct_layers < _SHALLOW and evidence.remedies and not evidence.cure:
        return None  # neither a higher rate nor new weights helped, so slowness is not the cause
    steps = max(response.output_std, 1) / (response.update_size * response.signal_fraction or math.inf)
    causes = {
        "steps_to_fit": "its updates are small relative to its weights",
        "low_snr": f"its outputs differ by only ±{number(response.output_std)} between inputs",
        "low_output_std": "little of the input reaches its output",
        "depth": "it is deep",
        "tiny_update": "its gradients are near the optimiser's eps",
        "logit_scale": "its outputs start large",
        "nlc_clipped": "it starts far from linear",
        "log_nlc": "it starts far from linear",
        "grad_norm_dispersion": "a few inputs dominate its gradient",
        "low_width": f"its head reads only {plural(response.width, 'feature')}",
    }
    worst = sorted(risk.contributions, key=lambda feature: -risk.contributions[feature])[:2]
    estimate = (
        f" At a rate of {LEARNING_RATE:g}, Adam needs at least {steps:,.0f} steps to change its predictions."
    )
    row = evidence.body[-1]
    return Fault(
        evidence.severity if evidence.distinct_layers >= _SHALLOW else "at_risk",
        row,
        f"The network will learn slowly, as seen at {evidence.location(row)}: "
        f"{', and '.join(dict.fromkeys(causes[feature] for feature in worst))}."
        + (estimate if _QUOTED_STEPS[0] < steps < _QUOTED_STEPS[1] else ""),
        f"{REPAIR}, or use wider layers or a higher learning rate.",
    )


def _first(evidence: Evidence, faulty: Callable[[Layer], bool]) -> Layer:
    return next(filter(faulty, evidence.body), evidence.body[-1])


def _factor_per_layer(evidence: Evidence, first: Layer, last: Layer, factor: float) -> float:
    """The factor for each layer that makes `factor` from `first` to `last`."""
    return float(factor ** (1 / evidence.layers_between(first, last)))
