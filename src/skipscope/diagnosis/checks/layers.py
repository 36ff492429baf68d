"""Checks for structural errors, each of which lies in one layer."""

import math
from itertools import pairwise

from torch import Tensor

from skipscope.capture.lazy_init.tensor import LazyTensor, entries
from skipscope.diagnosis.evidence import Evidence
from skipscope.diagnosis.fault import REPAIR, Fault
from skipscope.graph import Node, ops
from skipscope.graph.layers import NORMS, dropout, learned_weight, norm
from skipscope.graph.nodes import ancestors
from skipscope.graph.topology import numbers_per_input
from skipscope.graph.trained import structure
from skipscope.measurement.angles import root_mean_square
from skipscope.records import Layer
from skipscope.report.format import in_sentence, number, percent, plural

_HARD_RELUS = {"relu", "relu6", "hardtanh", "clamp", "clamp_min"}
_THRESHOLDS = {"threshold", "hardshrink", "softshrink"}
_KEEP_ZERO = {*NORMS, "tanh", "gelu", "silu", "elu", "selu", "leaky_relu", "mish", "mean"}
_ARCHITECTURE = "No initialisation can help."

_NARROW, _NARROWING = 4, 3
"""A layer is a bottleneck with fewer numbers than this, where input and output have so many times more."""
_DISTINCT_ANGLE, _ROUNDING = 0.01, 1e-5
"""Inputs at least this far apart are erased if only float32's rounding error of their difference is left."""
_HUGE_EPS = 0.5
"""No one means an eps this large. It is a width or a momentum in the wrong position."""
_NORMALISED_RMS = 0.5
"""A norm's output is still of ordinary size from here on."""
_MOSTLY_DEAD = 0.9
"""Deep ReLU networks that train have up to about half of their units dead."""
_FEW_UNITS = 2
"""A ReLU layer this narrow is dead for every input in a good fraction of seeds."""
_COLLAPSED_ANGLE = 1e-3
"""At this angle in radians every input switches the same units off."""
_LARGE_LOGITS = 4
"""Logits this large, from a head with this gain, put nearly all probability on one class."""
_HUGE_GAIN = 8
_HIGH_LOSS = 1.5
"""A first loss so many times a uniform guess's is worth quoting."""


def bottleneck(evidence: Evidence) -> Fault | None:
    """A layer leaves too few numbers of each input for any weights to work with."""
    wanted = numbers_per_input(evidence.graph.output) or 0
    given = numbers_per_input(evidence.graph.sources[0]) or math.inf
    narrowest: tuple[int, Layer] | None = None
    for node, row in evidence.rows.items():
        if reason := _why_constant(node, evidence):
            return Fault(
                "failing" if node.trunk else "at_risk",
                row,
                f"Nothing of the input is left after {evidence.location(row)}: {reason}. {_ARCHITECTURE}",
                "Remove this layer, or apply it over an axis that has more features.",
            )
        kept = numbers_per_input(node.outputs[0])
        if (
            node.trunk
            and kept
            and _NARROWING * kept <= min(wanted, given)
            and kept < (narrowest or (_NARROW,))[0]
            and evidence.graph.sources[0]
            in ancestors(node.inputs)  # and not only a side input, such as a time
        ):
            narrowest = kept, row
    if narrowest is None:
        return None
    kept, row = narrowest
    is_code = wanted == given or any(
        node.op in ("randn", "randn_like", "normal") for node in evidence.graph.nodes
    )
    if kept > 1 and is_code and not evidence.fails:  # an autoencoder's narrow code is its purpose
        return None
    return Fault(
        "failing" if kept == 1 else "at_risk",
        row,
        f"Only {plural(kept, 'number')} of each input can pass {evidence.location(row)}, and the output has "
        f"{wanted:,}. {_ARCHITECTURE}",
        "Widen this layer or, if it pools, pool over positions and not over channels.",
    )


def _why_constant(node: Node, evidence: Evidence) -> str | None:
    source = next((value for value in node.inputs if value.signal), None)
    if source is None:
        return None
    if node.op == "layer_norm" and _size(node.arg(1, "normalized_shape")) == 1:
        return "a norm over one feature subtracts that feature from itself"
    if node.op == "group_norm" and math.prod(source.shape[1:]) == node.arg(1, "num_groups"):
        return "a norm over groups of one number subtracts each number from itself"
    dim = node.arg(1, "dim") if node.op in ("softmax", "log_softmax") else None
    if isinstance(dim, int) and source.shape[dim] == 1 and node.trunk:
        return "a softmax over one unit is always 1"
    row, before = evidence.rows[node], evidence.before(source)
    if before and before.op in NORMS and ("avg_pool" in node.op or node.op in ("mean", "sum")):
        return "it averages just what the norm before it has centred" if _erased(before, row) else None
    return None


def _erased(before: Layer, after: Layer) -> bool:
    return (
        before.angle > _DISTINCT_ANGLE
        and after.rms * min(after.angle, 1) < _ROUNDING * before.rms * before.angle
    )


def _size(shape: int | tuple[int, ...]) -> int:
    return shape if isinstance(shape, int) else math.prod(shape)


def norm_eps(evidence: Evidence) -> Fault | None:
    """A norm's eps is so large that it divides by that, and not by the signal's standard deviation."""
    eps = {row: layer.eps or 0.0 for node, row in evidence.rows.items() if (layer := norm(node))}
    wrong = [row for row in eps if isinstance(eps[row], int | float) and eps[row] >= _HUGE_EPS]
    if not wrong:
        return None
    row, others = wrong[0], f", as in {plural(len(wrong) - 1, 'more norm')}" if wrong[1:] else ""
    hint = " A size was probably passed as the second argument." if eps[row] in row.shape else ""
    compensated = evidence.risk.verdict == "healthy" and all(each.rms >= _NORMALISED_RMS for each in wrong)
    return Fault(
        "note" if compensated else evidence.severity,
        row,
        f"The eps of {evidence.location(row)} is {eps[row]:g}{others}, so it divides by "
        f"{number(math.sqrt(1 + eps[row]))} or more, and not by the signal's standard deviation.{hint}",
        "Leave eps at its default of 1e-5, as in BatchNorm1d(width).",
    )


def stuck_at_zero(evidence: Evidence) -> Fault | None:
    """Weights get no gradient now, and nothing that training changes will bring them one."""
    found = [
        (node, reason)
        for node, row in evidence.rows.items()
        if row.rms == 0 and has_zero_weight(node) and (reason := _why_no_gradient(node))
    ]
    if not found:
        return None
    node, reason = next((each for each in found if each[0].trunk), found[0])
    row, others = evidence.rows[node], f" The same holds for {plural(len(found) - 1, 'more layer')}."
    return Fault(
        "failing" if node.trunk else evidence.severity_of_cause,
        row,
        f"The weights of {evidence.location(row)} are zero and will stay so: {reason}."
        + (" Its branch will never learn." if not node.trunk else "")
        + (others if found[1:] else ""),
        f"{REPAIR}, or give this layer random weights. Only a branch's last layer may start at zero.",
    )


def has_zero_weight(node: Node) -> bool:
    """Whether an operation multiplies its signal by a parameter that is all zeros."""
    if node.op == "mul" or node.op in NORMS:
        factor = next((each.tensor for each in node.inputs if each.parameters), None)
    else:
        factor = _weight(node)
    return factor is not None and not entries(factor).any()


def _why_no_gradient(node: Node) -> str | None:
    """Why no gradient comes back to a signal of zeros, if none does before it joins another signal."""
    while len(users := node.outputs[0].users) == 1:
        node = users[0]
        if node.op in ("relu", "relu6") or (node.op == "hardtanh" and node.arg(1, "min_val") == 0):
            return "the ReLU after it has no slope at 0, so no gradient comes back"
        if has_zero_weight(node):
            return f"{node.name or node.module} after it is zero too, so each blocks the other's gradient"
        keeps_zero = node.op in ops.MOVES | _KEEP_ZERO or dropout(node) or "pool" in node.op
        offsets = [each.tensor for each in node.inputs if each.parameters][1:]
        if not keeps_zero or any(offset is not None and offset.any() for offset in offsets):
            break
    return None


def _weight(node: Node) -> Tensor | None:
    return weight.tensor if (weight := learned_weight(node)) else None


def dead_units(evidence: Evidence) -> Fault | None:
    """A ReLU is off for every input, or has so few units that it often is."""
    unlucky_seed = None
    for node, row in evidence.rows.items():
        is_off = row.rms == 0 and node.op in _THRESHOLDS and len(node.inputs) == 1
        dead = 1.0 if is_off else row.dead
        before = evidence.before(node.inputs[0]) if dead is not None else None
        if before is None or dead is None or not node.trunk or not before.rms:
            continue
        units = numbers_per_input(node.outputs[0]) or math.inf
        silenced = is_off or (dead == 1 and row.op in _HARD_RELUS)
        is_leaky = row.op not in _HARD_RELUS and units <= _NARROW  # so few units are often all negative
        if silenced or (
            dead >= _MOSTLY_DEAD
            and not is_leaky
            and evidence.risk.verdict != "healthy"
            and evidence.fails is not False
        ):
            if units > _NARROW and _collapsed_before(evidence, before):
                return None
            return Fault(
                "failing" if silenced else evidence.severity,
                row,
                f"{percent(dead)} of the units of {evidence.location(row)} are off for every input, "
                f"because {in_sentence(before.name)} keeps them below "
                f"{'its threshold' if is_off else 'zero'}. {'No' if silenced else 'Hardly any'} "
                "gradient passes.",
                f"{REPAIR}, or "
                + ("remove this activation." if units <= _FEW_UNITS else "set that layer's bias to 0."),
            )
        if units <= _FEW_UNITS and row.op in _HARD_RELUS and before.op not in NORMS:
            unlucky_seed = unlucky_seed or Fault(
                "note" if evidence.fails is False else "at_risk",
                row,
                f"The ReLU at {evidence.location(row)} has only {plural(int(units), 'unit')}. It is "
                "active with these weights, but with other seeds it is always off, and nothing learns.",
                "Remove it, or use softplus for a positive output. skipscope.seed_risk counts the seeds.",
            )
    return None if evidence.trained else unlucky_seed


def _collapsed_before(evidence: Evidence, row: Layer) -> bool:
    """Where all inputs look alike, units are dead as an effect."""
    earlier = [each for each in evidence.body if evidence.depths[each.name] < evidence.depths[row.name]]
    return bool(earlier) and earlier[-1].angle < _COLLAPSED_ANGLE and evidence.risk.verdict == "failing"


def identical_units(evidence: Evidence) -> Fault | None:
    """Units that start alike and are read alike get the same gradient for ever."""
    layers = [(row, weight) for node, row in evidence.rows.items() if (weight := _weight(node)) is not None]
    for (row, weight), (_, following) in pairwise(layers):
        alike = row.trunk and len(weight) > 1 and all(map(_is_constant, (weight, following)))
        if alike:
            return Fault(
                "failing",
                row,
                f"All weights of {evidence.location(row)} are {entries(weight).flatten()[0]:g}, and the "
                "next layer's are all alike too. Its units get the same gradient, and act as one.",
                f"{REPAIR}, or initialise the weights at random.",
            )
    return None


def _is_constant(weight: Tensor) -> bool:
    values = entries(weight).flatten()
    return bool(values[0] == values[-1] and (values == values[0]).all())


def oversized_head(evidence: Evidence) -> Fault | None:
    """The head turns features of ordinary size into large, confident and wrong outputs."""
    head = evidence.head
    if head is None or (features := evidence.before(head.features)) is None:
        return None
    row, logits = evidence.rows[head.node], evidence.rows[head.logits]
    gain = (
        root_mean_square(entries(head.weight)) * math.sqrt(head.fan_in) * logits.rms / (row.rms or math.inf)
    )
    if min(gain, logits.rms) < _LARGE_LOGITS or features.rms > gain:
        return None
    found = None if isinstance(head.weight, LazyTensor) else structure(head.weight)
    if found == "trained" or (evidence.trained and found):
        return None
    loss, classes = evidence.profile.loss, logits.shape[-1]
    first_loss = ""
    if loss is not None and len(logits.shape) < 4 and loss > _HIGH_LOSS * math.log(classes) > 0:
        first_loss = (
            f" The first loss is {number(loss)}, where a guess among {classes:,} gives "
            f"{math.log(classes):.1f}."
        )
    harmless = evidence.risk.overruled is False or (gain < _HUGE_GAIN and evidence.severity == "note")
    return Fault(
        "note" if harmless else evidence.severity_of_cause,
        row,
        f"The last layer, {in_sentence(row.name)}, magnifies its features {number(gain)}-fold, so the "
        f"outputs start at ±{number(logits.rms)}.{first_loss} Training will first have to undo that.",
        f"{REPAIR}, or give the head's weights a standard deviation of {head.fan_in**-0.5:.2g} or less.",
    )
